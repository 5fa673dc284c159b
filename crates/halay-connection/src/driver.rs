//! The task's side of a connection: heartbeats, resending, and news of the socket.

use std::future::pending;
use std::net::TcpStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use halay_transport::tcp;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Keys;
use crate::shared::{Inner, Shared};
use crate::state::{Cause, TICK};

/// A socket this young may have been chosen while the other end was still dialling another.
const YOUNG_TICKS: u32 = 2;
/// A tick this late shows that the process was stopped, and explains a new socket for as long again.
const PAUSE: Duration = Duration::from_millis(750);
/// For the other end of a connection that cannot heal to take its last bytes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Keeps a connection going while its user does something else. Once this is dropped, the
/// connection ends with its socket.
pub struct Driver {
    shared: Shared,
    wake: Arc<Notify>,
    /// Whether it sends heartbeats, and expects them.
    beats: bool,
    next_tick: Instant,
    continued_at: Option<Instant>,
    socket_ticks: u32,
    was_silent: bool,
    /// The position up to which a new socket must send what the old one lost.
    resend_until: u64,
    /// The socket, while its readiness is awaited. At other times data must not wake this thread.
    registered: Option<AsyncFd<Arc<TcpStream>>>,
}

/// What has become of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It needs a new socket. A silent one stays in use until then.
    Failed(Cause),
    /// The silent socket works again.
    Recovered,
    /// Both ends use a new socket.
    Resumed(Cause),
    /// It is over, and the driver has nothing more to do.
    Ended,
}

/// Shows whether a connection has delivered what was written.
pub struct Monitor(Weak<Mutex<Inner>>);

impl Driver {
    pub(crate) fn new(shared: Shared) -> Self {
        let wake = shared.lock().driver.clone();
        Driver {
            shared,
            wake,
            beats: true,
            next_tick: next_tick(),
            continued_at: None,
            socket_ticks: 0,
            was_silent: false,
            resend_until: 0,
            registered: None,
        }
    }

    /// Goes on over `socket`, which the other end must attach too.
    pub fn attach(&mut self, socket: TcpStream, keys: Keys) {
        // A socket that cannot be set up fails at its first use.
        let _ = tcp::prepare(&socket);
        self.look_for_pause();
        let mut inner = self.shared.lock();
        if self.continued_at.is_some_and(|then| then.elapsed() < PAUSE) {
            inner.state.handle_pause();
        }
        inner.drop_socket();
        inner.state.attach(keys);
        (inner.socket, inner.breakage, inner.is_listened_to) = (Some(socket.into()), None, false);
        inner.flush();
        (self.socket_ticks, self.was_silent) = (0, false);
        self.resend_until = inner.state.position();
    }

    /// Whether the socket works and is so new that it should not be traded for another yet.
    pub fn has_new_socket(&self) -> bool {
        self.socket_ticks < YOUNG_TICKS && self.shared.lock().socket.is_some()
    }

    /// Whether the other end is known to have this connection.
    pub fn has_heard(&self) -> bool {
        self.shared.lock().state.has_heard()
    }

    /// A view of this connection that does not keep it open.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::downgrade(&self.shared))
    }

    /// Ends the connection, since its other end is gone.
    pub fn give_up(self) {
        self.shared.lock().is_lost = true;
    }

    /// Drives a connection that ends with its first socket.
    pub async fn run_without_healing(mut self) {
        self.beats = false;
        while !matches!(self.next().await, Event::Failed(_) | Event::Ended) {}
    }

    /// Drives the connection until something happens to it. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Event {
        loop {
            let (event, wants_room) = self.advance();
            if let Some(event) = event {
                return event;
            }
            let interest = match wants_room {
                true => Interest::READABLE | Interest::WRITABLE,
                false => Interest::READABLE,
            };
            let ready = async {
                let Some(socket) = &self.registered else { return pending().await };
                socket.ready(interest).await.map(|mut readiness| readiness.clear_ready())
            };
            tokio::select! {
                _ = ready => {}
                () = self.wake.notified() => {}
                () = sleep_until(self.next_tick) => self.tick(),
            }
        }
    }

    /// Also returns whether there are bytes to send.
    fn advance(&mut self) -> (Option<Event>, bool) {
        let mut inner = self.shared.lock();
        let is_needed = |inner: &Inner| {
            let is_resuming = !inner.state.is_open() || !inner.state.has_sent(self.resend_until);
            inner.is_driven || inner.state.is_closing() || is_resuming
        };
        if is_needed(&inner) {
            Inner::pump(&mut inner);
            inner.state.acknowledge();
        }
        inner.flush();
        inner.wake_user();

        let socket = inner.socket.as_ref().filter(|_| is_needed(&inner));
        let known = self.registered.as_ref().map(AsyncFd::get_ref);
        if socket.map(Arc::as_ptr) != known.map(Arc::as_ptr) {
            // If the kernel refuses, the ticks move the bytes.
            #[allow(
                deprecated,
                reason = "it is unsound only for a value that does not own its descriptor"
            )]
            let register = |socket: &Arc<TcpStream>| AsyncFd::new(socket.clone()).ok();
            self.registered = socket.and_then(register);
        }
        let is_silent = self.beats && inner.state.is_silent();
        let is_overdue =
            !self.beats && inner.state.is_closing() && is_unheard_for(&inner, CLOSE_TIMEOUT);
        let event = if inner.has_ended() || is_overdue {
            Some(Event::Ended)
        } else if let Some(cause) = inner.state.poll_resumption() {
            Some(Event::Resumed(cause))
        } else if let Some(cause) = inner.breakage.take() {
            self.was_silent = false;
            Some(Event::Failed(cause))
        } else if is_silent != std::mem::replace(&mut self.was_silent, is_silent) {
            Some(if is_silent { Event::Failed(Cause::Silent) } else { Event::Recovered })
        } else {
            None
        };
        (event, inner.state.has_unsent())
    }

    fn look_for_pause(&mut self) {
        if self.next_tick.elapsed() > PAUSE {
            self.continued_at = Some(Instant::now());
        }
    }

    fn tick(&mut self) {
        self.look_for_pause();
        (self.next_tick, self.socket_ticks) = (next_tick(), self.socket_ticks.saturating_add(1));
        let mut inner = self.shared.lock();
        // If bytes have come since the last tick, the user is reading, or has just been.
        if self.beats && inner.state.silent_ticks() != Some(0) {
            Inner::pump(&mut inner);
        }
        inner.state.handle_tick(self.beats);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut inner = self.shared.lock();
        inner.is_abandoned = true;
        inner.wake_user();
        if inner.has_ended() {
            inner.socket = None;
        }
    }
}

impl Monitor {
    /// Whether data is waiting on the network now, and the bytes that the present socket has delivered.
    pub fn load(&self) -> Option<(bool, u64)> {
        let socket = self.0.upgrade()?.lock().socket.clone()?;
        let info = tcp::statistics(&socket);
        // Fewer may only await a delayed acknowledgement. With none, any backlog awaits the reader.
        let least_segments = if info.tcpi_notsent_bytes > 0 { 1 } else { 3 };
        Some((info.tcpi_unacked >= least_segments, info.tcpi_bytes_acked))
    }

    /// Acknowledges what has come, and returns whether there is nothing to wait for: the other end
    /// has all that was written, or is gone, or has not been heard for `limit`.
    pub fn settle(&self, limit: Duration) -> bool {
        let Some(shared) = self.0.upgrade() else { return true };
        let mut inner = shared.lock();
        Inner::pump(&mut inner);
        inner.state.acknowledge();
        inner.flush();
        inner.wake_user();
        inner.state.is_delivered() || inner.has_ended() || is_unheard_for(&inner, limit)
    }
}

fn is_unheard_for(inner: &Inner, limit: Duration) -> bool {
    TICK * inner.state.unheard_ticks() > limit
}

/// All connections of a thread tick together, so that it wakes once for them.
fn next_tick() -> Instant {
    thread_local!(static ORIGIN: Instant = Instant::now());
    let (origin, now) = (ORIGIN.with(|origin| *origin), Instant::now());
    now + TICK - Duration::from_nanos(((now - origin).as_nanos() % TICK.as_nanos()) as u64)
}
