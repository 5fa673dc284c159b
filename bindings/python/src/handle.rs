//! Named calls in flight, whatever their types.

use std::time::Duration;

use halay::{Failed, Pending};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::borrow::Guard;
use crate::failure::raise;
use crate::output::Output;
use crate::signals;

/// One named call.
pub type Part = Box<dyn Flight>;

pub trait Flight: Send {
    fn wait_timeout(&self, timeout: Duration) -> bool;
    fn land(self: Box<Self>) -> halay::Result<Vec<Output>>;
}

impl<B: Send, F: FnOnce(B) -> Vec<Output> + Send> Flight for (Pending<B>, F) {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait_timeout(timeout)
    }

    fn land(self: Box<Self>) -> halay::Result<Vec<Output>> {
        Ok((self.1)(self.0.wait()?))
    }
}

/// `outputs` finds them in what the call gives back.
pub fn part<B: Send + 'static>(
    submitted: Result<Pending<B>, Failed<B>>,
    outputs: impl FnOnce(B) -> Vec<Output> + Send + 'static,
) -> PyResult<Part> {
    Ok(Box::new((submitted.map_err(raise)?, outputs)))
}

/// For a call that allocates nothing.
pub fn in_place<B: Send + 'static>(submitted: Result<Pending<B>, Failed<B>>) -> PyResult<Part> {
    part(submitted, |_| Vec::new())
}

/// The calls that one Python call became: one for each type among its tensors.
#[pyclass(frozen, module = "halay._native")]
pub struct Handle(Mutex<State>);

#[derive(Default)]
struct State {
    /// Last first, each with the places that its tensors had in the list.
    flying: Vec<(Part, Vec<usize>)>,
    landed: Vec<(usize, Output)>,
    error: Option<halay::Error>,
    gpu_guards: Vec<Guard>,
}

impl Handle {
    pub fn new(mut parts: Vec<(Part, Vec<usize>)>, gpu_guards: Vec<Guard>) -> Self {
        parts.reverse();
        Handle(Mutex::new(State { flying: parts, gpu_guards, ..State::default() }))
    }

    /// Returns whether the calls are over. The GIL must be released, or else dropping a tensor
    /// could run Python code under the lock.
    fn advance(&self, timeout: Duration) -> bool {
        let Some(mut state) = self.0.try_lock_for(timeout) else { return false };
        while let Some((part, places)) = state.flying.pop_if(|(part, _)| part.wait_timeout(timeout))
        {
            match part.land() {
                Ok(outputs) => state.landed.extend(places.into_iter().zip(outputs)),
                Err(error) => {
                    // After a mismatch, the other ranks may not have the later parts.
                    state.flying.clear();
                    state.error = Some(error);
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
