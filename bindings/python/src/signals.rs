//! Waiting without the GIL, and still answering Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::failure::raise;

/// How long a signal's handler may have to wait. Each such wait starts with a short spin.
const PATIENCE: Duration = Duration::from_millis(200);

/// Repeats `attempt`, which waits for the time that it is given, until it has a result.
pub fn wait<T: Send>(
    py: Python<'_>,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<T> {
    loop {
        if let Some(result) = py.detach(|| attempt(PATIENCE)) {
            return Ok(result);
        }
        py.check_signals()?;
    }
}

/// Runs a call that has no timeout on a thread of its own, where it goes on after Ctrl-C.
pub fn run_aside<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> halay::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("halay-python".into()).spawn(move || drop(sender.send(call())))?;
    let outcome = wait(py, move |patience| match receiver.recv_timeout(patience) {
        Err(RecvTimeoutError::Timeout) => None,
        outcome => Some(outcome),
    })?;
    outcome.map_err(|_| PyRuntimeError::new_err("Halay panicked; see its output"))?.map_err(raise)
}
