//! The library's own compression, as Python names it.

use std::collections::BTreeMap;

use halay::{Compression, Reduction};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::failure::refuse;

/// Those that Python holds, so that a graph can name one by its number.
static RESIDUALS: Mutex<BTreeMap<u64, halay_runtime::Residual>> = Mutex::new(BTreeMap::new());

/// What quantisation has dropped from one tensor.
#[pyclass(frozen, module = "halay._native")]
pub struct Residual {
    /// It is random, so a graph that another process saved names none.
    #[pyo3(get)]
    number: u64,
}

/// A compression's name, and a residual for each tensor or none.
pub type Codec<'py> = Option<(String, Vec<Bound<'py, Residual>>)>;

/// A reduction, and the residuals of its tensors.
#[derive(Clone)]
pub struct How {
    pub reduction: Reduction,
    pub residuals: Vec<halay_runtime::Residual>,
}

#[pymethods]
impl Residual {
    #[new]
    fn new() -> Self {
        let number = fastrand::u64(..);
        RESIDUALS.lock().insert(number, halay_runtime::Residual::default());
        Residual { number }
    }

    /// A copy of a model starts with none.
    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (this.get_type(), PyTuple::empty(this.py()))
    }
}

impl Residual {
    pub fn find(number: u64) -> Option<halay_runtime::Residual> {
        RESIDUALS.lock().get(&number).cloned()
    }
}

impl Drop for Residual {
    fn drop(&mut self) {
        RESIDUALS.lock().remove(&self.number);
    }
}

impl How {
    pub fn new(reduction: Reduction, codec: Codec<'_>) -> PyResult<Self> {
        let (name, residuals) = codec.unzip();
        let residuals = residuals.iter().flatten().filter_map(|it| Residual::find(it.get().number));
        How::named(reduction, name.as_deref(), residuals.collect())
    }

    pub fn named(
        mut reduction: Reduction,
        compression: Option<&str>,
        residuals: Vec<halay_runtime::Residual>,
    ) -> PyResult<Self> {
        if let Some(name) = compression {
            reduction = reduction.compress(match name {
                "fp16" => Compression::F16,
                "bf16" => Compression::BF16,
                "int8" => Compression::Int8,
                "int4" => Compression::Int4,
                _ => return refuse(format!("there is no compression {name:?}")),
            });
        }
        Ok(How { reduction, residuals })
    }
}
