//! All the links of one transport, and the thread that calls MPI for them while nobody else does.
//!
//! MPI has no descriptor to sleep on, and moves large messages only during calls. So this thread
//! polls for the links whose callers sleep, have gone on to other work, or have closed them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use halay::transport::Interest;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::wire::PeerRequests;

/// Every MPI has tags up to here. A link takes two.
const MAX_TAG: c_int = 32_767;
const NAP: Duration = Duration::from_micros(200);
/// Waking the thread costs a sender a system call, so it stays up this long after its last work.
const STAY_UP: Duration = Duration::from_millis(100);
/// For the last messages to leave, when the program finalises MPI.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Hub {
    state: Mutex<HubState>,
    thread: OnceLock<Thread>,
}

#[derive(Default)]
struct HubState {
    /// By their first tag.
    lines: BTreeMap<c_int, Arc<Line>>,
    is_finalized: bool,
}

/// What a link shares with the hub.
pub struct Line {
    pub state: Mutex<State>,
    /// Readable once what was awaited has happened.
    pub bell: OwnedFd,
}

#[derive(Default)]
pub struct State {
    /// MPI is called only through this, so not at all once it is gone.
    wire: Option<PeerRequests>,
    /// Why it is gone.
    fault: Option<String>,
    pub awaited: Option<Interest>,
    pub is_closed: bool,
}

impl State {
    /// A failure of MPI is final, and is what every later call gets.
    pub fn with_wire<R>(
        &mut self,
        work: impl FnOnce(&mut PeerRequests) -> io::Result<R>,
    ) -> io::Result<R> {
        let Some(wire) = &mut self.wire else {
            return Err(io::Error::other(self.fault.clone().unwrap_or_default()));
        };
        work(wire).inspect_err(|error| {
            if error.kind() != io::ErrorKind::UnexpectedEof {
                self.end(error.to_string());
            }
        })
    }

    /// Gives the line its wire, unless MPI was finalised meanwhile.
    pub fn begin(&mut self, make: impl FnOnce() -> io::Result<PeerRequests>) -> io::Result<()> {
        match &self.fault {
            Some(fault) => Err(io::Error::other(fault.clone())),
            None => make().map(|wire| self.wire = Some(wire)),
        }
    }

    fn end(&mut self, why: String) {
        (self.wire, self.fault) = (None, Some(why));
    }
}

impl Hub {
    pub fn start() -> io::Result<Arc<Self>> {
        let hub = Arc::new(Hub::default());
        let served = hub.clone();
        let thread =
            thread::Builder::new().name("halay-mpi".into()).spawn(move || served.serve())?;
        hub.thread.get_or_init(|| thread.thread().clone());
        Ok(hub)
    }

    /// A line with no wire yet, and its first tag.
    pub fn add(&self) -> io::Result<(c_int, Arc<Line>)> {
        let mut state = self.state.lock();
        if state.is_finalized {
            return Err(io::Error::other(FINALIZED));
        }
        let tag = (0..MAX_TAG).step_by(2).find(|tag| !state.lines.contains_key(tag));
        let tag = tag.ok_or_else(|| io::Error::other("a rank can have 16,384 links over MPI"))?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let line = Arc::new(Line { state: Mutex::default(), bell });
        state.lines.insert(tag, line.clone());
        Ok((tag, line))
    }

    /// Tells the thread that there may be work.
    pub fn wake(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Lets the last messages leave, and then ends every link. MPI is not called afterwards.
    pub fn finalize(&self) {
        let start = Instant::now();
        let is_sending = |line: &Arc<Line>| {
            line.state.lock().wire.as_ref().is_some_and(PeerRequests::is_sending)
        };
        self.wake();
        while start.elapsed() < FLUSH_TIMEOUT && self.state.lock().lines.values().any(is_sending) {
            thread::sleep(NAP);
        }
        let mut state = self.state.lock();
        state.is_finalized = true;
        for line in std::mem::take(&mut state.lines).into_values() {
            line.state.lock().end(FINALIZED.into());
            line.ring();
        }
        self.wake();
    }

    fn serve(&self) {
        let mut last_work = Instant::now();
        loop {
            let mut state = self.state.lock();
            if state.is_finalized {
                return;
            }
            state.lines.retain(|_, line| {
                let attention = line.attend();
                if attention == Some(true) {
                    last_work = Instant::now();
                }
                attention.is_some()
            });
            drop(state);
            if last_work.elapsed() < STAY_UP {
                thread::sleep(NAP);
            } else {
                thread::park();
                last_work = Instant::now();
            }
        }
    }
}

const FINALIZED: &str = "MPI was finalised; shut the world down before that";

impl Line {
    /// Returns whether it needs more attention, or `None` if it is over and its tags are free.
    fn attend(&self) -> Option<bool> {
        // Whoever holds it is calling MPI.
        let Some(mut state) = self.state.try_lock() else { return Some(true) };
        if state.is_closed {
            if state.with_wire(PeerRequests::wind_down).unwrap_or(true) {
                state.wire = None;
                return None;
            }
            return Some(true);
        }
        let awaited = state.awaited;
        if awaited.is_none() && !state.wire.as_ref().is_some_and(PeerRequests::is_sending) {
            return Some(false);
        }
        if state.with_wire(|wire| wire.is_ready(awaited.unwrap_or_default())).unwrap_or(true)
            && state.awaited.take().is_some()
        {
            self.ring();
        }
        Some(true)
    }

    fn ring(&self) {
        // This fails only if the count is at its limit, which wakes the sleeper as well.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}
