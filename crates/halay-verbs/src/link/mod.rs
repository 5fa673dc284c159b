//! A link over one queue pair or several, its *rails*.
//!
//! The stream is cut into messages, which take the rails in turn, so the receiver knows where the
//! next one is. Each is one RDMA write: into the peer's ring, out of which the peer reduces, or into
//! the buffer that the peer would only copy it to.
//!
//! An idle queue pair never notices that its peer is gone. So the link keeps the connection over
//! which it was set up, and takes the end of that for the end of the peer.
//!
//! A wait polls first, and then sleeps on the completion channels and on that connection. Closing a
//! link waits until the peer's device has all that was sent.
//!
//! A failed port fails the job. To move its traffic elsewhere, a rank would have to keep a copy of
//! all that it sends, or wait for each peer to confirm it. The error names the port, unless the
//! sender had already finished with it.

pub mod flow;
mod incoming;
mod outgoing;
mod rail;
mod rings;

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use halay_transport::{Interest, Link, Registry, closed};
use incoming::Incoming;
use outgoing::Outgoing;
pub use rail::{Address, LEAST_MESSAGE_BYTES, Rail};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;

use crate::rdma::SharedResources;

pub const MAX_RAILS: usize = 16;
/// These stand for the socket and for any device, among the rails' events.
const LIFELINE: u64 = MAX_RAILS as u64;
const DEVICE: u64 = LIFELINE + 1;
/// How soon a wait here notices that it should give up.
const GLANCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A [`Link`] over RDMA.
pub struct VerbsLink {
    // These go first: the device is then done with the program's memory, and the peer has all that
    // was sent when it sees the socket close.
    rails: Vec<Rail>,
    outgoing: Outgoing,
    incoming: Incoming,
    lifeline: Option<Box<dyn AsFd + Send>>,
    /// Stands for the rails and the socket in a sleep.
    events: OwnedFd,
    is_closed: bool,
    resources: Arc<SharedResources>,
}

impl VerbsLink {
    /// Both ends list their 1 to [`MAX_RAILS`] connected rails in one order.
    pub(crate) fn new(rails: Vec<Rail>, resources: Arc<SharedResources>) -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let watch = |descriptor, token| {
            epoll::add(&events, descriptor, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
        };
        for (place, rail) in (0..).zip(&rails) {
            watch(rail.events(), place)?;
            match watch(rail.device().events(), DEVICE) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(VerbsLink {
            rails,
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            lifeline: None,
            events,
            is_closed: false,
            resources,
        })
    }

    /// Keeps `lifeline`, which becomes readable when the other end is gone.
    pub fn with_lifeline(mut self, lifeline: impl AsFd + Send + 'static) -> io::Result<Self> {
        epoll::add(
            &self.events,
            &lifeline,
            epoll::EventData::new_u64(LIFELINE),
            epoll::EventFlags::IN,
        )?;
        self.lifeline = Some(Box::new(lifeline));
        Ok(self)
    }

    /// Sleeps until `interest` may be met, or for a moment.
    pub(crate) fn doze(&mut self, interest: Interest) {
        if let Some(armed) = self.arm(interest) {
            let _ = poll(&mut [armed], Some(&GLANCE));
        }
    }

    fn check(&self) -> io::Result<()> {
        match self.rails.iter().find_map(|rail| rail.fault.as_ref()) {
            _ if self.is_closed => Err(closed()),
            Some(fault) => Err(io::Error::other(fault.clone())),
            None => Ok(()),
        }
    }

    /// Takes in what has come if nothing is unread, and fails if nothing more will.
    fn fetch(&mut self) -> io::Result<()> {
        if !self.incoming.has_bytes(&self.rails) {
            self.incoming.pump(&mut self.rails);
        }
        if self.incoming.has_bytes(&self.rails) { Ok(()) } else { self.check() }
    }

    /// Clears the events that have come, asks for the next, and takes in what came before that.
    fn listen(&mut self, writes_too: bool) {
        let mut room = [MaybeUninit::uninit(); 2 * MAX_RAILS + 1];
        if let Ok((ready, _)) = epoll::wait(&self.events, &mut room, Some(&Timespec::default())) {
            for event in ready {
                match event.data.u64() {
                    LIFELINE => self.is_closed = true,
                    DEVICE => self.rails.iter().for_each(|rail| rail.device().take_events()),
                    place => self.rails[place as usize].clear_events(),
                }
            }
        }
        self.rails.iter_mut().for_each(|rail| rail.request_event(writes_too));
    }

    /// Destroying a queue pair discards what it has not delivered, so this waits for that, as long
    /// as the device goes on trying and anybody could care.
    fn linger(&mut self, patience: Duration) {
        let start = Instant::now();
        while start.elapsed() < patience && !self.resources.is_job_lost.load(Ordering::Relaxed) {
            self.listen(true);
            let undelivered =
                self.rails.iter_mut().map(Rail::is_delivered).filter(|done| !done).count();
            if undelivered == 0 || self.check().is_err() {
                return;
            }
            let _ = poll(&mut [PollFd::new(&self.events, PollFlags::IN)], Some(&GLANCE));
        }
    }
}

impl Link for VerbsLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.is_closed && !self.outgoing.is_under_way() {
            return Err(closed());
        }
        let taken = self.outgoing.send(parts, &mut self.rails, &self.resources)?;
        // The peer may have read the last bytes and closed before their completion was seen here.
        if taken == 0 { self.check().map(|()| 0) } else { Ok(taken) }
    }

    fn lend(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        self.fetch()?;
        self.incoming.lend(&self.rails)
    }

    fn release(&mut self, bytes: usize) {
        self.incoming.release(bytes, &mut self.rails);
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fetch()?;
        self.incoming.receive(into, &mut self.rails, &self.resources)
    }

    fn registry(&self) -> Option<Arc<dyn Registry>> {
        Some(self.resources.registry.clone())
    }

    #[allow(unsafe_code)]
    unsafe fn advertise(&mut self, ahead: usize, into: &mut [u8]) -> bool {
        self.incoming.advertise(ahead, into, &mut self.rails, &self.resources)
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        self.listen(interest.room && self.outgoing.is_under_way());
        let has_bytes = self.incoming.has_bytes(&self.rails);
        let has_room = self.outgoing.can_move(&self.rails);
        let is_met =
            interest.bytes && has_bytes || interest.room && has_room || self.check().is_err();
        (!is_met).then(|| PollFd::new(&self.events, PollFlags::IN))
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        // A link with no lifeline was only a trial, whose ends know what has arrived.
        if self.lifeline.is_some() && !self.rails.iter().any(Rail::is_inherited) {
            self.linger(self.resources.options.patience());
        }
    }
}
