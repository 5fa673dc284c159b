//! The thread that sees work on the GPU to its end, or ends it.
//!
//! A kernel of NCCL's waits for a dead peer for ever, and with it the program's streams.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Log, Result};
use halay_cuda::nccl::Communicator;
use parking_lot::MutexGuard;

use super::{DeviceQueue, Enqueued, Origin};
use halay_runtime::context::Context;
use halay_runtime::waiter::{stall, time_out};

const PERIOD: Duration = Duration::from_millis(2);
/// While a thread waits for an event.
const SHORT_PERIOD: Duration = Duration::from_micros(100);
/// Work has this long to finish after bad news, and bad news this long to explain NCCL's error.
const GRACE: Duration = Duration::from_millis(250);

/// The wait for the oldest work.
struct Wait {
    batch: (u64, u64),
    since: Instant,
    warned_at: Duration,
    doomed_since: Option<Instant>,
}

impl DeviceQueue {
    pub(super) fn run_watch(&self) {
        self.device.driver().ignore_captures();
        let (mut state, mut wait) = (self.state.lock(), None);
        while !state.is_stopping {
            if !state.needs_watching() {
                self.to_watch.wait(&mut state);
                continue;
            }
            MutexGuard::unlocked(&mut state, || {
                self.sound_alarms();
                self.look(&mut wait);
            });
            let period = if state.alarms.is_empty() { PERIOD } else { SHORT_PERIOD };
            if !state.is_stopping {
                self.to_watch.wait_for(&mut state, period);
            }
        }
    }

    /// Fails the job, aborts every communicator, and returns the first cause.
    pub(super) fn fail(&self, context: &Context, error: Error) -> Error {
        let cause = self.check_health().err().unwrap_or_else(|| first_cause(context, error));
        let mut state = self.state.lock();
        let (is_first, cause) =
            (state.failure.is_none(), state.failure.get_or_insert(cause).clone());
        let has_returned_calls = !state.enqueued.is_empty();
        let communicators: Vec<_> = state.communicators.drain().map(|(_, one)| one).collect();
        drop(state);
        context.refuse_calls(&cause);
        if is_first && has_returned_calls {
            let own = context.own_label();
            Log(context.job.settings.log).warn(format_args!(
                "{own} gave up its work on {}, whose results are undefined: {cause}",
                self.device
            ));
        }
        abort(&communicators);
        self.changed.notify_all();
        cause
    }

    fn sound_alarms(&self) {
        let mut alarms = std::mem::take(&mut self.state.lock().alarms);
        let due = alarms.extract_if(.., |(event, _)| event.has_passed() != Ok(false));
        if let Some(context) = due.filter_map(|(_, context)| context.upgrade()).last() {
            context.job.session.wake_sleepers();
        }
        self.state.lock().alarms.append(&mut alarms);
    }

    fn look(&self, wait: &mut Option<Wait>) {
        let state = self.state.lock();
        let (mut enqueued, issuing) = (state.enqueued.clone(), state.issuing.clone());
        let communicators: Vec<_> = state.communicators.values().cloned().collect();
        drop(state);

        let any = enqueued.first().map(|work| work.origin.clone()).or(issuing.clone());
        let mut health = Ok(());
        let is_over = |work: &mut Arc<Enqueued>| {
            work.done.has_passed().map_err(|error| health = Err(error)).unwrap_or(true)
        };
        let finished: Vec<_> = enqueued.extract_if(.., is_over).collect();
        // A kernel can end because of an error, so that is looked for before its work counts as done.
        let health = health.and_then(|()| communicators.iter().try_for_each(|one| self.ask(one)));
        let stuck = enqueued.iter().find(|work| work.needs_peers).or(enqueued.first());
        let oldest = stuck.map(|work| work.origin.clone()).or(issuing);
        drop(enqueued);
        if let Some(context) = oldest.iter().chain(&any).find_map(|origin| origin.context.upgrade())
            && self.check_health().is_ok()
            && let Err(error) = health.and_then(|()| {
                oldest.as_ref().map_or(Ok(()), |origin| self.judge(&context, origin, wait))
            })
        {
            self.fail(&context, error);
        }
        self.retire(finished);
    }

    /// A communicator whose set has just been closed has no errors to give.
    fn ask(&self, communicator: &Arc<Communicator>) -> Result<()> {
        let is_open =
            || self.state.lock().communicators.values().any(|open| Arc::ptr_eq(open, communicator));
        communicator
            .is_idle()
            .map(drop)
            .or_else(|error| if is_open() { Err(error) } else { Ok(()) })
    }

    fn retire(&self, mut finished: Vec<Arc<Enqueued>>) {
        if finished.is_empty() {
            return;
        }
        for work in &finished {
            self.spare_pinned.lock().append(&mut work.pinned.lock());
        }
        let mut state = self.state.lock();
        let mut next = finished.iter().peekable();
        state.enqueued.retain(|work| next.next_if(|over| Arc::ptr_eq(over, work)).is_none());
        state.retired.append(&mut finished);
        self.to_issuer.notify_one();
        self.changed.notify_all();
    }

    /// Warns if the batch of `origin` is overdue, or says why it must be given up.
    fn judge(&self, context: &Context, origin: &Origin, wait: &mut Option<Wait>) -> Result<()> {
        let (batch, settings) =
            ((origin.channel, origin.signature.sequence), &context.job.settings);
        wait.take_if(|wait| wait.batch != batch);
        let since = Instant::now();
        let wait = wait.get_or_insert(Wait {
            batch,
            since,
            warned_at: Duration::ZERO,
            doomed_since: None,
        });
        if let Some(doom) = doom(context, origin) {
            let doomed_for = wait.doomed_since.get_or_insert_with(Instant::now).elapsed();
            return if doomed_for < GRACE { Ok(()) } else { Err(doom) };
        }
        let waited = wait.since.elapsed();
        let report = || {
            let (device, ranks) = (&self.device, context.globals(0..context.size()));
            let awaited = format!(
                "for {device} to finish {}; check the kernels that {ranks} run before it, and set \
                 NCCL_DEBUG=INFO",
                origin.signature
            );
            stall(context, waited, &awaited)
        };
        if context.stall_timeout().is_some_and(|timeout| waited >= timeout) {
            return Err(time_out(context, &report()));
        }
        if context.stall_warn().is_some_and(|period| waited >= wait.warned_at + period) {
            Log(settings.log).warn(report());
            wait.warned_at = waited;
        }
        Ok(())
    }
}

/// Why a batch may never finish. This rank's own shutdown is no reason: that waits for it.
fn doom(context: &Context, origin: &Origin) -> Option<Error> {
    let news = context.job.session.news();
    let exit = news.earliest.get(&origin.channel);
    let left = exit.filter(|exit| exit.finished < origin.signature.sequence).map(|exit| {
        let (label, call) = (context.label(exit.rank), origin.signature);
        let message = format!("{label} shut down in the middle of {call}; see its output");
        Error::new(ErrorKind::PeerLost, message).blaming(exit.rank)
    });
    news.failure.or(left)
}

/// A broken connection may be only the consequence of a death that the job is about to hear of.
fn first_cause(context: &Context, error: Error) -> Error {
    if error.kind() != ErrorKind::Device {
        return context.spread(error);
    }
    let start = Instant::now();
    while start.elapsed() < GRACE {
        if let Some(failure) = context.job.session.news().failure {
            return failure;
        }
        thread::sleep(PERIOD);
    }
    context.spread(error.during(context.own_label()).blaming(context.global(context.rank)))
}

/// All at once: an abort frees memory, which waits for the kernels of the others.
fn abort(communicators: &[Arc<Communicator>]) {
    thread::scope(|threads| {
        for communicator in communicators {
            let thread = thread::Builder::new().name("halay-gpu-abort".into());
            if thread.spawn_scoped(threads, || communicator.abort()).is_err() {
                communicator.abort();
            }
        }
    });
}
