//! The control thread's life once the job has formed: it opens links, and carries the notices of
//! the liveness protocol along the tree.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use halay_core::{Error, Result};
use halay_engine::{Departure, Liveness, Notice, tree};
use halay_transport::{Crew, Link};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::bulletin::Bulletin;
use crate::clerk::{Clerk, Delivery, Desk};
use crate::door::{Door, Visitor};
use crate::handshake::Purpose;
use crate::links::link_over;
use crate::rendezvous::expiry;
use crate::socket::Socket;
use crate::switchboard::Switchboard;
use crate::{Topology, frame};

const LONGEST_TICK: Duration = Duration::from_secs(1);
const FEWEST_TICKS_PER_TIMEOUT: u32 = 8;
/// For neighbours to take this rank's last notices.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// What the control thread reacts to.
pub enum Event {
    Dial { channel: u64, peer: usize },
    Fail(Error),
    Leave(Departure),
    Heard(usize, Word),
    Disconnected(usize),
    Employ(Arc<dyn Clerk>),
    Post(usize, Vec<u8>),
}

/// What travels along the tree.
#[derive(Serialize, Deserialize)]
pub enum Word {
    Notice(Notice),
    Letter(Vec<u8>),
    /// Rank `from` cannot dial rank `to`, and asks to be dialled.
    CallBack {
        from: usize,
        to: usize,
        channel: u64,
    },
}

pub struct Control {
    switchboard: Arc<Switchboard>,
    topology: Arc<Topology>,
    crew: Arc<Crew>,
    bulletin: Arc<Bulletin>,
    events: UnboundedSender<Event>,
    liveness: Liveness,
    desk: Desk,
    peer_timeout: Option<Duration>,
    outboxes: HashMap<usize, UnboundedSender<Word>>,
    edges: JoinSet<()>,
}

impl Control {
    /// `events` feeds the receiver that [`run`](Self::run) gets.
    pub fn new(
        switchboard: Switchboard,
        topology: Arc<Topology>,
        peer_timeout: Option<Duration>,
        bulletin: Arc<Bulletin>,
        events: UnboundedSender<Event>,
    ) -> Self {
        let ticks = peer_timeout.map(|timeout| timeout.div_duration_f64(tick(timeout)).ceil());
        let neighbours = tree::neighbours(topology.rank(), topology.size());
        let labelled = neighbours.map(|rank| (rank, topology.label(rank)));
        let liveness = Liveness::new(labelled, ticks.map_or(u32::MAX, |ticks| ticks as u32));
        let (switchboard, outboxes, edges) =
            (Arc::new(switchboard), HashMap::new(), JoinSet::new());
        let crew = Arc::new(Crew::new(topology.core_share()));
        Control {
            switchboard,
            topology,
            crew,
            bulletin,
            events,
            liveness,
            desk: Desk::default(),
            peer_timeout,
            outboxes,
            edges,
        }
    }

    /// Returns when this rank has left.
    pub async fn run(
        mut self,
        mut door: Door,
        edges: Vec<(usize, Socket)>,
        visitors: Vec<Visitor>,
        mut events: UnboundedReceiver<Event>,
    ) {
        for (rank, socket) in edges {
            let (outbox, words) = unbounded_channel();
            self.outboxes.insert(rank, outbox);
            self.edges.spawn(serve_edge(rank, socket, words, self.events.clone()));
        }
        visitors.into_iter().for_each(|visitor| self.welcome(visitor));
        let mut next_tick = self.next_tick();
        let departure = loop {
            tokio::select! {
                // Heartbeats that have come count before a tick does.
                biased;
                Some(event) = events.recv() => match event {
                    Event::Dial { channel, peer } => self.dial(channel, peer),
                    Event::Fail(error) => self.liveness.handle_failure(error),
                    Event::Heard(from, word) => self.hear(from, word),
                    Event::Disconnected(rank) => {
                        self.liveness.handle_disconnect(rank);
                        self.desk.deliver(Delivery::Loss(rank));
                    }
                    Event::Employ(clerk) => self.desk.employ(clerk),
                    Event::Post(to, letter) => self.send(to, Word::Letter(letter)),
                    Event::Leave(departure) => break departure,
                },
                () = expiry(next_tick) => {
                    self.liveness.handle_tick();
                    self.desk.deliver(Delivery::Tick);
                    next_tick = self.next_tick();
                }
                visitor = door.next() => self.welcome(visitor),
            }
            self.send_notices();
            if self.liveness.news().failure.is_some() {
                self.switchboard.verbs.iter().for_each(|verbs| verbs.abandon());
            }
            self.bulletin.post_news(self.liveness.news());
        };

        self.liveness.handle_shutdown(departure);
        self.send_notices();
        self.outboxes.clear();
        let _ = timeout(FAREWELL_TIMEOUT, self.edges.join_all()).await;
    }

    fn next_tick(&self) -> Option<Instant> {
        let timeout = self.peer_timeout.filter(|_| self.liveness.has_neighbours())?;
        Some(Instant::now() + tick(timeout))
    }

    fn hear(&mut self, neighbour: usize, word: Word) {
        let rank = self.topology.rank();
        match word {
            Word::Letter(letter) => self.desk.deliver(Delivery::Letter(neighbour, letter)),
            Word::Notice(notice) => {
                if matches!(&notice, Notice::Left(departure) if departure.rank == neighbour) {
                    // Closing our side tells it that its notice arrived.
                    self.outboxes.remove(&neighbour);
                }
                self.liveness.handle_notice(neighbour, notice);
            }
            Word::CallBack { from, to, channel } if to == rank => {
                let switchboard = self.switchboard.clone();
                self.open_link(channel, from, async move {
                    switchboard.call_back(from, Purpose::Link(channel)).await.map(Ok)
                });
            }
            Word::CallBack { to, .. } if to < self.topology.size() => {
                if let Some(next) = tree::toward(rank, to) {
                    self.send(next, word);
                }
            }
            Word::CallBack { .. } => {}
        }
    }

    fn send_notices(&mut self) {
        while let Some((to, notice)) = self.liveness.poll_notice() {
            self.send(to, Word::Notice(notice));
        }
    }

    fn send(&self, neighbour: usize, word: Word) {
        if let Some(outbox) = self.outboxes.get(&neighbour) {
            let _ = outbox.send(word);
        }
    }

    fn dial(&self, channel: u64, peer: usize) {
        let (switchboard, events) = (self.switchboard.clone(), self.events.clone());
        let (rank, local) = (self.topology.rank(), self.topology.shares_memory(peer));
        let deadline = self.peer_timeout.map(|timeout| Instant::now() + timeout);
        self.open_link(channel, peer, async move {
            let line = switchboard.reserve(peer, Purpose::Link(channel));
            let ask = || _ = events.send(Event::Heard(rank, Word::CallBack { from: rank, to: peer, channel }));
            Some(tokio::select! {
                socket = switchboard.connect(line, local, ask) => socket,
                () = expiry(deadline) => {
                    Err(switchboard.unconnected(peer, "no answer within HALAY_PEER_TIMEOUT", [].into_iter()))
                }
            })
        });
    }

    fn welcome(&self, visitor: Visitor) {
        if let Some(Visitor { rank, purpose: Purpose::Link(channel), socket }) =
            self.switchboard.hand_over(visitor)
        {
            self.open_link(channel, rank, async { Some(Ok(socket)) });
        }
    }

    /// Posts the link over the socket that `connecting` gives, if it gives one.
    fn open_link(
        &self,
        channel: u64,
        peer: usize,
        connecting: impl Future<Output = Option<Result<Socket>>> + Send + 'static,
    ) {
        let (switchboard, bulletin) = (self.switchboard.clone(), self.bulletin.clone());
        let crew = self.crew.clone();
        tokio::spawn(async move {
            let link: Result<Box<dyn Link>> = match connecting.await {
                None => return,
                Some(Err(error)) => Err(error),
                Some(Ok(socket)) => link_over(socket, (channel, peer), &switchboard, crew)
                    .await
                    .map_err(|error| switchboard.unconnected(peer, &error, [&error].into_iter())),
            };
            bulletin.post_link((channel, peer), link);
        });
    }
}

fn tick(peer_timeout: Duration) -> Duration {
    LONGEST_TICK.min(peer_timeout / FEWEST_TICKS_PER_TIMEOUT)
}

/// Ends when both sides have closed. Closing with bytes unread could discard the last ones sent.
async fn serve_edge(
    rank: usize,
    socket: Socket,
    mut outbox: UnboundedReceiver<Word>,
    events: UnboundedSender<Event>,
) {
    let (mut reader, mut writer) = tokio::io::split(socket.into_stream());
    let speak = async {
        while let Some(word) = outbox.recv().await {
            // A broken connection is the reader's to report, after what it still holds.
            let _ = frame::write(&mut writer, &word).await;
        }
        let _ = writer.shutdown().await;
    };
    let listen = async {
        while let Ok(word) = frame::read(&mut reader).await {
            let _ = events.send(Event::Heard(rank, word));
        }
        let _ = events.send(Event::Disconnected(rank));
    };
    tokio::join!(speak, listen);
}
