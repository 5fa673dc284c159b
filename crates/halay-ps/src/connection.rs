//! The two links between a worker and a server, and the watch that each end keeps on the other.
//!
//! Data may wait in its link for as long as a server waits for another worker. So heartbeats, and
//! the cause of a failure, have a link of their own. After a worker's last answer it closes both,
//! and the server never closes first. Any other end of a link is a loss.

use std::time::{Duration, Instant};

use halay::{Error, ErrorKind, Loss, World};
use halay_bootstrap::ENCRYPTED;
use halay_connection::frame;
use halay_core::launcher_connection::abridged;
use halay_engine::Heartbeats;
use halay_transport::{Channel, Fault, sleep};
use serde::{Deserialize, Serialize};

use crate::wire::DataLink;

/// More would fill the link to a frozen peer, and leave no room to say why it was given up.
const UNANSWERED_BEATS: u32 = 3;
/// For the cause of a failure to leave, or to follow the end of the data link.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(500);
/// The low bits of a channel's number that no process set uses. Signals are deserialised.
const TRAFFIC: [u64; 2] = [6, 7 | ENCRYPTED];
/// The bits of a channel's number that tell two starts on one world apart.
pub const TOKEN_BITS: u32 = 29;

pub struct Connection {
    pub data: DataLink,
    signals: DataLink,
    world: World,
    peer: usize,
    /// What the peer is to this end: a server or a worker.
    role: &'static str,
    inbox: Vec<u8>,
    cause: Option<Error>,
    silent_ticks: u32,
    /// What the peer last said that it had sent, what had come at the last tick, and the ticks for
    /// which this end has waited for the rest.
    owed_bytes: u64,
    received_bytes: u64,
    stuck_ticks: u32,
}

#[derive(Serialize, Deserialize)]
enum Signal {
    Alive { sent_bytes: u64 },
    Failed(Error),
}

impl Connection {
    /// This rank is one of the two.
    pub fn new(world: &World, token: u32, server: usize, worker: usize) -> Self {
        let (peer, role) =
            if world.rank() == server { (worker, "worker") } else { (server, "server") };
        let pair = u64::from(token) << 32 | (server as u64) << 16 | worker as u64;
        let wire = |which: usize| DataLink::new(world, pair << 3 | TRAFFIC[which], peer);
        Connection {
            data: wire(0),
            signals: wire(1),
            world: world.clone(),
            peer,
            role,
            inbox: Vec::new(),
            cause: None,
            silent_ticks: 0,
            owed_bytes: 0,
            received_bytes: 0,
            stuck_ticks: 0,
        }
    }

    /// Takes in the signals that have come.
    pub fn listen(&mut self) {
        self.signals.begin_pass();
        let mut arrived = [0; 256];
        while let bytes @ 1.. = self.signals.receive(&mut arrived) {
            self.silent_ticks = 0;
            self.inbox.extend_from_slice(&arrived[..bytes]);
            while let Some(next) = frame::split(&self.inbox).transpose() {
                let Ok((signal, rest)) = next else {
                    let error = self.lost("sent what cannot be read; give all ranks one release");
                    self.cause.get_or_insert(error);
                    return self.inbox.clear();
                };
                self.inbox = rest.to_vec();
                match signal {
                    Signal::Alive { sent_bytes } => self.owed_bytes = sent_bytes,
                    Signal::Failed(error) => _ = self.cause.get_or_insert(error),
                }
            }
        }
    }

    /// Sends a heartbeat, and gives the peer up if it has been silent for too long.
    pub fn tick(&mut self, heartbeats: Heartbeats) {
        if self.silent_ticks < UNANSWERED_BEATS && !self.signals.has_backlog() {
            self.signal(&Signal::Alive { sent_bytes: self.data.sent_bytes });
        }
        let before = std::mem::replace(&mut self.received_bytes, self.data.received_bytes);
        let is_stuck =
            self.data.lacks.bytes && before == self.received_bytes && before < self.owed_bytes;
        self.stuck_ticks = if is_stuck { self.stuck_ticks.saturating_add(1) } else { 0 };
        self.silent_ticks = self.silent_ticks.saturating_add(1);

        let hosts = self.world.as_ref().job().session.topology().hosts();
        let allowed = match hosts[self.peer] == hosts[self.world.rank()] {
            true => heartbeats.ticks_allowed,
            false => heartbeats.outage_ticks(),
        };
        let error = if self.silent_ticks > allowed {
            self.lost(
                "sent no heartbeat within HALAY_PEER_TIMEOUT; check that process, its host and the \
                 network",
            )
        } else if self.stuck_ticks > allowed {
            let what = "sent data that did not come within HALAY_PEER_TIMEOUT; check the network, \
                        and its MTU";
            self.lost(what).between([self.peer, self.world.rank()], Loss::NoProgress)
        } else {
            return;
        };
        self.cause.get_or_insert(error);
    }

    /// Why this connection is of no more use, if it is not.
    pub fn trouble(&mut self) -> Option<Error> {
        if self.data.fault.is_some() {
            self.listen_until(|connection| connection.cause.is_some());
        }
        self.cause.clone().or_else(|| {
            Some(match self.data.fault.as_ref().or(self.signals.fault.as_ref())? {
                Fault::Unopened(error) | Fault::Own(error) => error.clone(),
                Fault::Broken { cause, .. } => self
                    .lost(&format!("ended without finishing ({cause}); see its output"))
                    .losing(self.peer, Loss::Died),
                Fault::Mismatch { .. } => self.lost("is in another call"),
            })
        })
    }

    /// Tells the peer why this end is about to close.
    pub fn give_cause(&mut self, error: &Error) {
        let short = abridged(error);
        let is_whole = short == error.to_string();
        self.signal(&Signal::Failed(match is_whole {
            true => error.clone(),
            false => Error::new(error.kind(), short),
        }));
    }

    /// Gives the cause, and closes once the link has taken all of it.
    pub fn close_over(mut self, error: &Error) {
        self.give_cause(error);
        self.listen_until(|connection| !connection.signals.has_backlog());
    }

    /// What a sleep must watch.
    pub fn watched(&mut self) -> [&mut Channel; 2] {
        [self.data.watched(), self.signals.watched()]
    }

    pub fn watched_signals(&mut self) -> &mut Channel {
        self.signals.watched()
    }

    /// It also ends with the link of signals, which a peer closes along with the other.
    fn listen_until(&mut self, is_enough: fn(&Self) -> bool) {
        let deadline = Instant::now() + CAUSE_TIMEOUT;
        self.listen();
        while !is_enough(self)
            && self.signals.fault.is_none()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(doorbell) = self.world.as_ref().job().session.doorbell()
        {
            sleep(&mut [self.signals.watched()], &doorbell, left);
            self.listen();
        }
    }

    fn signal(&mut self, signal: &Signal) {
        self.signals.queue(&frame::encode(signal).unwrap_or_default());
    }

    /// The error that the peer did `what`.
    fn lost(&self, what: &str) -> Error {
        let label = |rank| self.world.as_ref().job().session.topology().label(rank);
        let (own, peer, role) = (label(self.world.rank()), label(self.peer), self.role);
        Error::new(ErrorKind::PeerLost, format!("{own} lost the {role} on {peer}, which {what}"))
            .blaming(self.peer)
    }
}
