//! Listening: whoever passes the handshake is let in, and nobody else can get in their way.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use halay_core::Log;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::connections::Connections;
use crate::handshake::{self, Credentials, Purpose, Refusal, Request, Stage};
use crate::socket::{Listener, Socket};
use crate::stream::Proven;

/// Unfinished handshakes on one listener, beyond one for each member. Past this, the oldest is
/// dropped; a member dials again.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// An accept that fails, as it does with no descriptor free, would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The first socket of a connection that another rank has dialled.
pub struct Accepted {
    pub rank: usize,
    pub purpose: Purpose,
    pub socket: Proven,
}

/// Some listeners, which close when this is dropped.
pub struct Acceptor {
    visitors: mpsc::UnboundedReceiver<Accepted>,
    listening: JoinSet<()>,
    members: Arc<AtomicUsize>,
    /// Sockets for these go straight to them.
    pub connections: Arc<Connections>,
}

impl Acceptor {
    pub fn open(listeners: Vec<Listener>, credentials: &Credentials, log: Log) -> Self {
        let (admit, visitors) = mpsc::unbounded_channel();
        let (credentials, members) = (credentials.clone(), Arc::<AtomicUsize>::default());
        let connections = Arc::<Connections>::default();
        let accept_task = Arc::new(AcceptTask {
            credentials,
            connections: connections.clone(),
            admit,
            members: members.clone(),
            log,
            warned: false.into(),
        });
        let listening =
            listeners.into_iter().map(|listener| accept_task.clone().serve(listener)).collect();
        Acceptor { visitors, listening, members, connections }
    }

    /// Makes room for this many `members` to come at once.
    pub fn expect(&self, members: usize) {
        self.members.store(members, Ordering::Relaxed);
    }

    pub async fn next(&mut self) -> Accepted {
        match self.visitors.recv().await {
            Some(visitor) => visitor,
            None => std::future::pending().await,
        }
    }

    /// From now on, only connections that exist can be dialled.
    pub fn refuse_visitors(&mut self) {
        self.visitors.close();
        while self.visitors.try_recv().is_ok() {}
    }

    /// Returns once the listeners' addresses are free again.
    pub async fn close(&mut self) {
        self.listening.shutdown().await;
    }
}

struct AcceptTask {
    credentials: Credentials,
    connections: Arc<Connections>,
    admit: mpsc::UnboundedSender<Accepted>,
    members: Arc<AtomicUsize>,
    log: Log,
    /// One warning is enough, however often somebody dials.
    warned: AtomicBool,
}

impl AcceptTask {
    async fn serve(self: Arc<Self>, listener: Listener) {
        let mut handshakes = JoinSet::new();
        let mut oldest_first = VecDeque::<AbortHandle>::new();
        loop {
            match listener.accept().await {
                Ok(socket) => {
                    while handshakes.try_join_next().is_some() {}
                    let room = MAX_HANDSHAKES + self.members.load(Ordering::Relaxed);
                    if oldest_first.len() >= room {
                        oldest_first.retain(|handshake| !handshake.is_finished());
                    }
                    if oldest_first.len() >= room {
                        oldest_first.pop_front().inspect(AbortHandle::abort);
                    }
                    oldest_first.push_back(handshakes.spawn(self.clone().examine(socket)));
                }
                Err(error) => {
                    self.warn_once(format!(
                        "cannot accept a connection: {error}; check `ulimit -n`"
                    ));
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    async fn examine(self: Arc<Self>, socket: Socket) {
        match timeout(HANDSHAKE_TIMEOUT, self.prove(socket)).await {
            Ok(Ok(Accepted { rank, purpose, socket })) => {
                if let Some(socket) = self.connections.offer((rank, purpose), socket) {
                    let _ = self.admit.send(Accepted { rank, purpose, socket });
                }
            }
            // Port scans, health checks and the losers of a race are not worth a word.
            Err(_) | Ok(Err(Refusal::NotHalay | Refusal::Place | Refusal::Io(_))) => {}
            Ok(Err(refusal)) if self.credentials.generation != 0 => self.warn_once(format!(
                "refused a connection, perhaps because its handshake was damaged on the way: {refusal}"
            )),
            Ok(Err(refusal)) => self.warn_once(format!("refused a connection: {refusal}")),
        }
    }

    async fn prove(&self, mut socket: Socket) -> Result<Accepted, Refusal> {
        let admits = |rank, Request { purpose, stage }| {
            let may_be_new =
                stage != Stage::Resuming { has_heard: true } && !self.admit.is_closed();
            may_be_new || self.connections.contains((rank, purpose))
        };
        let (own, ends, is_within_host) =
            (&self.credentials, socket.ends(), socket.is_within_host());
        let (rank, request, keys) =
            handshake::answer(socket.io(), own, is_within_host, admits).await?;
        if matches!(socket, Socket::Network(_)) {
            handshake::return_trial(socket.io()).await?;
        }
        if request.is_chosen_by(rank, own.rank) {
            socket.io().read_u8().await?;
        }
        let socket =
            Proven { socket, ends, keys, awaits_choice: request.is_chosen_by(own.rank, rank) };
        Ok(Accepted { rank, purpose: request.purpose, socket })
    }

    fn warn_once(&self, message: String) {
        if !self.warned.swap(true, Ordering::Relaxed) {
            self.log.warn(format_args!("rank {} {message}", self.credentials.rank));
        }
    }
}

#[cfg(test)]
mod tests {
    use halay_core::settings::LogLevel;

    use super::*;

    #[tokio::test]
    async fn no_member_is_dropped_when_all_come_at_once() {
        const MEMBERS: usize = MAX_HANDSHAKES + 40;
        let name = format!("halay-test-{}", hex::encode(handshake::random::<8>().unwrap()));
        let of = |rank| Credentials { secret: b"sesame"[..].into(), generation: 0, rank };
        let listeners = vec![Listener::bind_local(&name).unwrap()];
        let mut acceptor = Acceptor::open(listeners, &of(0), Log(LogLevel::Off));
        acceptor.expect(MEMBERS);
        let mut sockets = Vec::new();
        for rank in 1..=MEMBERS {
            sockets.push((rank, Socket::connect_local(&name).await.unwrap()));
            // An old kernel's queue is short.
            tokio::task::yield_now().await;
        }
        // Once the last is answered, all have been accepted.
        for (rank, mut socket) in sockets.into_iter().rev() {
            let request = Purpose::Rendezvous.into();
            let dialled = handshake::dial(socket.io(), &of(rank), 0, request, true).await;
            assert!(dialled.is_ok(), "rank {rank} was dropped");
            assert_eq!(acceptor.next().await.rank, rank);
        }
    }
}
