//! Sharing one driver among the threads that submit and wait.
//!
//! A thread that waits drives, so that no other thread has to wake for its call. When nobody
//! waits, the background thread does.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use halay_core::{DType, Error, ErrorKind, Op, Region, Result};
use halay_engine::Name;
use halay_transport::{Doorbell, Pacer};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::background::Background;
use super::driver::{Driver, Outcome, Tensor, about};
use super::ticket::Ticket;
use crate::context::Context;
use crate::runner::request;
use crate::vigil::Vigil;

const MAX_NAME_BYTES: usize = 1024;
const MAX_PENDING: usize = 1 << 20;

pub struct Engine {
    pub(super) context: Arc<Context>,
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
    inbox: Vec<Tensor>,
    pending: HashSet<Name>,
    /// Absent while a thread drives.
    driver: Option<Box<Driver>>,
    decisions: u64,
    tensors: u64,
    batches: u64,
    pub background: Background,
}

impl Engine {
    pub fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let state = State {
            inbox: Vec::new(),
            pending: HashSet::new(),
            driver: Some(Box::new(Driver::new(&context))),
            decisions: 0,
            tensors: 0,
            batches: 0,
            background: Background::new(context.topology()),
        };
        Ok(Arc::new(Engine {
            doorbell: context.session.doorbell()?,
            context,
            state: Mutex::new(state),
            changed: Condvar::new(),
            summons: Condvar::new(),
            has_mail: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
        }))
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        name: String,
        dtype: DType,
        op: Op,
        region: Result<Region<'static>>,
    ) -> Result<Arc<Ticket>> {
        if name.len() > MAX_NAME_BYTES {
            let start = &name[..name.floor_char_boundary(40)];
            let message =
                format!("the name has {} bytes, and the limit is {MAX_NAME_BYTES}", name.len());
            return Err(about(&format!("{start}…"), Error::new(ErrorKind::InvalidCall, message)));
        }
        let ticket = Arc::<Ticket>::default();
        let enqueue = |region: Region<'static>| {
            let request = request(dtype, op, &region);
            self.enqueue(Tensor {
                name: name.as_str().into(),
                request,
                region,
                ticket: ticket.clone(),
            })
        };
        region.and_then(enqueue).map_err(|error| about(&name, error))?;
        Ok(ticket)
    }

    pub(super) fn wait(&self, ticket: &Ticket) {
        if ticket.is_done() {
            return;
        }
        let mut state = self.state.lock();
        self.waiters.fetch_add(1, Ordering::Relaxed);
        while !ticket.is_done() {
            if state.driver.is_some() {
                state.background.note_waiter();
                self.drive(&mut state, self.context.pacer, || ticket.is_done());
            } else {
                // The background thread gives way to a waiter.
                self.doorbell.ring();
                self.changed.wait(&mut state);
            }
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        if state.has_work() || self.context.is_closing() {
            self.summon(&mut state);
        }
    }

    /// The named tensors and the batches that have completed.
    pub fn completed(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.tensors, state.batches)
    }

    pub(super) fn report_panic(&self) {
        let topology = self.context.topology();
        let message = format!("{} panicked; see its output", topology.label(topology.rank()));
        self.context
            .session
            .fail(Error::new(ErrorKind::PeerLost, message).blaming(topology.rank()));
    }

    /// Lets pending calls finish or fail, gives `farewell` the number of decisions carried out, and
    /// only then closes the links. The context must be closing.
    pub fn close(&self, farewell: impl FnOnce(u64)) {
        self.stop_background();
        let decisions = self.state.lock().decisions;
        farewell(decisions);
        if let Some(driver) = &mut self.state.lock().driver {
            driver.close();
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Takes the driver, if it is free, and works with the lock released until `enough` or until
    /// there is nothing left to do.
    pub(super) fn drive(
        &self,
        state: &mut MutexGuard<State>,
        pacer: Pacer,
        enough: impl Fn() -> bool,
    ) {
        let Some(mut driver) = state.driver.take() else { return };
        MutexGuard::unlocked(state, || {
            let mut vigil = Vigil::new(&self.context, pacer);
            while !enough() {
                if self.has_mail.load(Ordering::Relaxed) {
                    self.take_mail().into_iter().for_each(|tensor| driver.submit(tensor));
                } else if driver.is_idle() {
                    break;
                }
                if let Err(error) = driver.advance(&self.context, &mut vigil, &self.doorbell) {
                    self.context.refuse_calls(&error);
                    self.take_mail().into_iter().for_each(|tensor| driver.submit(tensor));
                    driver.fail(&error);
                }
                if !driver.outcomes.is_empty() {
                    self.publish(&mut driver);
                }
            }
        });
        state.driver = Some(driver);
        self.changed.notify_all();
    }

    fn enqueue(self: &Arc<Self>, tensor: Tensor) -> Result<()> {
        let refusal = |message: &str| Err(Error::new(ErrorKind::InvalidCall, message));
        let mut state = self.state.lock();
        // Checked under the lock, so that nothing slips in after a failure has emptied the inbox.
        self.context.check_open()?;
        self.start_background(&mut state)?;
        if state.pending.len() == MAX_PENDING {
            return refusal(&format!(
                "{MAX_PENDING} calls are pending, which is the limit; wait for some"
            ));
        }
        if !state.pending.insert(tensor.name.clone()) {
            return refusal(
                "a call of this name is still pending; wait for it, or use another name",
            );
        }
        state.inbox.push(tensor);
        self.has_mail.store(true, Ordering::Relaxed);
        if state.driver.is_some() {
            self.summon(&mut state)
        } else {
            self.doorbell.ring()
        }
        Ok(())
    }

    fn take_mail(&self) -> Vec<Tensor> {
        let mut state = self.state.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        std::mem::take(&mut state.inbox)
    }

    /// A name is free, and the counters are up to date, before its owner can see that it is done.
    fn publish(&self, driver: &mut Driver) {
        let mut state = self.state.lock();
        let reduced =
            driver.outcomes.iter().filter(|outcome| outcome.error.is_none()).count() as u64;
        state.tensors += reduced;
        state.batches += reduced.min(1);
        state.decisions = driver.decisions;
        let finish = |Outcome { name, ticket, error }| {
            state.pending.remove(&name);
            ticket.finish(error)
        };
        let interested: Vec<_> = driver.outcomes.drain(..).map(finish).collect();
        drop(state);
        self.changed.notify_all();
        drop(interested);
    }
}

impl State {
    pub fn has_work(&self) -> bool {
        !self.pending.is_empty() || self.driver.as_ref().is_none_or(|driver| !driver.is_idle())
    }
}
