//! The thread that ends work on the GPU which cannot finish.
//!
//! A kernel of NCCL's waits for a dead peer for ever, and with it the program's streams. Any call of
//! the driver or of NCCL can then block behind another thread's, so this thread makes none.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Log, Result};
use parking_lot::MutexGuard;

use super::{DeviceQueue, Origin, State};
use halay_runtime::context::Context;
use halay_runtime::waiter::{stall, time_out};

const PERIOD: Duration = Duration::from_millis(10);
/// Work has this long to finish after bad news, and bad news this long to explain NCCL's error.
const GRACE: Duration = Duration::from_millis(250);

/// The wait for the oldest work.
struct Wait {
    batch: (u64, u64),
    since: Instant,
    warned_at: Duration,
    doomed_since: Option<Instant>,
}

/// The aborts of a rank's communicators.
pub(super) struct Abort {
    /// Each has a clone until it returns.
    running: Arc<()>,
    deadline: Option<Instant>,
    log: Log,
    /// For when they overrun.
    last_words: String,
}

impl State {
    pub(super) fn is_aborting(&self) -> bool {
        self.abort.as_ref().is_some_and(|abort| Arc::strong_count(&abort.running) > 1)
    }
}

impl DeviceQueue {
    pub(super) fn run_watch(&self) {
        let (mut state, mut wait) = (self.state.lock(), None);
        while !state.is_stopping || state.is_aborting() {
            if let Some(abort) = state.abort.as_ref().filter(|_| state.is_aborting()) {
                abort.end_process_if_overdue();
            } else if !state.is_active {
                self.to_watch.wait(&mut state);
                continue;
            }
            let oldest = state.oldest().filter(|_| state.failure.is_none());
            MutexGuard::unlocked(&mut state, || {
                if let Some(origin) = oldest
                    && let Some(context) = origin.context.upgrade()
                    && let Err(error) = self.judge(&context, &origin, &mut wait)
                {
                    self.fail(&context, error);
                }
            });
            self.changed.notify_all();
            self.to_watch.wait_for(&mut state, PERIOD);
        }
    }

    /// Fails the job, has every communicator aborted, and returns the first cause.
    pub(super) fn fail(&self, context: &Context, error: Error) -> Error {
        let cause = self.check_health().err().unwrap_or_else(|| first_cause(context, error));
        let mut state = self.state.lock();
        let (is_first, cause) =
            (state.failure.is_none(), state.failure.get_or_insert(cause).clone());
        let has_returned_calls = !state.enqueued.is_empty();
        let communicators = std::mem::take(&mut state.communicators);
        let abort = state.abort.get_or_insert_with(|| self.plan_abort(context, &cause));
        let running = abort.running.clone();
        drop(state);
        context.refuse_calls(&cause);
        if is_first && has_returned_calls {
            let own = context.own_label();
            Log(context.job.settings.log).warn(format_args!(
                "{own} gave up its work on {}, whose results are undefined: {cause}",
                self.device
            ));
        }
        // All at once: an abort frees memory, which waits for the kernels of the others.
        for connected in communicators.into_values() {
            let running = running.clone();
            let _ = thread::Builder::new().name("halay-gpu-abort".into()).spawn(move || {
                connected.communicator.abort();
                drop((connected, running));
            });
        }
        self.to_watch.notify_one();
        self.changed.notify_all();
        cause
    }

    fn plan_abort(&self, context: &Context, cause: &Error) -> Abort {
        let (own, limit) = (context.own_label(), context.job.settings.peer_timeout);
        Abort {
            running: Arc::default(),
            deadline: limit.and_then(|limit| Instant::now().checked_add(limit)),
            log: Log(context.job.settings.log),
            last_words: format!(
                "{own} ends its process, since NCCL has not freed {} in {} s \
                 (HALAY_PEER_TIMEOUT); check nvidia-smi. The cause: {cause}",
                self.device,
                limit.unwrap_or_default().as_secs_f64(),
            ),
        }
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

impl Abort {
    /// Nothing else frees the program's threads from the driver.
    fn end_process_if_overdue(&self) {
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            self.log.warn(&self.last_words);
            // SAFETY: it has no preconditions. `exit` would run the driver's handlers, which wait.
            unsafe { libc::_exit(1) }
        }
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
