//! Non-blocking TCP sockets, and a link over one that stays within a host.

mod statistics;

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, sockopt};
pub use statistics::statistics;

use crate::link::{Interest, Lane, Link, closed, receive_lent};

/// The most that is read before it is reduced, so that the reduction finds it in cache.
const STAGING_BYTES: usize = 256 << 10;
/// The least that is asked of the kernel, so that small messages share a system call.
const READ_AHEAD_BYTES: usize = 4 << 10;
/// Within one host, what is on its way then stays in cache. That takes a tenth off 1 MiB.
const LOOPBACK_SEND_BYTES: usize = 256 << 10;
/// A longer round trip is not within a cluster.
const NEARBY_US: u32 = 5_000;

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
        prepare(&stream)?;
        Ok(TcpLink { stream, staging: Vec::new(), unread: 0..0 })
    }
}

impl Link for TcpLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        write(&self.stream, parts)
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
            receive_lent(self, into, <[u8]>::copy_from_slice)
        }
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        self.watch(interest)
            .map(|(descriptor, events)| PollFd::from_borrowed_fd(descriptor, events))
    }
}

impl Lane for TcpLink {
    fn watch(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, interest.bytes);
        events.set(PollFlags::OUT, interest.room);
        (!interest.bytes || self.unread.is_empty()).then(|| (self.stream.as_fd(), events))
    }
}

/// Readies a socket for data.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    // BBR paces at the rate that it last saw, which is too low for a connection that shares a card
    // in one round and has it alone in the next. Anyone may ask for Reno.
    let is_paced = sockopt::tcp_congestion(stream).is_ok_and(|name| name.starts_with("bbr"));
    if is_paced && statistics(stream).tcpi_min_rtt < NEARBY_US {
        let choose = |name| sockopt::set_tcp_congestion(stream, name);
        let _ = choose("cubic").or_else(|_| choose("reno"));
    }
    if let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr())
        && own.ip() == peer.ip()
    {
        let _ = sockopt::set_socket_send_buffer_size(stream, LOOPBACK_SEND_BYTES);
    }
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)
}

/// Returns how many bytes the socket took, which may be none.
#[inline]
pub fn write(stream: &TcpStream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    // The host program may not ignore SIGPIPE.
    let flags = SendFlags::NOSIGNAL;
    match rustix::net::sendmsg(stream, parts, &mut SendAncillaryBuffer::default(), flags) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Returns how many bytes had come, which may be none. The end of the stream is an error.
#[inline]
pub fn read(stream: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(stream, into, RecvFlags::empty()) {
        Ok((0, _)) => Err(closed()),
        Ok((bytes, _)) => Ok(bytes),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(errno.into()),
    }
}
