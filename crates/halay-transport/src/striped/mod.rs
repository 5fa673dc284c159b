//! A link that spreads large sends over several TCP connections, its *lanes*.
//!
//! Each send is a [stripe](stripe::Stripe), whose header goes on one more connection, the *spine*. A
//! small send follows its header there, in the same packet, so it never queues behind a lane's data.
//! A large one is cut into a slice for each lane, and its header gives their lengths.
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
mod shares;
mod stripe;

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use halay_kernels::Workers;
use incoming::Incoming;
use outgoing::Outgoing;
use rustix::event::{PollFd, PollFlags, epoll};
pub use stripe::MAX_LANES;
pub use stripe::parse_stripes;

use crate::link::{Interest, Lane, Link};

/// A core copies and encrypts this much in about the time that it takes to wake a thread.
const WORTH_A_THREAD_BYTES: usize = 64 << 10;

/// A [`Link`] over several TCP connections.
pub struct StripedLink {
    lanes: Lanes,
    outgoing: Outgoing,
    incoming: Incoming,
    /// The connections that a sleep watches, and what stands for them if they are two.
    watched: [Option<Place>; 2],
    both: Option<OwnedFd>,
}

struct Lanes {
    spine: Box<dyn Lane>,
    /// Tells each sender how to [share](shares) its bytes among the lanes.
    reports: Box<dyn Lane>,
    data: Vec<Box<dyn Lane>>,
    workers: Workers,
}

/// One of the connections that carry the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Spine,
    Lane(usize),
}

impl StripedLink {
    /// Both ends list the lanes in one order.
    pub fn new(
        spine: Box<dyn Lane>,
        reports: Box<dyn Lane>,
        data: Vec<Box<dyn Lane>>,
        workers: Workers,
    ) -> io::Result<Self> {
        if !(1..=MAX_LANES).contains(&data.len()) {
            return Err(io::Error::other(format!("a link takes 1 to {MAX_LANES} lanes")));
        }
        Ok(StripedLink {
            outgoing: Outgoing::new(data.len()),
            incoming: Incoming::new(data.len()),
            lanes: Lanes { spine, reports, data, workers },
            watched: [None; 2],
            both: None,
        })
    }
}

impl Link for StripedLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.outgoing.send(&mut self.lanes, parts)
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        self.incoming.lend(&mut self.lanes, wanted)
    }

    fn release(&mut self, bytes: usize) {
        if bytes > 0 {
            self.lanes.at(self.incoming.awaited()).release(bytes);
            self.incoming.pass(bytes);
        }
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.incoming.receive(&mut self.lanes, into)
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        let (from, to) = (self.incoming.awaited(), self.outgoing.awaited());
        if !(interest.bytes && interest.room && from != to) {
            let place = if interest.bytes { from } else { to };
            self.watched = [Some(place), None];
            return self.lanes.at(place).arm(interest);
        }
        self.watched = [Some(from), Some(to)];
        // If the kernel refuses, the caller only goes without its sleep.
        let both = self.both.insert(epoll::create(epoll::CreateFlags::CLOEXEC).ok()?);
        for (place, interest) in [(from, Interest::BYTES), (to, Interest::ROOM)] {
            let (descriptor, events) = self.lanes.at(place).watch(interest)?;
            let events = epoll::EventFlags::from_bits_retain(events.bits().into());
            epoll::add(&*both, descriptor, epoll::EventData::new_u64(0), events).ok()?;
        }
        Some(PollFd::new(both, PollFlags::IN))
    }

    fn disarm(&mut self, signalled: bool) {
        self.both = None;
        for place in std::mem::take(&mut self.watched).into_iter().flatten() {
            self.lanes.at(place).disarm(signalled);
        }
    }
}

impl Lanes {
    #[inline]
    fn at(&mut self, place: Place) -> &mut dyn Lane {
        match place {
            Place::Spine => &mut *self.spine,
            Place::Lane(lane) => &mut *self.data[lane],
        }
    }
}
