//! A link through memory that two ranks share.
//!
//! The memory is a sealed `memfd`, so it does not count against `/dev/shm` and vanishes with its
//! last user. It is passed over a Unix socket, which then stays open for two purposes: a byte on
//! it wakes a sleeping peer, and its end tells that the peer is gone.

mod arena;
mod fork;
mod header;
mod mailbox;
mod mapping;
mod segment;
mod view;

use std::cell::UnsafeCell;
use std::io::{self, IoSlice};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;

pub use arena::{Arena, Loan, SharedBuffer};
use halay_kernels::uncached;
use mailbox::Mailbox;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
pub use segment::Segment;
pub use view::{Key, View};

use crate::link::{Interest, Link, closed, receive_lent};

/// A [`Link`] through shared memory.
pub struct ShmLink {
    mailbox: Mailbox,
    socket: UnixStream,
    peer_gone: bool,
}

impl ShmLink {
    /// Joins a segment to the socket over which it was passed.
    pub fn new(segment: Segment, socket: UnixStream) -> Self {
        ShmLink { mailbox: Mailbox::new(segment), socket, peer_gone: false }
    }

    #[inline]
    fn wake_peer(&self, gained: Interest) {
        if self.mailbox.claim_sleeper(gained) {
            // A full socket already holds a wake-up, and a closed one is noticed by `disarm`.
            let _ =
                rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }
}

impl Link for ShmLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.mailbox.post(parts) {
            0 if self.peer_gone => Err(closed()),
            0 => Ok(0),
            bytes => {
                self.wake_peer(Interest::BYTES);
                Ok(bytes)
            }
        }
    }

    fn lend(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        match self.mailbox.unread()? {
            [] if self.peer_gone => Err(closed()),
            unread => Ok(unread),
        }
    }

    fn release(&mut self, bytes: usize) {
        if self.mailbox.consume(bytes) {
            self.wake_peer(Interest::ROOM);
        }
    }

    fn receive_uncached(&mut self, into: &mut [u8]) -> io::Result<usize> {
        receive_lent(self, into, uncached::copy)
    }

    fn lend_to_refill(&mut self) -> io::Result<Option<&mut [u8]>> {
        self.mailbox.unread_slot()
    }

    fn send_refilled(&mut self, bytes: usize) {
        self.mailbox.post_unread_slot(bytes);
        self.wake_peer(Interest { bytes: true, room: true });
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        let may_sleep = !self.peer_gone && self.mailbox.announce_sleep(interest);
        may_sleep.then(|| PollFd::new(&self.socket, PollFlags::IN))
    }

    fn disarm(&mut self, signalled: bool) {
        self.mailbox.announce_awake();
        if signalled {
            match rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(_) | Err(_) => self.peer_gone = true,
            }
        }
    }
}
