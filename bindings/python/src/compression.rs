//! The library's own compression, as Python names it.

use halay::{Compression, Reduction};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::failure::refuse;

/// What quantisation has dropped from one tensor.
#[pyclass(frozen, module = "halay._native")]
pub struct Residual(halay_runtime::Residual);

/// A compression's name, and a residual for each tensor or none.
pub type Codec<'py> = Option<(String, Vec<Bound<'py, Residual>>)>;

/// A reduction, and the residuals of its tensors.
pub struct How {
    pub reduction: Reduction,
    pub residuals: Vec<halay_runtime::Residual>,
}

#[pymethods]
impl Residual {
    #[new]
    fn new() -> Self {
        Residual(halay_runtime::Residual::default())
    }

    /// A copy of a model starts with none.
    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (this.get_type(), PyTuple::empty(this.py()))
    }
}

impl How {
    pub fn new(reduction: Reduction, codec: Codec<'_>) -> PyResult<Self> {
        let Some((name, residuals)) = codec else {
            return Ok(How { reduction, residuals: Vec::new() });
        };
        let reduction = reduction.compress(match &*name {
            "fp16" => Compression::F16,
            "bf16" => Compression::BF16,
            "int8" => Compression::Int8,
            "int4" => Compression::Int4,
            _ => return refuse(format!("there is no compression {name:?}")),
        });
        Ok(How { reduction, residuals: residuals.iter().map(|it| it.get().0.clone()).collect() })
    }
}
