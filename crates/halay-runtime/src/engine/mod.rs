//! Sharing one queue of calls among the threads that add to it and wait.
//!
//! A thread that waits drives, so that no other thread has to wake for its call. When nobody
//! waits, the background thread does.

mod background;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use halay_core::{Error, Result};
use halay_transport::{Doorbell, Pacer};
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::background::Background;
use crate::context::Context;
use crate::ticket::Interested;
use crate::waiter::{IdleState, Waiter};

/// Carries out the calls of one queue, on whichever thread drives. Only `sleep` blocks.
pub trait Driver: Send + 'static {
    /// What other threads see and change, under the engine's lock.
    type Shared: Send;

    /// Whether a call may rightly stay open while nobody waits for it, as a receive may.
    const MAY_STAY_OPEN: bool = false;

    /// Takes the calls that have come.
    fn take_calls(&mut self, context: &Context, shared: &mut Self::Shared);

    fn is_idle(&self) -> bool;

    /// Makes one pass. Returns whether anything moved.
    fn advance(&mut self, context: &Context, waiter: &mut Waiter, bell: &Doorbell) -> Result<bool>;

    /// Sleeps until a link is ready, for at most `limit`. Nothing has moved for the time `idle`.
    fn sleep(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        bell: &Doorbell,
        idle: Duration,
        limit: Duration,
    ) -> Result<()>;

    /// Closes the links, and then fails every call.
    fn fail(&mut self, error: &Error);

    fn has_outcomes(&self) -> bool;

    /// Finishes the tickets of the calls that have ended.
    fn publish(&mut self, shared: &mut Self::Shared, interested: &mut Vec<Interested>);

    fn close(&mut self);
}

pub struct Engine<D: Driver> {
    pub context: Arc<Context>,
    state: Mutex<State<D>>,
    /// Signals that a ticket is done, or that the driver is free.
    changed: Condvar,
    /// Signals the background thread.
    summons: Condvar,
    /// Wakes whoever drives.
    doorbell: Arc<Doorbell>,
    /// These two change under the lock, and let the driver look without it.
    has_news: AtomicBool,
    waiters: AtomicUsize,
}

struct State<D: Driver> {
    shared: D::Shared,
    /// Absent while a thread drives.
    driver: Option<Box<D>>,
    /// As the last thread to drive left it.
    idle_state: IdleState,
    background: Background,
}

/// What a thread does once it has added a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterSubmit {
    /// It has finished the call itself.
    Nothing,
    /// It leaves the call to the background thread.
    Leave,
    /// It first makes so many passes, if no other thread drives.
    Drive(usize),
    /// It waits or polls at once, so no other thread need wake yet.
    Wait,
}

impl<D: Driver> Engine<D> {
    pub fn new(context: Arc<Context>, driver: D, shared: D::Shared) -> Result<Arc<Self>> {
        let state = State {
            shared,
            driver: Some(Box::new(driver)),
            idle_state: IdleState::default(),
            background: Background::new(context.job.session.topology()),
        };
        Ok(Arc::new(Engine {
            doorbell: context.job.session.doorbell()?,
            context,
            state: Mutex::new(state),
            changed: Condvar::new(),
            summons: Condvar::new(),
            has_news: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
        }))
    }

    /// Has `add` put a call where the driver takes it from, unless the set is closed. That is
    /// checked under the lock, so that nothing slips in after a failure has emptied the queue.
    ///
    /// The program's callbacks and destructors may run before it returns.
    #[inline]
    pub fn admit(
        self: &Arc<Self>,
        add: impl FnOnce(&mut D::Shared) -> Result<AfterSubmit>,
    ) -> Result<()> {
        self.context.job.check_process()?;
        let mut state = self.state.lock();
        self.context.check_open()?;
        self.start_background(&mut state)?;
        let then = add(&mut state.shared)?;
        if then == AfterSubmit::Nothing {
            return Ok(());
        }
        self.has_news.store(true, Relaxed);
        match then {
            _ if state.driver.is_none() => self.doorbell.ring(),
            AfterSubmit::Nothing => {}
            AfterSubmit::Wait => state.background.note_awaited(),
            AfterSubmit::Leave => self.summon(&mut state),
            AfterSubmit::Drive(most) => {
                let passes = Cell::new(0);
                state.background.note_waiter();
                self.drive(&mut state, None, None, || passes.replace(passes.get() + 1) >= most);
                if self.has_work(&state) {
                    self.summon(&mut state);
                }
            }
        }
        Ok(())
    }

    pub fn with_shared<R>(&self, look: impl FnOnce(&mut D::Shared) -> R) -> R {
        look(&mut self.state.lock().shared)
    }

    /// Drives, or waits for the thread that does, until `is_done` or the `deadline`.
    #[inline]
    pub fn drive_until(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) {
        let is_over = || is_done() || deadline.is_some_and(|end| Instant::now() >= end);
        let mut state = self.state.lock();
        self.waiters.store(self.waiters.load(Relaxed) + 1, Relaxed);
        while !is_over() {
            if state.driver.is_some() {
                state.background.note_waiter();
                self.drive(&mut state, Some(self.context.job.pacer), deadline, is_over);
            } else {
                // The background thread gives way to a waiter, and another waiter hears of this one.
                self.has_news.store(true, Relaxed);
                self.doorbell.ring();
                match deadline {
                    Some(deadline) => _ = self.changed.wait_until(&mut state, deadline),
                    None => self.changed.wait(&mut state),
                }
            }
        }
        self.waiters.store(self.waiters.load(Relaxed) - 1, Relaxed);
        if self.has_work(&state) || self.context.is_closing() {
            self.summon(&mut state);
        }
    }

    pub fn close(&self) {
        self.state.lock().driver.iter_mut().for_each(|driver| driver.close());
    }

    fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }

    fn has_work(&self, state: &State<D>) -> bool {
        self.has_news.load(Relaxed) || state.driver.as_ref().is_none_or(|driver| !driver.is_idle())
    }

    /// Takes the driver, if it is free, and works with the lock released until `enough` or until
    /// there is nothing left to do. With no `pacer`, it also stops where it would have to wait.
    /// No sleep lasts beyond `deadline`.
    #[inline]
    fn drive(
        &self,
        state: &mut MutexGuard<State<D>>,
        pacer: Option<Pacer>,
        deadline: Option<Instant>,
        enough: impl Fn() -> bool,
    ) {
        let Some(mut driver) = state.driver.take() else { return };
        let (context, bell) = (&*self.context, &*self.doorbell);
        let mut waiter = Waiter::new(context, pacer.unwrap_or(context.job.pacer));
        waiter.idle_state = state.idle_state;
        waiter.is_timed = !D::MAY_STAY_OPEN || self.has_waiters();
        let (mut interested, mut must_stop) = (Vec::new(), false);
        while !must_stop {
            self.has_news.store(false, Relaxed);
            driver.take_calls(context, &mut state.shared);
            let mut work = || {
                while !driver.is_idle() && !must_stop {
                    if driver.advance(context, &mut waiter, bell)? {
                        waiter.reset();
                    } else if pacer.is_none() {
                        must_stop = true;
                    } else if let Some(idle) = waiter.pause() {
                        let left = |end: Instant| end.saturating_duration_since(Instant::now());
                        let limit = deadline.map_or(Duration::MAX, left);
                        driver.sleep(context, &mut waiter, bell, idle, limit)?;
                    }
                    if driver.has_outcomes() || self.has_news.load(Relaxed) {
                        break;
                    }
                    must_stop |= enough();
                }
                Ok(())
            };
            let refuse = |error: &Error| context.refuse_calls(error);
            if let Err(error) = MutexGuard::unlocked(state, || work().inspect_err(refuse)) {
                driver.take_calls(context, &mut state.shared);
                MutexGuard::unlocked(state, || driver.fail(&error));
            }
            if driver.has_outcomes() {
                driver.publish(&mut state.shared, &mut interested);
                self.changed.notify_all();
            }
            if !interested.is_empty() {
                MutexGuard::unlocked(state, || interested.clear());
            }
            must_stop = must_stop || enough() || driver.is_idle() && !self.has_news.load(Relaxed);
        }
        (state.driver, state.idle_state) = (Some(driver), waiter.idle_state);
        self.changed.notify_all();
    }
}
