//! A link over one non-blocking TCP connection.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::ops::Range;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::link::{Interest, Link, closed, receive_lent};

/// The most that is read before it is reduced, so that the reduction finds it in cache.
const STAGING_BYTES: usize = 256 << 10;
/// The least that is asked of the kernel, so that small messages share a system call.
const READ_AHEAD_BYTES: usize = 4 << 10;

/// A [`Link`] over TCP.
pub struct TcpLink {
    stream: TcpStream,
    /// Grows on demand, since most links of a large job carry only small messages.
    staging: Vec<u8>,
    unread: Range<usize>,
}

impl TcpLink {
    /// Takes over a connection whose handshake is done.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(TcpLink { stream, staging: Vec::new(), unread: 0..0 })
    }
}

impl Link for TcpLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // The host program may not ignore SIGPIPE.
        let flags = SendFlags::NOSIGNAL;
        match rustix::net::sendmsg(&self.stream, parts, &mut SendAncillaryBuffer::default(), flags)
        {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => Ok(sent?),
        }
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            let room = wanted.clamp(READ_AHEAD_BYTES, STAGING_BYTES);
            if self.staging.len() < room {
                self.staging.resize(room, 0);
            }
            self.unread = 0..read(&self.stream, &mut self.staging[..room])?;
        }
        Ok(&self.staging[self.unread.clone()])
    }

    fn release(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !into.is_empty() {
            read(&self.stream, into)
        } else {
            receive_lent(self, into)
        }
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, interest.bytes);
        events.set(PollFlags::OUT, interest.room);
        (!interest.bytes || self.unread.is_empty()).then(|| PollFd::new(&self.stream, events))
    }
}

fn read(stream: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(stream, into, RecvFlags::empty()) {
        Ok((0, _)) => Err(closed()),
        Ok((bytes, _)) => Ok(bytes),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(errno.into()),
    }
}
