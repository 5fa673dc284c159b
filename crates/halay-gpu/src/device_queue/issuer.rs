//! Putting batches on their streams, one at a time and in the job's order.
//!
//! A thread that drives a batch does that itself, as far as NCCL takes it at once. `halay-gpu` does
//! whatever may take long, and whatever those threads leave when they sleep.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{Error, Result};
use halay_cuda::nccl::{Transfer, UniqueId};
use halay_cuda::packing::{Pass, Segment};
use halay_cuda::{Pinned, Stream};
use parking_lot::MutexGuard;

use super::{Connected, DeviceQueue, Origin, State};
use crate::handover::StreamHandover;
use halay_runtime::context::Context;

/// NCCL enqueues on a thread of its own, which mostly takes less than this.
const AWAKE: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(200);

/// A batch that is ready for its turn.
pub struct Task {
    pub origin: Origin,
    /// Absent in a set of one, which needs no NCCL.
    pub id: Option<UniqueId>,
    /// They keep all that the steps address, but for the fusion buffer.
    pub handovers: Vec<Arc<StreamHandover>>,
    pub steps: std::vec::IntoIter<Step>,
    pub is_fused: bool,
}

pub enum Step {
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Kernel(Pass, Vec<Segment>),
    /// They proceed together.
    Transfers(Vec<Transfer>),
}

/// A batch whose turn has come.
pub(super) struct Turn {
    pub task: Task,
    pub connected: Option<Connected>,
    /// Kept until the batch is done.
    pub pinned: Option<Pinned>,
    has_begun: bool,
    /// NCCL has yet to put the last transfers on the stream.
    is_in_progress: bool,
    /// Met by a thread that could not wait for the abort.
    error: Option<Error>,
}

impl DeviceQueue {
    /// See [`Order`](super::Order).
    pub fn propose(&self, channel: u64) -> u64 {
        self.state.lock().order.propose(channel)
    }

    /// A later stamp may let another channel's batch go first.
    pub fn fix(&self, channel: u64, stamp: u64) {
        let mut state = self.state.lock();
        state.order.fix(channel, stamp);
        self.summon_if_due(&mut state);
    }

    pub fn enqueue(&self, task: Task) {
        self.state.lock().order.fill(task.origin.channel, task);
    }

    /// Issues what it can with no wait. Gives the outcome of the task of `channel`, once that is on
    /// its stream.
    pub fn advance(&self, channel: u64) -> Option<Result<()>> {
        let mut state = self.state.lock();
        if let Some(mut turn) = self.take_turn(&mut state, false) {
            let (context, is_own) =
                (turn.task.origin.context.upgrade(), turn.task.origin.channel == channel);
            let outcome = MutexGuard::unlocked(&mut state, || {
                context.as_ref().map_or(Ok(true), |context| self.take_steps(context, &mut turn))
            });
            match outcome {
                Ok(true) => self.end_turn(&mut state, turn, Ok(()), is_own),
                outcome => {
                    turn.error = outcome.err();
                    let needs_issuer = turn.error.is_some() || !is_own;
                    state.paused = Some(turn);
                    if needs_issuer || state.is_summoned {
                        self.summon_if_due(&mut state);
                    }
                }
            }
        }
        state.outcomes.remove(&channel)
    }

    /// Leaves the rest to `halay-gpu`.
    pub fn summon(&self) {
        let mut state = self.state.lock();
        state.is_summoned = true;
        self.to_issuer.notify_one();
    }

    /// Afterwards, the batch of `channel` has either no work on the GPU or an event for its end.
    pub fn withdraw(&self, channel: u64) {
        let mut state = self.state.lock();
        let unissued = state.order.withdraw(channel);
        state.is_summoned = true;
        self.to_issuer.notify_one();
        while state.issuing.as_ref().is_some_and(|origin| origin.channel == channel) {
            self.changed.wait(&mut state);
        }
        state.outcomes.remove(&channel);
        drop(state);
        drop(unissued);
    }

    pub(super) fn run_issuer(&self) {
        self.device.driver().ignore_captures();
        let mut state = self.state.lock();
        while !state.is_stopping {
            let turn = state.is_summoned.then(|| self.take_turn(&mut state, true)).flatten();
            if let Some(mut turn) = turn {
                let context = turn.task.origin.context.upgrade();
                let outcome = MutexGuard::unlocked(&mut state, || {
                    context.map_or(Ok(()), |context| self.finish(&context, &mut turn))
                });
                self.end_turn(&mut state, turn, outcome, false);
            } else if !state.retired.is_empty() {
                let retired = std::mem::take(&mut state.retired);
                MutexGuard::unlocked(&mut state, || drop(retired));
            } else {
                // A thread that has the turn now may yet leave it.
                state.is_summoned &= state.issuing.is_some();
                self.to_issuer.wait(&mut state);
            }
        }
    }

    pub fn check_health(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Repeats `is_over` until it is true, or the GPU's work has failed.
    pub(super) fn poll(&self, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        let since = Instant::now();
        while !is_over()? {
            self.check_health()?;
            if since.elapsed() < AWAKE { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    fn summon_if_due(&self, state: &mut State) {
        if state.paused.is_some() || state.order.peek().is_some() {
            state.is_summoned = true;
            self.to_issuer.notify_one();
        }
    }

    fn take_turn(&self, state: &mut State, may_wait: bool) -> Option<Turn> {
        if state.issuing.is_some() {
            return state.paused.take_if(|turn| may_wait || turn.error.is_none());
        }
        let Task { origin, id, .. } = state.order.peek()?;
        let connected = id.and_then(|_| state.communicators.get(&origin.set).cloned());
        let is_quick = id.is_none() || connected.as_ref().is_some_and(|it| it.suits_any_thread);
        if !is_quick && !may_wait {
            self.summon_if_due(state);
            return None;
        }
        let task = state.order.pop()?;
        state.issuing = Some(task.origin.clone());
        self.activate(state);
        let (pinned, has_begun, is_in_progress, error) = Default::default();
        Some(Turn { task, connected, pinned, has_begun, is_in_progress, error })
    }

    /// Takes all steps, however long that takes. After a failure, NCCL adds nothing to the stream.
    fn finish(&self, context: &Context, turn: &mut Turn) -> Result<()> {
        let outcome = match (turn.error.take(), turn.task.id) {
            (Some(error), _) => Err(error),
            (None, Some(id)) if turn.connected.is_none() => self.connect(context, id, turn),
            _ => Ok(()),
        };
        outcome.and_then(|()| self.poll(|| self.take_steps(context, turn))).map_err(|error| {
            let cause = self.fail(context, error);
            turn.connected.iter().for_each(|connected| connected.communicator.abort());
            let _ = self.mark_end(turn);
            cause
        })
    }

    /// Returns whether all are on the stream.
    fn take_steps(&self, context: &Context, turn: &mut Turn) -> Result<bool> {
        let Turn { task, connected, has_begun, is_in_progress, .. } = turn;
        let stream = self.stream_of(connected);
        if !std::mem::replace(has_begun, true) {
            self.check_health()?;
            task.handovers.iter().try_for_each(|handover| handover.precede(stream))?;
            if task.is_fused {
                self.workspace(context)?.await_fusion_buffer(stream)?;
            }
        }
        loop {
            if let Some(Connected { communicator, .. }) = &*connected
                && *is_in_progress
            {
                *is_in_progress = !communicator.is_idle()?;
                if *is_in_progress {
                    return Ok(false);
                }
            }
            // SAFETY: `Enqueued` keeps the handovers until the stream is done, and no other batch
            // has the fusion buffer meanwhile.
            unsafe {
                match (task.steps.next(), &connected) {
                    (None, _) => return self.mark_end(turn).map(|()| true),
                    (Some(Step::Copy { to, from, bytes }), _) => stream.copy(to, from, bytes)?,
                    (Some(Step::Kernel(pass, segments)), _) => {
                        self.workspace(context)?.packer.launch(stream, pass, &segments)?
                    }
                    (Some(Step::Transfers(_)), None) => {}
                    (Some(Step::Transfers(transfers)), Some(connected)) => {
                        *is_in_progress = true;
                        connected.communicator.enqueue(stream, &transfers)?
                    }
                }
            }
        }
    }

    fn mark_end(&self, turn: &mut Turn) -> Result<()> {
        let Turn { task, connected, pinned, .. } = turn;
        let stream = self.stream_of(connected);
        let done = Arc::new(stream.mark()?);
        if let Some(workspace) = task.is_fused.then(|| self.workspace.lock().clone()).flatten() {
            workspace.free_fusion_buffer_at(stream, &done);
        }
        let (handovers, pinned) = (std::mem::take(&mut task.handovers), pinned.take());
        self.keep_until(done, task.origin.clone(), true, handovers, Vec::from_iter(pinned));
        Ok(())
    }

    /// Unless it `is_own`, the batch's driver may be asleep.
    fn end_turn(
        &self,
        state: &mut MutexGuard<State>,
        turn: Turn,
        outcome: Result<()>,
        is_own: bool,
    ) {
        state.issuing = None;
        state.outcomes.insert(turn.task.origin.channel, outcome);
        self.summon_if_due(state);
        self.changed.notify_all();
        MutexGuard::unlocked(state, || {
            let context = turn.task.origin.context.upgrade().filter(|_| !is_own);
            context.inspect(|context| context.job.session.wake_sleepers());
            drop(turn);
        });
    }

    pub(super) fn stream_of<'a>(&'a self, connected: &'a Option<Connected>) -> &'a Stream {
        connected.as_ref().and_then(|it| it.stream.as_deref()).unwrap_or(&self.main)
    }
}
