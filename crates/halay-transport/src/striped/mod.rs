//! A link that spreads large sends over several TCP connections, its *lanes*.
//!
//! One more connection, the *spine*, carries a [record](record::Record) for each send. A small send
//! follows its record on the spine, in the same packet, so it never queues behind a lane's data. A
//! large one is cut into a slice for each lane, and its record gives their lengths.
//!
//! ```text
//! spine    [40 follow] 40 bytes  [lane 0: 128K, lane 1: 96K]  [8 follow] 8 bytes
//! lane 0                          128K
//! lane 1                          96K
//! ```
//!
//! The bytes come out in the order that they went in, so striping cannot change a result.

mod balance;
mod incoming;
mod outgoing;
mod record;
mod shares;

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use halay_kernels::Workers;
use incoming::Incoming;
use outgoing::Outgoing;
pub use record::MAX_LANES;
pub use record::parse_records;
use rustix::event::{PollFd, PollFlags, epoll};

use crate::link::{Interest, Link, receive_lent};
use crate::tcp::{self, TcpLink};

/// The kernel copies this much in about the time that it takes to wake a thread.
const WORTH_A_THREAD_BYTES: usize = 64 << 10;
/// The most that is read ahead of the caller: enough for each of the workers to reduce a part.
const STAGING_BYTES: usize = 1 << 20;

/// A [`Link`] over several TCP connections.
pub struct StripedLink {
    wires: Sockets,
    outgoing: Outgoing,
    incoming: Incoming,
    staging: Vec<u8>,
    unread: Range<usize>,
    /// Stands for two connections in a sleep, and lists those that it watches.
    both: (OwnedFd, Vec<LaneSocket>),
}

struct Sockets {
    spine: TcpLink,
    /// Tells each sender how to [share](shares) its bytes among the lanes.
    reports: TcpStream,
    lanes: Vec<TcpStream>,
    workers: Workers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LaneSocket {
    Spine,
    Lane(usize),
}

impl StripedLink {
    /// Takes over connections whose handshakes are done. Both ends list the lanes in one order.
    pub fn new(
        spine: TcpStream,
        reports: TcpStream,
        lanes: Vec<TcpStream>,
        workers: Workers,
    ) -> io::Result<Self> {
        if !(1..=MAX_LANES).contains(&lanes.len()) {
            return Err(io::Error::other(format!("a link takes 1 to {MAX_LANES} lanes")));
        }
        lanes.iter().chain([&reports]).try_for_each(tcp::prepare)?;
        Ok(StripedLink {
            outgoing: Outgoing::new(lanes.len()),
            incoming: Incoming::new(lanes.len()),
            staging: Vec::new(),
            unread: 0..0,
            both: (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::with_capacity(2)),
            wires: Sockets { spine: TcpLink::new(spine)?, reports, lanes, workers },
        })
    }

    fn watch(&mut self, wire: LaneSocket, events: epoll::EventFlags) -> Option<()> {
        let (set, watched) = &mut self.both;
        epoll::add(&*set, self.wires.stream(wire), epoll::EventData::new_u64(0), events).ok()?;
        watched.push(wire);
        Some(())
    }
}

impl Link for StripedLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.outgoing.send(&self.wires, parts)
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            match self.incoming.advance(&mut self.wires.spine)? {
                None => return Ok(&[]),
                Some((LaneSocket::Spine, left)) => {
                    let lent = self.wires.spine.lend(left)?;
                    return Ok(&lent[..lent.len().min(left)]);
                }
                Some((LaneSocket::Lane(_), _)) => {
                    let room = wanted.clamp(outgoing::SMALL_BYTES, STAGING_BYTES);
                    if self.staging.len() < room {
                        self.staging.resize(room, 0);
                    }
                    self.unread = 0..self.incoming.read(&self.wires, &mut self.staging[..room])?;
                }
            }
        }
        Ok(&self.staging[self.unread.clone()])
    }

    fn release(&mut self, bytes: usize) {
        if !self.unread.is_empty() {
            self.unread.start += bytes;
        } else if bytes > 0 {
            self.wires.spine.release(bytes);
            self.incoming.pass(bytes);
        }
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.unread.is_empty() || into.is_empty() {
            return receive_lent(self, into);
        }
        match self.incoming.advance(&mut self.wires.spine)? {
            None => Ok(0),
            Some((LaneSocket::Lane(_), _)) => self.incoming.read(&self.wires, into),
            Some((LaneSocket::Spine, left)) => {
                let room = left.min(into.len());
                let bytes = self.wires.spine.receive(&mut into[..room])?;
                self.incoming.pass(bytes);
                Ok(bytes)
            }
        }
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        let (from, to) = (self.incoming.awaited(), self.outgoing.awaited());
        let spine_has_bytes = from == LaneSocket::Spine && self.wires.spine.has_unread();
        if interest.bytes && (spine_has_bytes || !self.unread.is_empty()) {
            return None;
        }
        if interest.bytes && interest.room && from != to {
            // If the kernel refuses, the caller only goes without its sleep.
            self.watch(from, epoll::EventFlags::IN)?;
            self.watch(to, epoll::EventFlags::OUT)?;
            return Some(PollFd::new(&self.both.0, PollFlags::IN));
        }
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, interest.bytes);
        events.set(PollFlags::OUT, interest.room);
        Some(PollFd::new(self.wires.stream(if interest.bytes { from } else { to }), events))
    }

    fn disarm(&mut self, _signalled: bool) {
        let (set, watched) = &mut self.both;
        for wire in watched.drain(..) {
            let _ = epoll::delete(set.as_fd(), self.wires.stream(wire));
        }
    }
}

impl Sockets {
    fn stream(&self, wire: LaneSocket) -> &TcpStream {
        match wire {
            LaneSocket::Spine => self.spine.stream(),
            LaneSocket::Lane(lane) => &self.lanes[lane],
        }
    }
}
