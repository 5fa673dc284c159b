//! Collectives as operations in a framework's graph. They need the GIL only to report a failure.

mod matching;
mod plan;
pub mod sets;
mod task;
pub mod tensorflow;
pub mod xla;

use pyo3::prelude::*;

/// The status code that TensorFlow and XLA share for a failure of no other class.
const UNKNOWN: i32 = 2;

/// A status code and a text. Python keeps the exception, of which a framework keeps only these.
fn status_of(error: PyErr) -> (i32, String) {
    let noted = Python::try_attach(|py| {
        let note = || py.import("halay._plans")?.call_method1("note_failure", (error.value(py),));
        note().and_then(|status| status.extract()).unwrap_or_else(|_| (UNKNOWN, error.to_string()))
    });
    let (code, text) = noted.unwrap_or_else(|| (UNKNOWN, "Python is exiting".into()));
    (code, text.replace('\0', "\\0"))
}
