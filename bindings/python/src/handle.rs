//! Calls in flight.
#![allow(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halay::{Failed, Pending};
use halay_core::loans::Loan;
use halay_runtime::call::{Collective, Handover};
use halay_runtime::{Matching, Set, handover_of, has_ended};
use parking_lot::Mutex;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::batch::{Batch, Batches, Slot, Slots};
use crate::borrow::Borrower;
use crate::compression::How;
use crate::failure::raise;
use crate::output::Output;
use crate::signals;

/// The calls that one Python call became: one for each type among its tensors.
#[pyclass(frozen, module = "halay._native")]
pub struct Handle(Mutex<State>);

#[derive(Default)]
struct State {
    /// Last first.
    pending: SmallVec<[Pending<Slots>; 1]>,
    outputs: Vec<(usize, Output)>,
    error: Option<halay::Error>,
    /// These three are for tensors on a GPU. The stream is that of the submission.
    handovers: Vec<Arc<dyn Handover>>,
    gpu_loans: Vec<Loan>,
    stream: usize,
}

impl Handle {
    /// Makes a call of each batch, or one with no tensors. `matching` is given a call's place among
    /// them, and their number.
    pub fn submit(
        set: &Set,
        (collective, how): (Collective, Option<How>),
        mut batches: Batches,
        mut borrower: Borrower,
        is_awaited: bool,
        matching: impl Fn(usize, usize) -> Matching,
    ) -> PyResult<Self> {
        let fit = |batch: &Batch| {
            how.as_ref().map_or(Ok(collective), |how| {
                batch.fit(how.reduction).map(|how| collective.by(how))
            })
        };
        // No batch may leave before all have passed.
        batches.iter().skip(1).try_for_each(|batch| fit(batch).map(drop))?;
        batches.extend(batches.is_empty().then(Batch::default));
        let (count, mut state) = (batches.len(), State::default());
        for (index, batch) in batches.into_iter().enumerate() {
            let mut submission = set.submission(matching(index, count));
            submission.is_awaited = is_awaited && count == 1;
            if let Some(How { residuals, .. }) = &how {
                let own = batch.slots.iter().filter_map(|slot| residuals.get(slot.place));
                submission.residuals = own.cloned().collect();
            }
            // Ordered calls end in turn, so the last one ends after all.
            if index + 1 == count {
                submission.loans = mem::take(&mut borrower.call_loans);
            }
            let part = match (fit(&batch)?, batch.slots) {
                (collective, slots) if slots.len() == 1 => {
                    submission.call_one(collective, slots, |slots| slots[0].operand())
                }
                (collective, slots) => submission
                    .call(collective, slots, |slots| slots.iter_mut().map(Slot::operand).collect()),
            };
            let part = part.map_err(raise)?;
            state.handovers.extend(handover_of(&part).inspect(|it| it.leave_to_caller()));
            state.pending.insert(0, part);
        }
        let Borrower { gpu_loans, stream, .. } = borrower;
        Ok(Handle(Mutex::new(State { gpu_loans, stream, ..state })))
    }

    /// Whether the calls are over, and need no wait. It sets no thread to work on them.
    pub fn has_left(&self) -> bool {
        let state = self.0.try_lock().filter(|state| state.handovers.is_empty());
        state.is_some_and(|state| state.pending.iter().all(has_ended))
    }

    /// Waits for the calls, and has `stream` wait for a GPU, or else that of the submission.
    pub fn finish(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        self.wait_until(py, None)?;
        let mut state = self.0.lock();
        if state.handovers.is_empty() {
            return Ok(());
        }
        state.gpu_loans.clear();
        let (handovers, stream) = (state.handovers.clone(), stream.unwrap_or(state.stream));
        drop(state);
        // SAFETY: the Python layer gives a framework's stream, which is never destroyed, and tells
        // the framework's allocator if that is not the tensors' own.
        let order = |handover: &Arc<dyn Handover>| unsafe { handover.complete_on(stream) };
        py.detach(|| handovers.iter().try_for_each(order)).map_err(raise)
    }

    /// Raises the calls' error. Returns whether they were over by the `deadline`.
    pub fn wait_until(&self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<bool> {
        let outcome = signals::wait(py, |patience| {
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            match self.advance(left.map_or(patience, |left| left.min(patience))) {
                None if left != Some(Duration::ZERO) => None,
                outcome => Some(outcome),
            }
        })?;
        outcome.transpose().map(|over| over.is_some()).map_err(raise)
    }

    /// The outcome, once the calls are over. The GIL must be released, or else dropping a tensor
    /// could run Python code under the lock.
    fn advance(&self, timeout: Duration) -> Option<halay::Result<()>> {
        let mut state = self.0.try_lock().or_else(|| self.0.try_lock_for(timeout))?;
        while let Some(last) = state.pending.last() {
            (has_ended(last) || last.wait_timeout(timeout)).then_some(())?;
            let outcome = state.pending.pop()?.wait();
            state.note(outcome);
        }
        Some(state.error.clone().map_or(Ok(()), Err))
    }

    /// As [`finish`](Self::finish), on a thread that has no GIL and hears no signals.
    pub fn block(self) -> halay::Result<Vec<Output>> {
        let mut state = self.0.into_inner();
        while let Some(last) = state.pending.pop() {
            state.note(last.wait());
        }
        // SAFETY: as in `finish`.
        let order = |it: &Arc<dyn Handover>| unsafe { it.complete_on(state.stream) };
        let ordered = state.handovers.iter().try_for_each(order);
        state.error.take().map_or(ordered, Err).map(|()| state.outputs())
    }

    /// The same with no thread, for tensors in host memory.
    pub async fn await_on_host(self) -> halay::Result<Vec<Output>> {
        let mut state = self.0.into_inner();
        while let Some(last) = state.pending.pop() {
            state.note(last.await);
        }
        state.error.take().map_or_else(|| Ok(state.outputs()), Err)
    }
}

impl State {
    fn note(&mut self, outcome: Result<Slots, Failed<Slots>>) {
        match outcome {
            Ok(slots) => self.outputs.extend(slots.into_iter().filter_map(Slot::into_output)),
            Err(failed) => {
                // After a mismatch, the other ranks may not have the later parts.
                self.pending.clear();
                self.gpu_loans.clear();
                self.error = Some(failed.into());
            }
        }
    }

    fn outputs(&mut self) -> Vec<Output> {
        self.outputs.sort_by_key(|(place, _)| *place);
        self.outputs.iter().map(|(_, output)| output.clone()).collect()
    }
}

#[pymethods]
impl Handle {
    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.advance(Duration::ZERO).is_some())
    }

    fn has_finished(&self, py: Python<'_>) -> bool {
        py.detach(|| {
            let is_done = self.advance(Duration::ZERO).is_some();
            let handovers = if is_done { self.0.lock().handovers.clone() } else { Vec::new() };
            is_done && handovers.iter().all(|handover| handover.has_finished() != Ok(false))
        })
    }

    #[pyo3(signature = (stream=None))]
    fn wait(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<Vec<Output>> {
        self.finish(py, stream)?;
        Ok(self.0.lock().outputs())
    }

    fn sleep(&self, py: Python<'_>) {
        py.detach(|| self.advance(Duration::MAX));
    }

    fn wait_for(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let timeout = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
        self.wait_until(py, timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }
}
