//! Named calls in flight.

use std::time::Duration;

use halay::Pending;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::batch::Slot;
use crate::borrow::Guard;
use crate::failure::raise;
use crate::output::Output;
use crate::signals;

/// The calls that one Python call became: one for each type among its tensors.
#[pyclass(frozen, module = "halay._native")]
pub struct Handle(Mutex<State>);

#[derive(Default)]
struct State {
    /// Last first.
    flying: Vec<Pending<Vec<Slot>>>,
    landed: Vec<(usize, Output)>,
    error: Option<halay::Error>,
    gpu_guards: Vec<Guard>,
}

impl Handle {
    pub fn new(mut parts: Vec<Pending<Vec<Slot>>>, gpu_guards: Vec<Guard>) -> Self {
        parts.reverse();
        Handle(Mutex::new(State { flying: parts, gpu_guards, ..State::default() }))
    }

    /// Returns whether the calls are over. The GIL must be released, or else dropping a tensor
    /// could run Python code under the lock.
    fn advance(&self, timeout: Duration) -> bool {
        let Some(mut state) = self.0.try_lock_for(timeout) else { return false };
        while let Some(part) = state.flying.pop_if(|part| part.wait_timeout(timeout)) {
            match part.wait() {
                Ok(slots) => state.landed.extend(slots.into_iter().filter_map(Slot::into_output)),
                Err(failed) => {
                    // After a mismatch, the other ranks may not have the later parts.
                    state.flying.clear();
                    state.error = Some(failed.into());
                }
            }
        }
        if state.flying.is_empty() {
            state.gpu_guards.clear();
        }
        state.flying.is_empty()
    }
}

#[pymethods]
impl Handle {
    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.advance(Duration::ZERO))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Vec<Output>> {
        signals::wait(py, |patience| self.advance(patience).then_some(()))?;
        let mut state = self.0.lock();
        state.landed.sort_by_key(|(place, _)| *place);
        let outputs = state.landed.iter().map(|(_, output)| output.clone()).collect();
        let error = state.error.clone();
        drop(state);
        error.map_or(Ok(outputs), |error| Err(raise(error)))
    }
}
