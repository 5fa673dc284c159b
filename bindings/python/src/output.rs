//! What a collective allocated, in a form that frameworks take with no copy.

use std::sync::Arc;

use halay::gpu::{self, Raw};
use halay::{Allocation, DType};
use halay_runtime::call::Allocated;
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::tensor::{ElementType, Shape};

#[pyclass(frozen, module = "halay._native")]
#[derive(Clone)]
pub struct Output {
    address: usize,
    element_type: ElementType,
    shape: Shape,
    is_on_gpu: bool,
    #[pyo3(get)]
    rows: Vec<usize>,
    _memory: Arc<dyn Send + Sync>,
}

impl Output {
    pub fn on_host(element_type: ElementType, mut output: Allocated) -> Self {
        let (address, shape) = (output.bytes_mut().as_mut_ptr() as usize, output.shape[..].into());
        let rows = std::mem::take(&mut output.rows);
        Output { address, element_type, shape, is_on_gpu: false, rows, _memory: Arc::new(output) }
    }

    pub fn of_bytes(mut memory: Allocation<u8>) -> Self {
        let (address, element_type) =
            (memory.as_mut_ptr() as usize, ElementType::Number(DType::U8));
        let shape = [memory.len()].into_iter().collect();
        Output {
            address,
            element_type,
            shape,
            is_on_gpu: false,
            rows: Vec::new(),
            _memory: Arc::new(memory),
        }
    }

    pub fn on_gpu(
        element_type: ElementType,
        gpu::Output { buffer, rows, .. }: gpu::Output<Raw>,
    ) -> Self {
        let (address, shape) = (buffer.address() as usize, buffer.shape().into());
        Output { address, element_type, shape, is_on_gpu: true, rows, _memory: Arc::new(buffer) }
    }

    fn interface<'py>(&self, py: Python<'py>, on_gpu: bool) -> PyResult<Bound<'py, PyDict>> {
        if on_gpu != self.is_on_gpu {
            return Err(PyAttributeError::new_err("the output is in the other kind of memory"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", self.element_type.typestr())?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}

#[pymethods]
impl Output {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, false)
    }

    /// It names no stream, since that of the call has been made to wait already.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, true)
    }
}
