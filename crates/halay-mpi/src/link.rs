//! MPI as one of Halay's transports.

use std::ffi::c_int;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use halay::transport::{Interest, Link, Setup, Transport};
use halay::{Error, ErrorKind, Result};
use mpi::Threading;
use mpi::environment::threading_support;
use mpi::traits::Communicator;

use crate::hub::{Hub, Line};
use crate::request::{Address, Private, before_finalizing};
use crate::wire::PeerRequests;

/// Carries Halay's schedules over MPI's point-to-point calls. Give it to
/// [`Builder::transport`](halay::Builder::transport).
///
/// Start-up and heartbeats stay on Halay's own sockets, so hosts need an IP network too. Once MPI is
/// finalised, the world's calls fail.
///
/// It copies each message once more than MPI does, and has a thread that polls MPI while a caller
/// sleeps.
#[derive(Clone)]
pub struct MpiTransport {
    communicator: Private,
    rank: c_int,
    size: c_int,
    hub: Arc<Hub>,
}

struct MpiLink {
    line: Arc<Line>,
    hub: Arc<Hub>,
    message: Vec<u8>,
    read: usize,
}

impl MpiTransport {
    /// All ranks of `communicator` must call it, and MPI must have `MPI_THREAD_MULTIPLE`. It takes
    /// a duplicate, so the program's own messages never meet Halay's. That and one thread last until
    /// MPI is finalised; clones share them, and can serve several worlds.
    pub fn new(communicator: &impl Communicator) -> Result<Self> {
        let (rank, size, level) = (communicator.rank(), communicator.size(), threading_support());
        if level != Threading::Multiple {
            let message = format!(
                "rank {rank}'s MPI has the thread level {level:?}, and Halay calls it from several threads; \
                 start it with mpi::initialize_with_threading(Threading::Multiple)"
            );
            return Err(Error::new(ErrorKind::Setting, message).blaming(rank as usize));
        }
        let start = || {
            let (communicator, hub) = (Private::duplicate(communicator)?, Hub::start()?);
            let ended = hub.clone();
            before_finalizing(move || ended.finalize())?;
            Ok(MpiTransport { communicator, rank, size, hub })
        };
        start().map_err(|error: io::Error| {
            Error::new(
                ErrorKind::System,
                format!("rank {rank} cannot set up MPI as a transport: {error}"),
            )
            .blaming(rank as usize)
        })
    }
}

impl Transport for MpiTransport {
    fn name(&self) -> &str {
        "mpi"
    }

    /// The ends tell each other their ranks in MPI, which need not be those in the world.
    fn connect(
        &self,
        _rank: usize,
        _peer: usize,
        setup: &mut dyn Setup,
    ) -> io::Result<Box<dyn Link>> {
        let (tag, line) = self.hub.add()?;
        let link = MpiLink { line, hub: self.hub.clone(), message: Vec::new(), read: 0 };
        let mut theirs = [[0; size_of::<c_int>()]; 2];
        setup.write_all([self.rank, tag].map(c_int::to_le_bytes).as_flattened())?;
        setup.read_exact(theirs.as_flattened_mut())?;
        let [rank, their_tag] = theirs.map(c_int::from_le_bytes);
        if !(0..self.size).contains(&rank) || !(0..c_int::MAX).contains(&their_tag) {
            return Err(io::Error::other("the other end is in another communicator"));
        }
        let (to, from) = (Address { rank, tag: their_tag }, Address { rank, tag });
        link.line.state.lock().begin(|| PeerRequests::new(self.communicator, to, from))?;
        Ok(Box::new(link))
    }
}

impl Link for MpiLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let sent = self.line.state.lock().with_wire(|wire| wire.send(parts));
        self.hub.wake();
        sent
    }

    fn lend(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.read == self.message.len()
            && self.line.state.lock().with_wire(|wire| wire.receive(&mut self.message))?
        {
            self.read = 0;
        }
        Ok(&self.message[self.read..])
    }

    fn release(&mut self, bytes: usize) {
        self.read = self.message.len().min(self.read + bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)> {
        let mut state = self.line.state.lock();
        if interest.bytes && self.read < self.message.len()
            || state.with_wire(|wire| wire.is_ready(interest)).unwrap_or(true)
        {
            return None;
        }
        let _ = rustix::io::read(&self.line.bell, &mut [0; 8]);
        state.awaited = Some(interest);
        self.hub.wake();
        Some((self.line.bell.as_fd(), Interest::BYTES))
    }

    fn disarm(&mut self, _signalled: bool) {
        self.line.state.lock().awaited = None;
    }
}

impl Drop for MpiLink {
    fn drop(&mut self) {
        let mut state = self.line.state.lock();
        let _ = state.with_wire(PeerRequests::say_farewell);
        state.is_closed = true;
        self.hub.wake();
    }
}
