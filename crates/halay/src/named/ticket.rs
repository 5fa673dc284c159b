//! Where a named call's outcome is left for its owner.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use halay_core::Error;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Ticket {
    /// Once set, the engine no longer touches the call's memory.
    done: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    error: Option<Error>,
    interested: Interested,
}

/// The program's code that must run when a call is done. It runs when this is dropped, which the
/// engine does outside its locks.
#[derive(Default)]
pub struct Interested {
    waker: Option<Waker>,
    /// The buffer of a call whose handle was dropped.
    orphan: Option<Box<dyn Send>>,
}

impl Ticket {
    pub fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    pub fn finish(&self, error: Option<Error>) -> Interested {
        let mut state = self.state.lock();
        state.error = error;
        self.done.store(true, Ordering::Release);
        std::mem::take(&mut state.interested)
    }

    pub fn has_error(&self) -> bool {
        self.state.lock().error.is_some()
    }

    pub fn take_error(&self) -> Option<Error> {
        self.state.lock().error.take()
    }

    /// Returns false if the call is done already.
    pub fn wake_when_done(&self, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        let pending = !self.is_done();
        if pending {
            state.interested.waker = Some(waker.clone());
        }
        pending
    }

    pub fn drop_when_done(&self, orphan: Box<dyn Send>) {
        let mut state = self.state.lock();
        if !self.is_done() {
            state.interested.orphan = Some(orphan);
        }
    }
}

impl Drop for Interested {
    fn drop(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
