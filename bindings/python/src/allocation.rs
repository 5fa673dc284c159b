//! An output on a GPU, which the framework allocates once its size is known.

use halay::{Error, ErrorKind};
use halay_runtime::call::{Memory, Operand};
use pyo3::prelude::*;

use crate::borrow::take_new;
use crate::tensor::Tensor;

pub struct GpuAllocation {
    /// Given the input's place in its call and a shape, it lends a new tensor.
    allocate: Py<PyAny>,
    stream: usize,
    output: Option<Tensor>,
    pub rows: Vec<usize>,
}

impl GpuAllocation {
    pub fn new(allocate: Py<PyAny>, stream: usize) -> Self {
        GpuAllocation { allocate, stream, output: None, rows: Vec::new() }
    }

    /// The thread that drives the call takes the GIL for this, so no thread may keep that while it
    /// waits for a call.
    pub fn operand<'a>(
        &'a mut self,
        (place, input): (usize, Memory<'a>),
        splits: Option<&[usize]>,
    ) -> Operand<'a> {
        Operand::allocating(input, splits, move |shape, rows| {
            let tensor = Python::try_attach(|py| {
                let lent = self.allocate.bind(py).call1((place, shape));
                lent.and_then(|lent| take_new(&lent, self.stream)).map_err(|why| why.to_string())
            });
            let tensor =
                tensor.unwrap_or_else(|| Err("Python is exiting".into())).map_err(|why| {
                    Error::new(ErrorKind::Device, format!("cannot allocate {shape:?}: {why}"))
                })?;
            self.rows = rows;
            self.output.insert(tensor).memory_mut()
        })
    }
}
