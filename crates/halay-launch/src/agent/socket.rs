//! Carries notes between ranks that cannot reach each other yet. This is how rank 0 says where it
//! listens, so the launcher needs no port and no idea of the network.
//!
//! `HALAY_COURIER` holds the name of an abstract Unix socket, a colon and a pass. A rank connects,
//! sends one request and gets one answer:
//!
//! ```text
//! PASS 1 RANK put TOPIC LF TEXT LF       ok LF
//! PASS 1 RANK get TOPIC AUTHOR LF        ok TEXT LF, or no REASON LF, or later LF
//! PASS 1 RANK connect LF                 ok LF, and then lines of `launcher_connection`
//! ```
//!
//! The 1 is the version. `get` waits for a note that this rank has not had before, so a rank may
//! run one program after another. Rank 0 may wait for any author, and the others only for rank 0.
//! `later` tells a rank to ask again, when the agent has no descriptor with which to let it wait.
//!
//! The notes hold the job's secret, and a pass is easily dumped with the environment. So the kernel
//! must also vouch for a caller: as this user, as root, or as a process that the job started.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use halay_core::launcher_connection::Notice;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Semaphore, watch};
use tokio::task::{AbortHandle, JoinSet, yield_now};
use tokio::time::sleep;

use super::descendants;
use super::rank_connections::RankConnections;
use crate::clock::timeout;
use crate::protocol::{Note, Report};
use crate::system::random_hex;

const MAX_REQUEST_BYTES: u64 = 256;
const MAX_TEXT_BYTES: u64 = 8 << 20;
/// For each rank.
const MAX_TOPICS: usize = 16;
/// Any process on the host can connect. Those that have yet to show the pass make way, oldest
/// first, so that they cannot use up the agent's descriptors.
const MAX_STRANGERS: usize = 16;
/// A rank may be slow to speak too, and have this many calls open.
const CALLS_A_RANK: usize = 2;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// An accept that fails, as it does with no descriptor free, would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until it is dropped.
pub struct AgentSocket {
    name: String,
    handler: Arc<Handler>,
    _serving: JoinSet<()>,
}

/// A caller that has yet to make its request, and the task that waits for it.
type PendingCaller = (Weak<()>, AbortHandle);

pub struct Handler {
    pass: String,
    ranks: Range<usize>,
    report: UnboundedSender<Report>,
    values: watch::Sender<Values>,
    rank_connections: RankConnections,
    /// For calls that stay open. Were they to take the last descriptor, none could bring a note.
    room: Semaphore,
}

#[derive(Default)]
struct Values {
    /// By author and topic: the text, and the ranks that have had it.
    notes: HashMap<usize, HashMap<String, (String, HashSet<usize>)>>,
    silenced: HashSet<usize>,
}

impl AgentSocket {
    /// `room` is the number of descriptors that it may hold.
    pub fn open(
        ranks: Range<usize>,
        room: u64,
        report: UnboundedSender<Report>,
    ) -> io::Result<Self> {
        let name = format!("halay-agent-{}", random_hex::<12>()?);
        let listener = UnixListener::bind(format!("\0{name}"))?;
        let handler = Arc::new(Handler::new(random_hex::<16>()?, ranks, room, report));
        let serving = JoinSet::from_iter([handler.clone().serve(listener)]);
        Ok(AgentSocket { name, handler, _serving: serving })
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.name, self.handler.pass)
    }

    pub fn post(&self, Note { author, topic, text }: Note) {
        self.handler.values.send_modify(|values| {
            let topics = values.notes.entry(author).or_default();
            if topics.len() < MAX_TOPICS || topics.contains_key(&topic) {
                topics.insert(topic, (text, HashSet::from([author])));
            }
        });
    }

    pub fn silence(&self, author: usize) {
        self.handler.values.send_modify(|values| _ = values.silenced.insert(author));
    }

    pub fn tell(&self, rank: usize, notice: &Notice) {
        self.handler.rank_connections.tell(rank, notice);
    }
}

impl Handler {
    pub fn new(
        pass: String,
        ranks: Range<usize>,
        room: u64,
        report: UnboundedSender<Report>,
    ) -> Self {
        let room = Semaphore::new(room.min(Semaphore::MAX_PERMITS as u64) as usize);
        Handler {
            pass,
            ranks,
            report,
            room,
            values: <_>::default(),
            rank_connections: <_>::default(),
        }
    }

    async fn serve(self: Arc<Self>, listener: UnixListener) {
        let (mut callers, mut strangers) = (JoinSet::new(), VecDeque::<PendingCaller>::new());
        loop {
            let Ok((caller, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            while callers.try_join_next().is_some() {}
            let (unproven, handler) = (Arc::new(()), self.clone());
            let watched = Arc::downgrade(&unproven);
            let task = callers.spawn(async move {
                let is_trusted = is_trusted(&caller);
                handler.attend(caller, is_trusted, unproven).await
            });
            strangers.retain(|(unproven, _)| unproven.strong_count() > 0);
            strangers.push_back((watched, task));
            if strangers.len() > MAX_STRANGERS + self.ranks.len() * CALLS_A_RANK {
                strangers.pop_front().inspect(|(_, task)| task.abort());
            }
            yield_now().await;
        }
    }

    /// `unproven` is dropped once the caller has made its request.
    pub async fn attend(
        &self,
        caller: impl AsyncRead + AsyncWrite + Unpin,
        is_trusted: bool,
        unproven: impl Sized,
    ) -> io::Result<()> {
        let mut caller = BufReader::new(caller);
        let request = timeout(REQUEST_TIMEOUT, read_line(&mut caller, MAX_REQUEST_BYTES)).await??;
        drop(unproven);
        let (pass, request) = request.split_once(' ').unwrap_or_default();
        let own = |rank: &str| rank.parse().ok().filter(|rank| self.ranks.contains(rank));
        let seat = self.room.try_acquire();
        let answer = match request.split(' ').collect::<Vec<_>>()[..] {
            _ if !is_trusted => "no the caller runs as another user than the job does".into(),
            // Comparing digests tells nothing by the time that it takes.
            _ if Sha256::digest(pass) != Sha256::digest(&self.pass) => {
                "no the caller is not of this job".into()
            }
            ["1", rank, "put", topic] if let Some(author) = own(rank) => {
                let text =
                    timeout(REQUEST_TIMEOUT, read_line(&mut caller, MAX_TEXT_BYTES)).await??;
                let _ = self.report.send(Report::Post(Note { author, topic: topic.into(), text }));
                "ok".into()
            }
            ["1", _, "connect"] if seat.is_err() => {
                "no the launcher has no descriptor left for this rank; raise `ulimit -Hn`".into()
            }
            ["1", rank, "get", topic, author]
                if let (Some(rank), Ok(author)) = (own(rank), author.parse()) =>
            {
                tokio::select! {
                    biased;
                    // A caller that has gone must not use up the note.
                    _ = caller.read_u8() => return Ok(()),
                    answer = self.fetch(rank, topic, author) => answer,
                    () = async {}, if seat.is_err() => "later".into(),
                }
            }
            ["1", rank, "connect"] if let Some(rank) = own(rank) => {
                return self.rank_connections.serve(rank, caller, &self.report).await;
            }
            ["1", rank, ..] if own(rank).is_none() => {
                "no HALAY_RANK or HALAY_WORKER was changed after the launch".into()
            }
            _ => "no the program and the launcher are of different releases of Halay".into(),
        };
        caller.write_all(format!("{answer}\n").as_bytes()).await
    }

    async fn fetch(&self, reader: usize, topic: &str, author: usize) -> String {
        let mut changes = self.values.subscribe();
        loop {
            let mut answer = None;
            self.values.send_if_modified(|values| {
                answer = values.answer(reader, topic, author);
                false
            });
            if let Some(answer) = answer {
                return answer;
            }
            // The sender is our own, so it never closes.
            let _ = changes.changed().await;
        }
    }
}

impl Values {
    fn answer(&mut self, reader: usize, topic: &str, author: usize) -> Option<String> {
        let note = self.notes.get_mut(&author).and_then(|topics| topics.get_mut(topic));
        let unread = note.and_then(|(text, readers)| readers.insert(reader).then_some(text));
        match unread {
            Some(text) => Some(format!("ok {text}")),
            None => self.silenced.contains(&author).then(|| format!("no rank {author} has ended")),
        }
    }
}

fn is_trusted(caller: &UnixStream) -> bool {
    caller.peer_cred().is_ok_and(|peer| {
        [0, geteuid().as_raw()].contains(&peer.uid())
            || peer.pid().is_some_and(descendants::include)
    })
}

pub async fn read_line(
    caller: &mut (impl AsyncBufRead + Unpin),
    max_bytes: u64,
) -> io::Result<String> {
    let mut line = String::new();
    caller.take(max_bytes).read_line(&mut line).await?;
    line.pop().filter(|&end| end == '\n').ok_or(io::ErrorKind::InvalidData)?;
    Ok(line)
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    async fn ask(agent_socket: &AgentSocket, request: &str) -> String {
        let mut socket = UnixStream::connect(format!("\0{}", agent_socket.name)).await.unwrap();
        socket
            .write_all(request.replace("PASS", &agent_socket.handler.pass).as_bytes())
            .await
            .unwrap();
        let mut answer = String::new();
        let _ = socket.read_to_string(&mut answer).await;
        answer
    }

    #[tokio::test]
    async fn each_rank_gets_each_note_once() {
        let (report, mut reports) = unbounded_channel();
        let agent_socket = AgentSocket::open(0..3, 8, report).unwrap();
        let mut publish = async |text| {
            assert_eq!(ask(&agent_socket, &format!("PASS 1 0 put port\n{text}\n")).await, "ok\n");
            let Some(Report::Post(note)) = reports.recv().await else { panic!("no note") };
            agent_socket.post(note);
        };
        for text in ["first", "second"] {
            let (answer, ()) =
                tokio::join!(ask(&agent_socket, "PASS 1 1 get port 0\n"), publish(text));
            assert_eq!(answer, format!("ok {text}\n"));
        }
        agent_socket.silence(0);
        assert_eq!(ask(&agent_socket, "PASS 1 0 get port 0\n").await, "no rank 0 has ended\n");
        assert_eq!(ask(&agent_socket, "PASS 1 2 get port 0\n").await, "ok second\n");
        assert_eq!(ask(&agent_socket, "PASS 1 2 get port 0\n").await, "no rank 0 has ended\n");
    }

    #[tokio::test]
    async fn only_this_hosts_ranks_are_heard() {
        let (report, mut reports) = unbounded_channel();
        let agent_socket = AgentSocket::open(2..4, 8, report).unwrap();
        let _silent = UnixStream::connect(format!("\0{}", agent_socket.name)).await.unwrap();
        assert!(ask(&agent_socket, "guess 1 2 put port\nx\n").await.contains("not of this job"));
        assert!(ask(&agent_socket, "PASS 1 0 put port\nx\n").await.contains("HALAY_RANK"));
        assert!(ask(&agent_socket, "PASS 2 2 put port\nx\n").await.contains("different releases"));
        assert_eq!(ask(&agent_socket, &"x".repeat(1000)).await, "");
        assert!(reports.try_recv().is_err());
    }

    #[tokio::test]
    async fn a_call_that_would_take_the_last_descriptor_is_refused() {
        let agent_socket = AgentSocket::open(0..3, 1, unbounded_channel().0).unwrap();
        let mut launcher_connection =
            UnixStream::connect(format!("\0{}", agent_socket.name)).await.unwrap();
        launcher_connection
            .write_all(format!("{} 1 2 connect\n", agent_socket.handler.pass).as_bytes())
            .await
            .unwrap();
        assert_eq!(launcher_connection.read_u8().await.unwrap(), b'o');
        assert!(ask(&agent_socket, "PASS 1 1 connect\n").await.contains("ulimit -Hn"));
        assert_eq!(ask(&agent_socket, "PASS 1 1 get port 0\n").await, "later\n");
        agent_socket.post(Note { author: 0, topic: "port".into(), text: "x".into() });
        assert_eq!(ask(&agent_socket, "PASS 1 1 get port 0\n").await, "ok x\n");
        assert_eq!(ask(&agent_socket, "PASS 1 0 put port\nx\n").await, "ok\n");
    }

    #[tokio::test]
    async fn silent_callers_make_way() {
        let agent_socket = AgentSocket::open(0..1, 8, unbounded_channel().0).unwrap();
        let mut silent = Vec::new();
        for _ in 0..4 * MAX_STRANGERS {
            silent.push(UnixStream::connect(format!("\0{}", agent_socket.name)).await.unwrap());
        }
        assert_eq!(ask(&agent_socket, "PASS 1 0 put port\nx\n").await, "ok\n");
        for mut oldest in silent.into_iter().take(2 * MAX_STRANGERS) {
            assert!(timeout(REQUEST_TIMEOUT / 2, oldest.read_u8()).await.unwrap().is_err());
        }
    }
}
