//! What a collective allocated, in a form that frameworks take with no copy.

use std::sync::Arc;

use halay::{Allocation, DType};
use halay_runtime::call::Allocated;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::tensor::{ElementType, Shape};

#[pyclass(frozen, module = "halay._native")]
#[derive(Clone)]
pub struct Output {
    address: usize,
    element_type: ElementType,
    shape: Shape,
    #[pyo3(get)]
    pub rows: Vec<usize>,
    _memory: Arc<dyn Send + Sync>,
}

impl Output {
    pub fn new(element_type: ElementType, mut output: Allocated) -> Self {
        let (address, shape) = (output.bytes_mut().as_mut_ptr() as usize, output.shape[..].into());
        let rows = std::mem::take(&mut output.rows);
        Output { address, element_type, shape, rows, _memory: Arc::new(output) }
    }

    pub fn of_bytes(mut memory: Allocation<u8>) -> Self {
        let (address, element_type) =
            (memory.as_mut_ptr() as usize, ElementType::Number(DType::U8));
        let shape = [memory.len()].into_iter().collect();
        Output { address, element_type, shape, rows: Vec::new(), _memory: Arc::new(memory) }
    }
}

#[pymethods]
impl Output {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", self.element_type.typestr())?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}
