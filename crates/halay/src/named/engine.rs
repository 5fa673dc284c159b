//! Sharing one driver among the threads that submit and wait.
//!
//! A thread that waits drives, so that no other thread has to wake for its call. When nobody
//! waits, the background thread does.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use halay_core::{Error, ErrorKind, Result};
use halay_engine::census::Wait;
use halay_engine::{Position, Request};
use halay_kernels::prefetch;
use halay_transport::{Doorbell, Pacer};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::background::Background;
use super::batch::{Outcome, Submitted};
use super::driver::Driver;
use super::join::{Join, JoinOutcome};
use super::names::Names;
use super::ticket::Ticket;
use crate::Counters;
use crate::call::{Call, invalid};
use crate::context::{Context, Traffic};
use crate::ordered::{Ordered, Started};
use crate::waiter::Waiter;

/// Calls that the driver has not seen, at which their submitter drives for a few passes.
const NUDGE_CALLS: usize = 128;
const NUDGE_PASSES: usize = 16;

pub struct Engine {
    pub(super) context: Arc<Context>,
    ordered: Arc<Ordered>,
    pub(super) state: Mutex<State>,
    /// Signals that a ticket is done, or that the driver is free.
    changed: Condvar,
    /// Signals the background thread.
    pub(super) summons: Condvar,
    /// Wakes whoever drives.
    doorbell: Arc<Doorbell>,
    /// These two change under the lock, and let the driver look without it.
    has_mail: AtomicBool,
    waiters: AtomicUsize,
}

pub(super) struct State {
    /// Submitted, and not yet seen by the driver.
    inbox: Vec<Submitted>,
    started: Vec<Started>,
    names: Names,
    /// Until it is over.
    join: Option<Arc<JoinOutcome>>,
    /// The same, until the driver has seen it.
    unseen_join: Option<Join>,
    /// Absent while a thread drives.
    driver: Option<Box<Driver>>,
    decisions: u64,
    counters: Counters,
    pub background: Background,
}

impl Engine {
    pub fn new(ordered: &Arc<Ordered>) -> Result<Arc<Self>> {
        let context = ordered.context.clone();
        let state = State {
            inbox: Vec::new(),
            started: Vec::new(),
            names: Names::new(),
            join: None,
            unseen_join: None,
            driver: Some(Box::new(Driver::new(ordered))),
            decisions: 0,
            counters: Counters::default(),
            background: Background::new(context.job.session.topology()),
        };
        let engine = Arc::new(Engine {
            doorbell: context.job.session.doorbell()?,
            context,
            ordered: ordered.clone(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            summons: Condvar::new(),
            has_mail: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
        });
        engine.context.job.diagnostics.register(&engine);
        Ok(engine)
    }

    /// Returns whether it is time for a [`nudge`](Self::nudge).
    pub(super) fn submit(
        self: &Arc<Self>,
        name: &str,
        call: Call<'static>,
        priority: i32,
        (parts, position): (u8, Option<Position>),
        ticket: Arc<Ticket>,
    ) -> Result<bool> {
        let job = &self.context.job;
        job.check_process()?;
        let not_finite =
            job.settings.check_finite.then(|| call.find_not_finite(&job.kernels)).flatten();
        let (Call { operation, shapes, tensors }, time_ns) = (call, job.diagnostics.now_ns());
        let mut state = self.state.lock();
        // Small tensors lie scattered, and negotiating them takes as long as fetching them does.
        tensors
            .first()
            .inspect(|tensor| prefetch(tensor.region.input(0..tensor.region.input_bytes())));
        self.admit(&mut state)?;
        let request =
            Request { operation, shapes, not_finite, parts, position: position.map(Box::new) };
        let entry = state.names.claim(name, request, time_ns)?;
        let outcome = Outcome { entry, ticket, error: None };
        state.inbox.push(Submitted { outcome, tensors, priority, time_ns });
        self.announce_mail(&mut state);
        Ok(state.inbox.len() >= NUDGE_CALLS && state.driver.is_some())
    }

    /// Queues an ordered call.
    pub(super) fn start(self: &Arc<Self>, call: Call<'static>, ticket: Arc<Ticket>) -> Result<()> {
        self.context.job.check_process()?;
        let mut state = self.state.lock();
        self.context.check_open()?;
        self.start_background(&mut state)?;
        state.started.push(self.ordered.reserve(call, ticket));
        self.announce_mail(&mut state);
        Ok(())
    }

    #[cold]
    pub fn wait_for_started(&self) {
        self.drive_until(|| !self.ordered.has_started(), None);
    }

    /// Does what can be done without waiting. A burst of calls then goes out while its records are
    /// still in cache, and does not pile up for one pass over all of them.
    pub(super) fn nudge(&self) {
        let mut state = self.state.lock();
        let passes = Cell::new(0);
        state.background.note_waiter();
        self.drive(&mut state, None, None, || passes.replace(passes.get() + 1) == NUDGE_PASSES);
        self.summon(&mut state);
    }

    pub(super) fn start_join(self: &Arc<Self>, join: &Join) -> Result<Arc<JoinOutcome>> {
        let (outcome, mut state) = (Arc::<JoinOutcome>::default(), self.state.lock());
        self.admit(&mut state)?;
        (state.join, state.unseen_join) = (Some(outcome.clone()), Some(join.clone()));
        self.announce_mail(&mut state);
        Ok(outcome)
    }

    pub(super) fn wait(&self, ticket: &Ticket) {
        self.wait_until(ticket, None);
    }

    #[inline]
    pub(super) fn wait_until(&self, ticket: &Ticket, deadline: Option<Instant>) {
        if !self.is_done(ticket) {
            self.drive_until(|| ticket.is_done(), deadline);
        }
    }

    #[inline]
    fn drive_until(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) {
        let is_over = || is_done() || deadline.is_some_and(|end| Instant::now() >= end);
        let mut state = self.state.lock();
        self.waiters.fetch_add(1, Ordering::Relaxed);
        while !is_over() {
            if state.driver.is_some() {
                state.background.note_waiter();
                self.drive(&mut state, Some(self.context.job.pacer), deadline, is_over);
            } else {
                // The background thread gives way to a waiter.
                self.doorbell.ring();
                match deadline {
                    Some(deadline) => _ = self.changed.wait_until(&mut state, deadline),
                    None => self.changed.wait(&mut state),
                }
            }
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        if state.has_work() || self.context.is_closing() {
            self.summon(&mut state);
        }
    }

    /// In a forked child nothing drives, so a call that was pending fails.
    pub(super) fn is_done(&self, ticket: &Ticket) -> bool {
        let fail = |error: &Error| drop(ticket.finish(Some(error.clone())));
        ticket.is_done() || self.context.job.check_process().inspect_err(fail).is_err()
    }

    pub fn counters(&self) -> Counters {
        self.state.lock().counters.clone()
    }

    pub(super) fn with_names<R>(&self, look: impl FnOnce(&Names) -> R) -> R {
        look(&self.state.lock().names)
    }

    /// What a census should hear of.
    pub fn waits(&self) -> Vec<Wait> {
        let state = self.state.lock();
        let names =
            state.names.pending().cloned().map(Some).chain(state.join.is_some().then_some(None));
        names.map(|name| (self.context.id, name)).collect()
    }

    pub(super) fn report_panic(&self, text: Option<&str>) {
        const MOST_CHARACTERS: usize = 500;
        let context = &self.context;
        let quote = |text: &str| {
            format!(" with {:?}", String::from_iter(text.chars().take(MOST_CHARACTERS)))
        };
        let quoted = text.map(quote).unwrap_or_default();
        let message = format!("{} panicked{quoted}; see its output", context.own_label());
        context
            .spread(Error::new(ErrorKind::PeerLost, message).blaming(context.global(context.rank)));
    }

    /// Lets pending calls finish or fail, and returns the channel's number and the decisions carried
    /// out on it. The context must be closing.
    pub fn settle(&self) -> (u64, u64) {
        self.stop_background();
        (self.context.channel_number(Traffic::Batches), self.state.lock().decisions)
    }

    pub fn close(&self) {
        if let Some(driver) = &mut self.state.lock().driver {
            driver.close();
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Takes the driver, if it is free, and works with the lock released until `enough` or until
    /// there is nothing left to do. With no `pacer`, it also stops where it would have to wait.
    /// No sleep lasts beyond `deadline`.
    pub(super) fn drive(
        &self,
        state: &mut MutexGuard<State>,
        pacer: Option<Pacer>,
        deadline: Option<Instant>,
        enough: impl Fn() -> bool,
    ) {
        let Some(mut driver) = state.driver.take() else { return };
        MutexGuard::unlocked(state, || {
            let mut waiter = Waiter::new(&self.context, pacer.unwrap_or(self.context.job.pacer));
            waiter.idle_state = driver.idle_state;
            let mut is_blocked = false;
            while !is_blocked && !enough() {
                if self.has_mail.load(Ordering::Relaxed) {
                    self.deliver_mail(&mut driver);
                } else if driver.is_idle() {
                    break;
                }
                let outcome = match driver.advance(&self.context, &mut waiter, &self.doorbell) {
                    Ok(false) if pacer.is_some() => {
                        driver.pause(&self.context, &mut waiter, &self.doorbell, deadline)
                    }
                    outcome => outcome.map(|moved| is_blocked = !moved),
                };
                if let Err(error) = outcome {
                    self.context.refuse_calls(&error);
                    self.deliver_mail(&mut driver);
                    driver.fail(&error);
                }
                if driver.has_outcomes() {
                    self.publish(&mut driver);
                }
            }
            driver.idle_state = waiter.idle_state;
        });
        state.driver = Some(driver);
        self.changed.notify_all();
    }

    /// Checked under the lock, so that nothing slips in after a failure has emptied the inbox.
    fn admit(self: &Arc<Self>, state: &mut State) -> Result<()> {
        self.context.check_open()?;
        if state.join.is_some() {
            return Err(invalid("this rank is waiting in a join; let that return first"));
        }
        self.start_background(state)
    }

    fn announce_mail(&self, state: &mut State) {
        self.has_mail.store(true, Ordering::Relaxed);
        if state.driver.is_some() { self.summon(state) } else { self.doorbell.ring() }
    }

    fn deliver_mail(&self, driver: &mut Driver) {
        let mut state = self.state.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        state.inbox.drain(..).for_each(|call| driver.submit(&self.context, call));
        state.started.drain(..).for_each(|call| driver.started.push(call));
        if let Some(join) = state.unseen_join.take() {
            driver.join(&self.context, join);
        }
    }

    /// A name is free, and the counters are up to date, before its owner can see that it is done.
    fn publish(&self, driver: &mut Driver) {
        let mut state = self.state.lock();
        state.decisions = driver.decisions;
        state.counters.absorb(std::mem::take(&mut driver.counters));
        (state.counters.cache_hits, state.counters.negotiation_bytes) = driver.totals();
        let finish = |Outcome { entry, ticket, error }| {
            state.names.release(&entry.name);
            ticket.finish(error)
        };
        let mut interested: Vec<_> = driver.outcomes.drain(..).filter_map(finish).collect();
        for (ticket, error) in driver.started.outcomes.drain(..) {
            self.ordered.release();
            interested.extend(ticket.finish(error));
        }
        if let Some(outcome) = driver.join_outcome.take()
            && let Some(join) = state.join.take()
        {
            join.finish(outcome);
        }
        drop(state);
        self.changed.notify_all();
        drop(interested);
    }
}

impl State {
    pub fn has_work(&self) -> bool {
        self.names.any_pending()
            || !self.started.is_empty()
            || self.join.is_some()
            || self.driver.as_ref().is_none_or(|driver| !driver.is_idle())
    }
}
