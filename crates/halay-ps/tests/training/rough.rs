//! A transport that does all that a link may, or that loses data.

#[path = "../../../halay/examples/unix_transport/unix.rs"]
mod unix;

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use halay::transport::{Interest, Link, Setup, Transport};

/// Start-up and heartbeats send less at a time.
const LARGE_BYTES: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
pub enum Rough {
    /// It cuts the stream anywhere, and often has no room.
    Choppy,
    /// Nothing arrives from the first large send on, as where a switch has too small an MTU.
    BlackHole,
}

struct RoughLink {
    link: Box<dyn Link>,
    kind: Rough,
    random: fastrand::Rng,
    is_swallowing: bool,
}

impl Transport for Rough {
    fn name(&self) -> &str {
        "rough"
    }

    fn connect(
        &self,
        rank: usize,
        peer: usize,
        setup: &mut dyn Setup,
    ) -> io::Result<Box<dyn Link>> {
        let (link, random) = (unix::Unix.connect(rank, peer, setup)?, fastrand::Rng::with_seed(1));
        Ok(Box::new(RoughLink { link, kind: *self, random, is_swallowing: false }))
    }
}

impl RoughLink {
    /// From 1 to `bytes`, and often less than a number.
    fn cut(&mut self, bytes: usize) -> usize {
        let most = if self.random.bool() { 7 } else { 30_000 };
        bytes.min(self.random.usize(1..most))
    }
}

impl Link for RoughLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let offered = parts.iter().map(|part| part.len()).sum();
        self.is_swallowing |= self.kind == Rough::BlackHole && offered > LARGE_BYTES;
        match parts.iter().find(|part| !part.is_empty()) {
            _ if self.is_swallowing => Ok(offered),
            Some(part) if self.random.u8(..4) > 0 => {
                let bytes = self.cut(part.len());
                self.link.send(&[IoSlice::new(&part[..bytes])])
            }
            _ => Ok(0),
        }
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        let most = self.cut(usize::MAX);
        self.link.lend(wanted).map(|lent| &lent[..lent.len().min(most)])
    }

    fn release(&mut self, bytes: usize) {
        self.link.release(bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)> {
        self.link.arm(interest)
    }
}
