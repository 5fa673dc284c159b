//! Fitting a program's transport between Halay's own link, which sets it up, and the executor.

use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use halay_bootstrap::Upgrade;
use halay_core::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Interest, Link, Transport};

type OwnLink = Box<dyn halay_transport::Link>;

/// A program's link, as the executor wants it.
pub struct Adapter(pub Box<dyn Link>);

/// One of Halay's links, made to block.
struct Blocking {
    link: OwnLink,
    timeout: Option<Timespec>,
}

pub fn upgrade_to(
    transport: Arc<dyn Transport>,
    rank: usize,
    timeout: Option<Duration>,
) -> Upgrade {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    Arc::new(move |peer, link| {
        let mut setup = Blocking { link, timeout };
        let connect = || -> io::Result<OwnLink> {
            let link = transport.connect(rank, peer, &mut setup)?;
            // Neither end closes the set-up link while the other still needs it.
            setup.write_all(&[0])?;
            setup.read_exact(&mut [0])?;
            Ok(Box::new(Adapter(link)))
        };
        // Without this, a panic would leave the link's caller waiting.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(connect));
        outcome.unwrap_or_else(|_| Err(io::Error::other("it panicked"))).map_err(|cause| {
            let name = transport.name();
            let message = format!(
                "rank {rank} cannot reach rank {peer} by {name}: {cause}; check that transport"
            );
            Error::new(ErrorKind::PeerLost, message).blaming(peer)
        })
    })
}

impl halay_transport::Link for Adapter {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.send(parts)? {
            taken if taken <= parts.iter().map(|part| part.len()).sum() => Ok(taken),
            _ => Err(io::Error::other("the transport claims to have sent more than it was given")),
        }
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        self.0.lend(wanted)
    }

    fn release(&mut self, bytes: usize) {
        self.0.release(bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        let (descriptor, awaited) = self.0.arm(interest)?;
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, awaited.bytes);
        events.set(PollFlags::OUT, awaited.room);
        Some(PollFd::from_borrowed_fd(descriptor, events))
    }

    fn disarm(&mut self, signalled: bool) {
        self.0.disarm(signalled);
    }
}

impl Blocking {
    /// Repeats `attempt` until it moves a byte.
    fn persist(
        &mut self,
        interest: Interest,
        mut attempt: impl FnMut(&mut OwnLink) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            if let moved @ 1.. = attempt(&mut self.link)? {
                return Ok(moved);
            }
            let ready =
                self.link.arm(interest).map(|armed| poll(&mut [armed], self.timeout.as_ref()));
            self.link.disarm(matches!(ready, Some(Ok(1..))));
            if ready == Some(Ok(0)) {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "no answer within HALAY_PEER_TIMEOUT",
                ));
            }
        }
    }
}

impl Read for Blocking {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if into.is_empty() {
            Ok(0)
        } else {
            self.persist(Interest::BYTES, |link| link.receive(into))
        }
    }
}

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(bytes)];
        if bytes.is_empty() {
            Ok(0)
        } else {
            self.persist(Interest::ROOM, |link| link.send(&parts))
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
