//! What a connection's user and its driver share: the state, and the socket that serves it now.
//!
//! The user moves the bytes while it is in a call. The driver does while it is not, since the other
//! end may need what a broken socket has lost while this end's program computes.
//!
//! The two share the state under a lock, which is uncontended in a healthy job. The driver looks in
//! four times a second.

use std::io::{self, IoSlice};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use halay_transport::tcp;
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::sockopt;
use tokio::sync::Notify;

use crate::state::{Cause, MOST_READ_BYTES, State};

pub type Shared = Arc<Mutex<Inner>>;

#[derive(Default)]
pub struct Inner {
    pub state: State,
    pub socket: Option<Arc<TcpStream>>,
    /// How the last socket broke, until the driver has seen it.
    pub breakage: Option<Cause>,
    /// Whether the other end is gone for good, and whether the driver is.
    pub is_lost: bool,
    pub is_abandoned: bool,
    /// Whether the driver moves all bytes, for a user that is a task.
    pub is_driven: bool,
    /// Whether the user sleeps until the socket has bytes. Taking those would leave it asleep.
    pub is_listened_to: bool,
    /// The user's tasks that wait to read and to write.
    pub wakers: [Option<Waker>; 2],
    /// An eventfd that is signalled when a socket opens, or the connection ends.
    pub bell: Option<Arc<OwnedFd>>,
    /// One that is signalled only when it ends.
    pub end_bell: Option<Arc<OwnedFd>>,
    pub driver: Arc<Notify>,
}

impl Inner {
    /// Whether nothing more will be sent or received.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.is_lost || self.state.is_finished() || self.is_abandoned && self.socket.is_none()
    }

    /// Gives the socket all that it takes.
    #[inline]
    pub fn flush(&mut self) {
        while self.state.has_unsent()
            && let Some(socket) = &self.socket
        {
            match tcp::write(socket, &[IoSlice::new(self.state.unsent())]) {
                Ok(0) => return,
                Ok(bytes) => self.state.handle_sent(bytes),
                Err(error) => return self.fail_after_reading(&error),
            }
        }
    }

    /// Reads once, and returns whether anything came.
    #[inline]
    pub fn fill(&mut self, wanted: usize) -> bool {
        self.fill_into(wanted, &mut &mut [][..])
    }

    /// As [`fill`](Self::fill). Payloads may go straight to `direct`, which moves past them.
    #[inline]
    pub fn fill_into(&mut self, wanted: usize, direct: &mut &mut [u8]) -> bool {
        self.read(wanted, direct).unwrap_or_else(|cause| {
            self.break_socket(cause);
            false
        })
    }

    /// Leaves the socket, which is reset, so that the other end does not take that for a death.
    pub fn drop_socket(&mut self) {
        if let Some(socket) = self.socket.take() {
            let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            // This sends nothing, and wakes a user that sleeps on it.
            let _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// Wakes the user, wherever it sleeps, after the driver has changed something.
    pub fn wake_user(&mut self) {
        self.wakers.iter_mut().filter_map(Option::take).for_each(Waker::wake);
        let has_ended = self.has_ended();
        let bell = self.bell.take_if(|_| has_ended || self.state.is_open());
        for bell in bell.into_iter().chain(self.end_bell.take_if(|_| has_ended)) {
            let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
        }
        if let Some(socket) = self.socket.as_ref().filter(|_| has_ended) {
            let _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// Reads all that has come and sends what is due, unless the user is about to. The lock is given
    /// up between reads.
    pub fn pump(inner: &mut MutexGuard<'_, Inner>) {
        // Most connections never carry more than a little, and need no large buffer.
        let mut wanted = 0;
        while !inner.is_listened_to && inner.fill(wanted) {
            wanted = MOST_READ_BYTES.min(2 * inner.state.payload_bytes());
            MutexGuard::bump(inner);
        }
        inner.flush();
    }

    #[inline]
    fn read(&mut self, wanted: usize, direct: &mut &mut [u8]) -> Result<bool, Cause> {
        let Some(socket) = self.socket.as_ref().filter(|_| !self.state.is_finished()) else {
            return Ok(false);
        };
        let bytes = tcp::read(socket, self.state.room(wanted)).map_err(|error| cause_of(&error))?;
        if bytes > 0 {
            let had_resumed = self.state.has_resumed();
            self.state.handle_received(bytes, direct).map_err(|_| Cause::Damaged)?;
            if !had_resumed || self.state.is_finished() {
                self.driver.notify_one();
            }
        }
        Ok(bytes > 0)
    }

    /// A process that has ended cannot send its last bytes again, so they are read first.
    #[cold]
    fn fail_after_reading(&mut self, error: &io::Error) {
        while self.read(MOST_READ_BYTES, &mut &mut [][..]) == Ok(true) {}
        self.break_socket(cause_of(error));
    }

    #[cold]
    fn break_socket(&mut self, cause: Cause) {
        // The other end closes the sockets that it has not chosen, too.
        let is_spare =
            cause == Cause::Closed && self.state.has_heard() && !self.state.has_resumed();
        let cause = if is_spare { Cause::Reset } else { cause };
        self.state.detach(cause);
        self.drop_socket();
        self.breakage = Some(cause);
        self.driver.notify_one();
    }
}

pub fn new_bell() -> io::Result<Arc<OwnedFd>> {
    Ok(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
}

fn cause_of(error: &io::Error) -> Cause {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => Cause::Closed,
        _ => Cause::Reset,
    }
}
