//! Halay's errors as Python's exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An error, kept whole in its exception so that an elastic job can regroup over it.
#[pyclass(frozen, module = "halay._native")]
pub struct Failure(pub halay::Error);

#[pymethods]
impl Failure {
    #[getter]
    fn kind(&self) -> String {
        format!("{:?}", self.0.kind())
    }

    #[getter]
    fn rank(&self) -> Option<usize> {
        self.0.rank()
    }

    #[getter]
    fn message(&self) -> String {
        self.0.to_string()
    }
}

/// `halay.exceptions` chooses the type.
#[cold]
pub fn raise(error: impl Into<halay::Error>) -> PyErr {
    Python::attach(|py| {
        let exception = py
            .import("halay.exceptions")
            .and_then(|module| module.call_method1("_exception_for", (Failure(error.into()),)));
        exception.map_or_else(|error| error, PyErr::from_value)
    })
}

#[cold]
pub fn refuse<T>(message: impl Into<String>) -> PyResult<T> {
    Err(PyValueError::new_err(message.into()))
}
