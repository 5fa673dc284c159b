//! An output that the framework allocates once its size is known.

use halay::{Error, ErrorKind};
use halay_runtime::call::{Memory, Operand};
use pyo3::prelude::*;

use crate::borrow::take_new;
use crate::tensor::Tensor;

/// Given the input's place in its call and a shape, it lends a new tensor.
type Allocate = dyn Fn(usize, &[usize]) -> halay::Result<Tensor> + Send;

pub struct Allocation {
    allocate: Box<Allocate>,
    output: Option<Tensor>,
    pub rows: Vec<usize>,
}

impl Allocation {
    pub fn new(
        allocate: impl Fn(usize, &[usize]) -> halay::Result<Tensor> + Send + 'static,
    ) -> Box<Self> {
        Box::new(Allocation { allocate: Box::new(allocate), output: None, rows: Vec::new() })
    }

    /// On a GPU. The thread that drives the call takes the GIL for this, so no thread may keep that
    /// while it waits for a call.
    pub fn by_python(allocate: Py<PyAny>, stream: usize) -> Box<Self> {
        Allocation::new(move |place, shape| {
            let tensor = Python::try_attach(|py| {
                let lent = allocate.bind(py).call1((place, shape));
                lent.and_then(|lent| take_new(&lent, stream)).map_err(|why| why.to_string())
            });
            tensor.unwrap_or_else(|| Err("Python is exiting".into())).map_err(|why| {
                Error::new(ErrorKind::Device, format!("cannot allocate {shape:?}: {why}"))
            })
        })
    }

    pub fn operand<'a>(
        &'a mut self,
        (place, input): (usize, Memory<'a>),
        splits: Option<&[usize]>,
    ) -> Operand<'a> {
        Operand::allocating(input, splits, move |shape, rows| {
            self.rows = rows;
            self.output.insert((self.allocate)(place, shape)?).memory_mut()
        })
    }
}
