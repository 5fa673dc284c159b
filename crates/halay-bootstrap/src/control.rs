//! The control thread's life once the job has formed: it opens links, and carries the notices of
//! the liveness protocol along the tree.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use halay_core::Error;
use halay_engine::{Departure, Liveness, Notice, tree};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::bulletin::Bulletin;
use crate::door::{Door, Visitor};
use crate::frame;
use crate::handshake::Purpose;
use crate::rendezvous::expiry;
use crate::socket::Socket;
use crate::switchboard::Switchboard;

const LONGEST_TICK: Duration = Duration::from_secs(1);
const FEWEST_TICKS_PER_TIMEOUT: u32 = 8;
/// For neighbours to take this rank's last notices.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// What the control thread reacts to.
pub enum Event {
    Dial { channel: u8, peer: usize },
    Fail(Error),
    Leave(Departure),
    Heard(usize, Notice),
    Disconnected(usize),
}

pub struct Control {
    switchboard: Arc<Switchboard>,
    bulletin: Arc<Bulletin>,
    events: UnboundedSender<Event>,
    liveness: Liveness,
    tick: Option<Duration>,
    outboxes: HashMap<usize, UnboundedSender<Notice>>,
    /// The other ends of the outboxes, until their neighbour's connection is at hand.
    unconnected: HashMap<usize, UnboundedReceiver<Notice>>,
    edges: JoinSet<()>,
}

impl Control {
    /// `events` feeds the receiver that [`run`](Self::run) gets.
    pub fn new(
        switchboard: Switchboard,
        bulletin: Arc<Bulletin>,
        events: UnboundedSender<Event>,
    ) -> Self {
        let topology = &switchboard.topology;
        let neighbours = || tree::neighbours(topology.rank(), topology.size());
        let tick =
            switchboard.timeout.map(|timeout| LONGEST_TICK.min(timeout / FEWEST_TICKS_PER_TIMEOUT));
        let ticks = switchboard
            .timeout
            .zip(tick)
            .map(|(timeout, tick)| timeout.div_duration_f64(tick).ceil());
        let labelled = neighbours().map(|rank| (rank, topology.label(rank)));
        let liveness = Liveness::new(labelled, ticks.map_or(u32::MAX, |ticks| ticks as u32));
        let (outboxes, unconnected) = neighbours()
            .map(|rank| {
                let (sender, receiver) = unbounded_channel();
                ((rank, sender), (rank, receiver))
            })
            .unzip();
        let switchboard = Arc::new(switchboard);
        Control {
            switchboard,
            bulletin,
            events,
            liveness,
            tick,
            outboxes,
            unconnected,
            edges: JoinSet::new(),
        }
    }

    /// Returns when this rank has left.
    pub async fn run(
        mut self,
        mut door: Door,
        visitors: Vec<Visitor>,
        mut events: UnboundedReceiver<Event>,
    ) {
        visitors.into_iter().for_each(|visitor| self.welcome(visitor));
        let mut next_tick = self.next_tick();
        let departure = loop {
            tokio::select! {
                // A child that dialled during start-up must be at hand before this rank leaves.
                biased;
                visitor = door.next() => self.welcome(visitor),
                Some(event) = events.recv() => match event {
                    Event::Dial { channel, peer } => self.dial(channel, peer),
                    Event::Fail(error) => self.liveness.handle_failure(error),
                    Event::Heard(from, notice) => self.hear(from, notice),
                    Event::Disconnected(rank) => self.liveness.handle_disconnect(rank),
                    Event::Leave(departure) => break departure,
                },
                () = expiry(next_tick) => {
                    self.liveness.handle_tick();
                    next_tick = self.next_tick();
                }
            }
            self.send_notices();
            self.bulletin.post_news(self.liveness.news());
        };

        self.liveness.handle_shutdown(departure);
        self.send_notices();
        self.outboxes.clear();
        let _ = timeout(FAREWELL_TIMEOUT, self.edges.join_all()).await;
    }

    fn next_tick(&self) -> Option<Instant> {
        self.tick.filter(|_| self.liveness.has_neighbours()).map(|tick| Instant::now() + tick)
    }

    fn hear(&mut self, from: usize, notice: Notice) {
        if matches!(notice, Notice::Left(departure) if departure.rank == from) {
            // Closing our side tells it that its notice arrived.
            self.outboxes.remove(&from);
        }
        self.liveness.handle_notice(from, notice);
    }

    fn send_notices(&mut self) {
        while let Some((to, notice)) = self.liveness.poll_notice() {
            if let Some(outbox) = self.outboxes.get(&to) {
                let _ = outbox.send(notice);
            }
        }
    }

    fn dial(&self, channel: u8, peer: usize) {
        let (switchboard, bulletin) = (self.switchboard.clone(), self.bulletin.clone());
        tokio::spawn(async move {
            bulletin.post_link((channel, peer), switchboard.dial_link(channel, peer).await)
        });
    }

    fn welcome(&mut self, Visitor { rank, purpose, socket }: Visitor) {
        match purpose {
            Purpose::Link(channel) if rank < self.switchboard.topology.size() => {
                let (switchboard, bulletin) = (self.switchboard.clone(), self.bulletin.clone());
                tokio::spawn(async move {
                    bulletin.post_link((channel, rank), switchboard.answer_link(rank, socket).await)
                });
            }
            Purpose::Control => {
                if let Some(outbox) = self.unconnected.remove(&rank) {
                    self.edges.spawn(serve_edge(rank, socket, outbox, self.events.clone()));
                }
            }
            _ => {}
        }
    }
}

/// Ends when both sides have closed. Closing with bytes unread could discard the last ones sent.
async fn serve_edge(
    rank: usize,
    socket: Socket,
    mut outbox: UnboundedReceiver<Notice>,
    events: UnboundedSender<Event>,
) {
    let (mut reader, mut writer) = tokio::io::split(socket.into_stream());
    let speak = async {
        while let Some(notice) = outbox.recv().await {
            // A broken connection is the reader's to report, after what it still holds.
            let _ = frame::write(&mut writer, &notice).await;
        }
        let _ = writer.shutdown().await;
    };
    let listen = async {
        while let Ok(notice) = frame::read(&mut reader).await {
            let _ = events.send(Event::Heard(rank, notice));
        }
        let _ = events.send(Event::Disconnected(rank));
    };
    tokio::join!(speak, listen);
}
