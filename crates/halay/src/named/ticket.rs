//! Where a named call's outcome is left for its owner.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use halay_core::{Error, Result};
use parking_lot::Mutex;

use super::pending::Orphan;
use crate::backend::Handover;

type Callback = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Ticket {
    /// Once set, the engine no longer touches the call's memory.
    done: AtomicBool,
    /// Its buffer may borrow, so only its scope may drop that.
    is_scoped: bool,
    /// A GPU may still be at work on a call that is done.
    handover: Option<Arc<dyn Handover>>,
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
    callbacks: Vec<Callback>,
    orphan: Option<Orphan>,
    /// That of the orphan.
    handover: Option<Arc<dyn Handover>>,
}

impl Ticket {
    pub fn new(is_scoped: bool, handover: Option<Arc<dyn Handover>>) -> Self {
        Ticket { is_scoped, handover, ..Ticket::default() }
    }

    /// Must come between the call's being done and any use of its buffer, dropping included.
    pub fn hand_over(&self) -> Result<()> {
        self.handover.as_deref().map_or(Ok(()), Handover::complete)
    }

    pub fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    pub fn finish(&self, error: Option<Error>) -> Option<Interested> {
        let mut state = self.state.lock();
        state.error = error;
        self.done.store(true, Ordering::Release);
        let Interested { waker, callbacks, orphan, .. } = &mut state.interested;
        let (waker, orphan) = (waker.take(), orphan.take_if(|_| !self.is_scoped));
        let handover = orphan.as_ref().and_then(|_| self.handover.clone());
        (waker.is_some() || orphan.is_some() || !callbacks.is_empty()).then(|| Interested {
            waker,
            callbacks: mem::take(callbacks),
            orphan,
            handover,
        })
    }

    pub fn has_error(&self) -> bool {
        self.state.lock().error.is_some()
    }

    pub fn take_error(&self) -> Option<Error> {
        self.state.lock().error.take()
    }

    /// Only for use once the call is done.
    pub(super) fn take_orphan(&self) -> Option<Orphan> {
        let _ = self.hand_over();
        self.state.lock().interested.orphan.take()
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

    pub(super) fn call_when_done(&self, callback: Callback) {
        let mut state = self.state.lock();
        if self.is_done() {
            drop(state);
            callback();
        } else {
            state.interested.callbacks.push(callback);
        }
    }

    pub(super) fn drop_when_done(&self, orphan: Orphan) {
        let mut state = self.state.lock();
        if !self.is_done() {
            state.interested.orphan = Some(orphan);
        } else {
            let _ = self.hand_over();
        }
    }
}

impl Drop for Interested {
    fn drop(&mut self) {
        let _ = self.handover.as_deref().map(Handover::complete);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
        self.callbacks.drain(..).for_each(|callback| callback());
    }
}
