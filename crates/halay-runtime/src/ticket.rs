//! Where a call's outcome is left for its owner.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use halay_core::loans::Loan;
use halay_core::{Error, Result};
use parking_lot::Mutex;

use crate::call::Handover;

type Callback = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Ticket {
    /// Once set, the engine no longer touches the call's memory.
    done: AtomicBool,
    /// Set first. It spares a call that succeeds the lock.
    has_failed: AtomicBool,
    /// Its buffer may borrow, so only its scope may drop that.
    is_scoped: bool,
    /// A GPU may still be at work on a call that is done.
    pub handover: Option<Arc<dyn Handover>>,
    /// The sender and receiver of a message on a device, once it is in their queue.
    pub forwarded: OnceLock<(usize, usize)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    error: Option<Error>,
    /// They end with the call, whether or not anyone waits for it.
    loans: Vec<Loan>,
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
    #[inline]
    pub fn new(is_scoped: bool, handover: Option<Arc<dyn Handover>>, loans: Vec<Loan>) -> Self {
        let state = Mutex::new(State { loans, ..State::default() });
        Ticket { is_scoped, handover, state, ..Ticket::default() }
    }

    /// Must come between the call's being done and any use of its buffer, dropping included.
    #[inline]
    pub fn hand_over(&self) -> Result<()> {
        self.handover.as_deref().map_or(Ok(()), Handover::complete)
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    pub fn finish(&self, error: Option<Error>) -> Option<Interested> {
        let mut state = self.state.lock();
        self.has_failed.store(error.is_some(), Ordering::Relaxed);
        state.error = error;
        state.loans.clear();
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

    /// Only for use once the call is done.
    #[inline]
    pub fn take_error(&self) -> Option<Error> {
        self.has_failed.load(Ordering::Relaxed).then(|| self.state.lock().error.take()).flatten()
    }

    /// Only for use once the call is done.
    pub fn take_orphan(&self) -> Option<Orphan> {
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

    pub fn call_when_done(&self, callback: Callback) {
        let mut state = self.state.lock();
        if self.is_done() {
            drop(state);
            callback();
        } else {
            state.interested.callbacks.push(callback);
        }
    }

    pub fn drop_when_done(&self, orphan: Orphan) {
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

/// A box that the engine may point into. Moving a real `Box` would claim that nothing does.
pub struct Held<B: ?Sized>(pub NonNull<B>);

/// The buffer of a call whose handle was dropped.
pub type Orphan = Held<dyn Send>;

// SAFETY: it owns its contents as a box would.
unsafe impl<B: Send + ?Sized> Send for Held<B> {}
// SAFETY: a shared reference gives no access to the contents.
unsafe impl<B> Sync for Held<B> {}

impl<B> Held<B> {
    pub fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, which is not freed a second time.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B: ?Sized> Drop for Held<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
