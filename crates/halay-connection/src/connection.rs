//! The user's side of a connection: a stream for a task, or a link for a thread that moves data.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::process;
use std::sync::Arc;
use std::task::{Context, Poll};

use halay_transport::{Interest, Lane, Link, closed, tcp};
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::socket_send_buffer_size;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::shared::{Inner, Shared, new_bell};
use crate::state::{MOST_READ_BYTES, Payloads};
use crate::{Driver, Keys};

/// An encrypted byte stream that outlives its sockets. Dropping it closes it.
pub struct Connection {
    shared: Shared,
    payloads: Payloads,
    /// A forked child must not take the lock, nor close its parent's stream.
    process: u32,
}

/// A connection whose bytes its own thread moves.
struct ConnectionLink {
    connection: Connection,
    /// Bytes that were sealed, and are reported as taken only once the socket has them all. A call
    /// can then end with nothing left for another thread to send.
    untaken: usize,
    /// The position at which this end last looked for acknowledgements.
    looked_at: u64,
    asleep_on: Option<Arc<dyn AsFd + Send + Sync>>,
}

/// A connection that is kept only to learn of its end, which makes its descriptor readable.
pub struct Lifeline {
    _connection: Connection,
    end_bell: Arc<OwnedFd>,
}

impl Connection {
    /// Takes over a socket whose handshake gave `keys`. The driver must be run.
    pub fn new(socket: TcpStream, keys: Keys) -> (Self, Driver) {
        let shared = Shared::new(Inner { is_driven: true, ..Inner::default() }.into());
        let mut driver = Driver::new(shared.clone());
        driver.attach(socket, keys);
        (Connection { shared, payloads: Payloads::default(), process: process::id() }, driver)
    }

    /// Leaves the moving of bytes to the thread that uses the link.
    pub fn into_lane(self) -> Box<dyn Lane> {
        let mut inner = self.shared.lock();
        inner.is_driven = false;
        inner.driver.notify_one();
        drop(inner);
        Box::new(ConnectionLink { connection: self, untaken: 0, looked_at: 0, asleep_on: None })
    }

    /// Keeps this open, with nothing more to say.
    pub fn into_lifeline(self) -> io::Result<Lifeline> {
        let (end_bell, mut inner) = (new_bell()?, self.shared.lock());
        inner.end_bell = Some(end_bell.clone());
        inner.wake_user();
        drop(inner);
        Ok(Lifeline { _connection: self, end_bell })
    }

    fn close(&self) {
        let mut inner = self.shared.lock();
        inner.state.close();
        inner.is_listened_to = false;
        // Closing a socket with bytes unread would discard what it has yet to send.
        Inner::pump(&mut inner);
        inner.driver.notify_one();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.process == process::id() {
            self.close();
        }
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end_bell.as_fd()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Connection { shared, payloads, .. } = self.get_mut();
        if payloads.unread().is_empty() {
            let mut inner = shared.lock();
            if inner.state.has_payloads() {
                inner.state.take_payloads(payloads);
                inner.driver.notify_one();
            } else if !inner.has_ended() {
                inner.wakers[0] = Some(context.waker().clone());
                return Poll::Pending;
            }
        }
        let bytes = payloads.unread().len().min(into.remaining());
        into.put_slice(&payloads.unread()[..bytes]);
        payloads.release(bytes);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut inner = self.shared.lock();
        if inner.has_ended() || inner.state.is_closing() {
            return Poll::Ready(Err(closed()));
        }
        let taken = inner.state.write(&[IoSlice::new(bytes)]);
        if taken == 0 && !bytes.is_empty() {
            inner.wakers[1] = Some(context.waker().clone());
            return Poll::Pending;
        }
        inner.flush();
        inner.driver.notify_one();
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.shared.lock();
        if inner.state.has_sent(inner.state.position()) {
            return Poll::Ready(Ok(()));
        } else if inner.has_ended() {
            return Poll::Ready(Err(closed()));
        }
        inner.wakers[1] = Some(context.waker().clone());
        Poll::Pending
    }

    /// Reads then end once the other end has everything.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close();
        Poll::Ready(Ok(()))
    }
}

impl ConnectionLink {
    /// Gets more payloads if all were read. Returns how many bytes went straight to `direct` instead.
    #[inline]
    fn fetch(&mut self, wanted: usize, mut direct: &mut [u8]) -> io::Result<usize> {
        let (Connection { shared, payloads, .. }, room) = (&mut self.connection, direct.len());
        if !payloads.unread().is_empty() {
            return Ok(0);
        }
        let mut inner = shared.lock();
        // A read may end within a record, or bring only an acknowledgement.
        while !inner.state.has_payloads()
            && direct.len() == room
            && inner.state.is_open()
            && inner.fill_into(wanted, &mut direct)
        {}
        if inner.state.has_payloads() {
            inner.state.take_payloads(payloads);
        } else if direct.len() == room && inner.has_ended() {
            return Err(closed());
        }
        inner.flush();
        Ok(room - direct.len())
    }
}

impl Link for ConnectionLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut inner = self.connection.shared.lock();
        inner.flush();
        if self.untaken == 0 && !inner.has_ended() {
            let (position, is_full) = (inner.state.position(), inner.state.is_window_full());
            if is_full
                || inner.state.expects_acknowledgement()
                    && position >= self.looked_at + MOST_READ_BYTES as u64
            {
                self.looked_at = position;
                look_for_acknowledgements(&mut inner);
            }
            self.untaken = inner.state.write(parts);
            inner.flush();
        }
        if self.untaken == 0 || !inner.state.has_sent(inner.state.position()) {
            return if inner.has_ended() { Err(closed()) } else { Ok(0) };
        }
        let taken = self.untaken.min(parts.iter().map(|part| part.len()).sum());
        self.untaken -= taken;
        Ok(taken)
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        self.fetch(wanted, &mut [])?;
        Ok(self.connection.payloads.unread())
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let direct = self.fetch(into.len(), into)?;
        let (unread, into) = (self.connection.payloads.unread(), &mut into[direct..]);
        let copied = unread.len().min(into.len());
        into[..copied].copy_from_slice(&unread[..copied]);
        self.release(copied);
        Ok(direct + copied)
    }

    fn release(&mut self, bytes: usize) {
        self.connection.payloads.release(bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        self.watch(interest)
            .map(|(descriptor, events)| PollFd::from_borrowed_fd(descriptor, events))
    }

    fn disarm(&mut self, _signalled: bool) {
        if self.asleep_on.take().is_some() {
            self.connection.shared.lock().is_listened_to = false;
        }
    }
}

impl Lane for ConnectionLink {
    fn watch(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let mut inner = self.connection.shared.lock();
        let state = &inner.state;
        let has_bytes = state.has_payloads() || !self.connection.payloads.unread().is_empty();
        let has_room =
            if self.untaken > 0 { state.has_sent(state.position()) } else { state.can_write() };
        if interest.bytes && has_bytes || interest.room && has_room || inner.has_ended() {
            return None;
        }
        let mut events = PollFlags::RDHUP;
        events.set(PollFlags::IN, interest.bytes || self.untaken == 0 && state.is_window_full());
        events.set(PollFlags::OUT, state.has_unsent());
        self.asleep_on = Some(match inner.socket.clone().filter(|_| state.is_open()) {
            Some(socket) => {
                inner.is_listened_to = events.contains(PollFlags::IN);
                socket
            }
            None => {
                // With no descriptor to spare, the caller only goes without its sleep.
                let bell = inner.bell.clone().or_else(|| new_bell().ok())?;
                (inner.bell, events) = (Some(bell.clone()), PollFlags::IN);
                bell
            }
        });
        Some((self.asleep_on.as_ref()?.as_fd(), events))
    }
}

#[cold]
fn look_for_acknowledgements(inner: &mut Inner) {
    if inner.state.is_open() {
        // Data may lie ahead of them.
        inner.fill(inner.state.payload_bytes());
    }
    if let Some(socket) = &inner.socket {
        let (round_trip_us, buffer) =
            (tcp::statistics(socket).tcpi_rtt, socket_send_buffer_size(socket));
        inner.state.fit_window(round_trip_us, buffer.unwrap_or(0));
    }
}
