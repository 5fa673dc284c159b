//! Ordered calls, which need no negotiation. One that blocks runs on its caller's thread.

mod queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use halay_core::{Error, ErrorKind, Result};
use halay_engine::Kind;
use halay_transport::{Channel, Doorbell, Fault, Progress, sleep};
use parking_lot::{Mutex, MutexGuard};

pub use self::queue::Started;
use crate::backend::{Backend, Style};
use crate::call::{Call, Tensor};
use crate::context::{Context, Traffic};
use crate::device::{Dispatcher, SharedDevice};
use crate::signature::{AFTER_REFUSAL, Signature};
use crate::status::{Journal, Label};
use crate::timeline::Event;
use crate::waiter::{Awaited, Waiter};

const KIND_BITS: usize = Kind::ALL.len();

/// One stream of ordered calls: a process set's collectives, or the messages from one rank to
/// another.
pub struct Ordered {
    pub context: Arc<Context>,
    /// Threads that call at once take turns.
    backend: Mutex<Dispatcher>,
    /// These two are written under the backend's lock.
    journal: Arc<Journal>,
    bytes: AtomicU64,
    /// The calls refused since the last one began: their count, above a bit for each kind.
    refused: AtomicU32,
    /// The started calls that have not ended. It is written under their engine's lock.
    started: AtomicUsize,
    /// How often a started call can look at its links in about a microsecond.
    brief_passes: usize,
    doorbell: Arc<Doorbell>,
}

/// A call that has taken its number.
#[derive(Clone, Copy)]
struct NumberedCall {
    signature: Signature,
    /// If there is a timeline.
    start_ns: Option<u64>,
}

/// A call in progress.
struct Turn<'a, 'b> {
    stream: &'a Ordered,
    backend: &'a mut Dispatcher,
    waiter: Waiter<'a>,
    signature: Signature,
    call: &'a mut Call<'b>,
    /// If there is a timeline.
    start_ns: Option<u64>,
}

impl Ordered {
    pub fn new(context: Arc<Context>, device: &SharedDevice) -> Result<Self> {
        Ok(Ordered {
            backend: Dispatcher::new(&context, device, Traffic::Ordered).into(),
            journal: context
                .job
                .diagnostics
                .registry
                .open_journal(context.id, context.members.clone()),
            bytes: AtomicU64::new(0),
            refused: AtomicU32::new(0),
            started: AtomicUsize::new(0),
            brief_passes: if context.shares_memory_with_all() { 24 } else { 1 },
            doorbell: context.job.session.doorbell()?,
            context,
        })
    }

    /// The calls that have completed, and the bytes of their inputs.
    pub fn completed(&self) -> (u64, u64) {
        (self.journal.completed(), self.bytes.load(Ordering::Relaxed))
    }

    /// See [`Journal::label`].
    pub fn label_calls(&self, caller: &'static str) -> Label<'_> {
        let started = self.started.load(Ordering::Relaxed) as u64;
        self.journal.label(self.completed().0 + started + 1, caller)
    }

    /// Notes a call whose arguments were refused. If other ranks are in it, only a call of the same
    /// kind could be taken for it, so the next one says that it follows a refusal if it is such.
    #[cold]
    pub fn note_refusal(&self, kind: Kind) {
        self.refused.fetch_add(1 << KIND_BITS, Ordering::Relaxed);
        self.refused.fetch_or(1 << kind as u32, Ordering::Relaxed);
    }

    /// Whether calls that were started have yet to end.
    #[inline]
    pub fn has_started(&self) -> bool {
        self.started.load(Ordering::Relaxed) != 0
    }

    /// Runs a call to its end. While started ones are ahead of it, it calls `wait`.
    pub(crate) fn run(&self, call: &mut Call, wait: impl Fn()) -> Result<()> {
        self.context.job.check_process()?;
        let mut backend = self.backend.lock();
        while self.has_started() {
            MutexGuard::unlocked(&mut backend, &wait);
        }
        let outcome = self.take_turn(&mut backend, call).finish();
        drop(backend);
        hand_back(outcome, call)
    }

    /// Runs a call on each of two streams at once. One that fails abandons the other.
    pub(crate) fn run_both(calls: [(&Ordered, &mut Call); 2]) -> Result<()> {
        let [(first, first_call), (second, second_call)] = calls;
        first.context.job.check_process()?;
        let mut backends = (first.backend.lock(), second.backend.lock());
        let mut other = second.take_turn(&mut backends.1, second_call);
        let outcome = first.take_turn(&mut backends.0, first_call).finish_beside(&mut other);
        drop(other);
        drop(backends);
        hand_back(hand_back(outcome, first_call), second_call)
    }

    /// Waits for a call in progress, and returns the channel's number and the calls completed on
    /// it. The context must be closing.
    pub fn settle(&self) -> (u64, u64) {
        let _idle = self.backend.lock();
        (self.context.channel_number(Traffic::Ordered), self.completed().0)
    }

    pub fn close(&self) {
        self.backend.lock().close();
    }

    #[inline(always)]
    fn take_turn<'a, 'b>(
        &'a self,
        backend: &'a mut Dispatcher,
        call: &'a mut Call<'b>,
    ) -> Turn<'a, 'b> {
        let begun = self.begin(call, self.take_refusals());
        self.turn(backend, call, begun)
    }

    #[inline(always)]
    fn take_refusals(&self) -> u32 {
        match self.refused.load(Ordering::Relaxed) {
            0 => 0,
            _ => self.refused.swap(0, Ordering::Relaxed),
        }
    }

    /// The back end must be locked.
    #[inline(always)]
    fn begin(&self, call: &Call, refused: u32) -> NumberedCall {
        let (mut signature, diagnostics) = (
            Signature::of(call.operation, &call.shapes, call.tensors.len(), self.completed().0 + 1),
            &self.context.job.diagnostics,
        );
        if refused & 1 << call.operation.kind as u32 != 0 {
            signature.digest = (signature.digest ^ u64::from(refused >> KIND_BITS)) | AFTER_REFUSAL;
        }
        NumberedCall {
            signature,
            start_ns: diagnostics.is_recording().then(|| diagnostics.now_ns()),
        }
    }

    #[inline(always)]
    fn turn<'a, 'b>(
        &'a self,
        backend: &'a mut Dispatcher,
        call: &'a mut Call<'b>,
        NumberedCall { signature, start_ns }: NumberedCall,
    ) -> Turn<'a, 'b> {
        let waiter = Waiter::new(&self.context, self.context.job.pacer);
        Turn { stream: self, backend, waiter, signature, call, start_ns }
    }

    /// How long a call that is blocked on `channel` may sleep, or why it must fail.
    fn allow_sleep(
        &self,
        waiter: &mut Waiter,
        idle: Duration,
        signature: Signature,
        channel: &Channel,
    ) -> Result<Duration> {
        waiter.allow_sleep(idle, Awaited::Next(Traffic::Ordered, signature.sequence - 1), || {
            let peers = self.context.awaited_on(channel);
            let (call, place) = (self.context.describe(signature), self.context.place());
            format!("for {peers} in {call}{place}; check that every rank makes this call")
        })
    }
}

/// Gives a device's buffers back to the program's streams, whatever the `outcome`.
#[inline(always)]
fn hand_back(outcome: Result<()>, call: &Call) -> Result<()> {
    match call.handover() {
        None => outcome,
        Some(handover) => outcome.and(handover.complete()),
    }
}

impl Turn<'_, '_> {
    #[inline(always)]
    fn finish(&mut self) -> Result<()> {
        self.check_open()?;
        self.start()?;
        while !self.advance_or_wait()? {}
        Ok(())
    }

    /// Starts the call, and returns whether it is done before it has been blocked so many times.
    #[inline(always)]
    fn try_to_finish(&mut self, mut passes: usize) -> Result<bool> {
        self.start()?;
        while passes > 0 {
            match self.advance()? {
                Progress::Done => return Ok(true),
                Progress::Moved => {}
                Progress::Blocked => {
                    passes -= 1;
                    std::hint::spin_loop();
                }
            }
        }
        Ok(false)
    }

    fn finish_beside(&mut self, other: &mut Turn) -> Result<()> {
        self.check_open().and(other.check_open())?;
        self.start()?;
        other.start().inspect_err(|error| self.abandon(error))?;
        let mut are_done = (false, false);
        while are_done != (true, true) {
            let outcome = match are_done {
                (false, false) => self.advance_beside(other),
                (false, _) => self.advance_or_wait().map(|done| (done, true)),
                _ => other.advance_or_wait().map(|done| (true, done)),
            };
            are_done = outcome.inspect_err(|error| {
                self.abandon(error);
                other.abandon(error);
            })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn check_open(&self) -> Result<()> {
        self.stream
            .context
            .check_open()
            .map_err(|error| self.stream.context.about(self.signature, error))
    }

    #[inline(always)]
    fn start(&mut self) -> Result<()> {
        let (context, job) = (&*self.stream.context, &*self.stream.context.job);
        self.stream.journal.begin(&self.signature, job.diagnostics.registry.coarse_time());
        self.waiter.note_transfer(&self.signature);
        if job.settings.check_finite
            && let Some(flaw) = self.call.find_not_finite(&job.kernels)
        {
            let error = Error::new(ErrorKind::NotFinite, format!("{} {flaw}", context.own_label()));
            let error = context.spread(error.blaming(context.global(context.rank)));
            self.abandon(&error);
            return Err(context.about(self.signature, error));
        }
        let started =
            self.backend.start(context, &self.signature, Style::Ordered, &self.call.tensors);
        started.map_err(|fault| self.explain(fault))
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<Progress> {
        // Naming each value spares a copy of the large result, which stalls on its stores.
        Ok(match self.backend.advance(&self.stream.context, &mut self.call.tensors) {
            Ok(Progress::Done) => {
                self.complete();
                Progress::Done
            }
            Ok(Progress::Moved) => {
                self.waiter.reset();
                Progress::Moved
            }
            Ok(Progress::Blocked) => Progress::Blocked,
            Err(fault) => return Err(self.explain(fault)),
        })
    }

    /// Returns whether the call is done.
    #[inline(always)]
    fn advance_or_wait(&mut self) -> Result<bool> {
        let progress = self.advance()?;
        if let Some(idle) = (progress == Progress::Blocked).then(|| self.waiter.pause()).flatten() {
            self.sleep(idle, None)?;
        }
        Ok(progress == Progress::Done)
    }

    /// Returns whether each call is done.
    fn advance_beside(&mut self, other: &mut Turn) -> Result<(bool, bool)> {
        let progress = (self.advance()?, other.advance()?);
        if progress != (Progress::Blocked, Progress::Blocked) {
            self.waiter.reset();
        } else if let Some(idle) = self.waiter.pause() {
            let grace = other.waiter.grace(other.awaited()).transpose();
            let limit = grace.map_err(|error| other.fail(error))?.unwrap_or(Duration::MAX);
            self.sleep(idle, Some((other.backend.blocked_on(), limit)))?;
        }
        Ok((progress.0 == Progress::Done, progress.1 == Progress::Done))
    }

    #[inline]
    fn complete(&mut self) {
        let Ordered { context, journal, bytes: total, .. } = self.stream;
        let bytes = self.call.tensors.iter().map(|tensor| tensor.input_bytes() as u64).sum();
        journal.complete(self.signature.sequence);
        total.store(total.load(Ordering::Relaxed) + bytes, Ordering::Relaxed);
        if let Some(start_ns) = self.start_ns {
            let diagnostics = &context.job.diagnostics;
            let (set, kind, end_ns) =
                (context.id, self.signature.operation.kind, diagnostics.now_ns());
            diagnostics.record([Event { set, kind, bytes, start_ns, end_ns, named: None }]);
        }
    }

    /// Also watches the channel `beside`, for no longer than its limit.
    #[cold]
    fn sleep(&mut self, idle: Duration, beside: Option<(&mut Channel, Duration)>) -> Result<()> {
        let (stream, channel) = (self.stream, self.backend.blocked_on());
        let limit = stream.allow_sleep(&mut self.waiter, idle, self.signature, channel);
        match (limit, beside) {
            (Err(error), _) => return Err(self.fail(error)),
            (Ok(limit), None) => sleep(&mut [channel], &stream.doorbell, limit),
            (Ok(limit), Some((other, most))) => {
                sleep(&mut [channel, other], &stream.doorbell, limit.min(most))
            }
        }
        Ok(())
    }

    fn awaited(&self) -> Awaited {
        Awaited::Next(Traffic::Ordered, self.signature.sequence - 1)
    }

    #[cold]
    fn explain(&mut self, fault: Fault) -> Error {
        let error = self.waiter.explain(fault, self.awaited(), &self.stream.doorbell);
        self.fail(error)
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.abandon(&error);
        let writes = |tensor: &Tensor| tensor.region.output_bytes() > 0 || tensor.device.is_some();
        let has_output = self.call.tensors.iter().any(writes);
        self.stream.context.about(self.signature, if has_output { error.spoiling() } else { error })
    }

    /// A stream with half a call on it is of no further use.
    fn abandon(&mut self, error: &Error) {
        if self.stream.completed().0 < self.signature.sequence {
            self.stream.context.refuse_calls(error);
            self.backend.close();
        }
    }
}
