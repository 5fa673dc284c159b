//! A process set's calls.

use halay::{Op, ProcessSet, Reduction, Submission};
use halay_core::with_element;
use pyo3::prelude::*;

use crate::batch::{self, Batch};
use crate::failure::refuse;
use crate::handle::{Handle, Part, in_place};
use crate::signals::run_aside;
use crate::tensor::Tensor;

/// In the order of Horovod's numbers.
const OPS: [Op; 6] = [Op::Average, Op::Sum, Op::Adasum, Op::Min, Op::Max, Op::Product];

#[pyclass(frozen, module = "halay._native")]
pub struct Group(pub ProcessSet);

type Objects<'py> = Vec<Bound<'py, PyAny>>;

#[pymethods]
impl Group {
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn ranks(&self) -> Vec<usize> {
        self.0.ranks().to_vec()
    }

    #[pyo3(signature = (name, tensors, outputs, op, prescale=1.0, postscale=1.0, stream=0))]
    #[expect(clippy::too_many_arguments, reason = "an object to hold them would slow every call")]
    fn allreduce(
        &self,
        name: String,
        tensors: Objects<'_>,
        outputs: Option<Objects<'_>>,
        op: i64,
        prescale: f64,
        postscale: f64,
        stream: usize,
    ) -> PyResult<Handle> {
        let how = reduction(op, prescale, postscale)?;
        let (inputs, outputs) = match outputs {
            None => (borrow_to_write(&tensors, stream)?, Vec::new()),
            Some(outputs) if outputs.len() == tensors.len() => {
                (borrow(&tensors, stream)?, borrow_to_write(&outputs, stream)?)
            }
            Some(_) => return refuse("there must be one output for each tensor"),
        };
        self.submit(name, Batch::sort(inputs, outputs, stream)?, |batch, named| {
            batch.allreduce(named, how)
        })
    }

    #[pyo3(signature = (name, tensors, op, prescale=1.0, postscale=1.0, stream=0))]
    fn reduce_scatter(
        &self,
        name: String,
        tensors: Objects<'_>,
        op: i64,
        prescale: f64,
        postscale: f64,
        stream: usize,
    ) -> PyResult<Handle> {
        let (how, place) = (reduction(op, prescale, postscale)?, (self.rank(), self.size()));
        let batches = Batch::sort(borrow(&tensors, stream)?, Vec::new(), stream)?;
        self.submit(name, batches, |batch, named| batch.reduce_scatter(named, how, place))
    }

    #[pyo3(signature = (name, tensors, stream=0))]
    fn allgather(&self, name: String, tensors: Objects<'_>, stream: usize) -> PyResult<Handle> {
        let batches = Batch::sort(borrow(&tensors, stream)?, Vec::new(), stream)?;
        self.submit(name, batches, Batch::allgather)
    }

    #[pyo3(signature = (name, tensor, splits, stream=0))]
    fn alltoall(
        &self,
        name: String,
        tensor: Bound<'_, PyAny>,
        splits: Option<Vec<usize>>,
        stream: usize,
    ) -> PyResult<Handle> {
        let input = Tensor::borrow(&tensor, stream)?;
        batch::alltoall(self.0.submit(name), input, splits.as_deref(), stream).map(single)
    }

    #[pyo3(signature = (name, tensor, root, stream=0))]
    fn broadcast(
        &self,
        name: String,
        tensor: Bound<'_, PyAny>,
        root: usize,
        stream: usize,
    ) -> PyResult<Handle> {
        let tensor = Tensor::borrow_to_write(&tensor, stream)?;
        batch::broadcast(self.0.submit(name), tensor, root, stream).map(single)
    }

    fn barrier(&self, name: String) -> PyResult<Handle> {
        in_place(self.0.submit(name).barrier()).map(single)
    }

    fn send(&self, py: Python<'_>, tensor: Bound<'_, PyAny>, to: usize) -> PyResult<()> {
        let (set, tensor) = (self.0.clone(), in_host_memory(Tensor::borrow(&tensor, 0)?)?);
        run_aside(
            py,
            move || with_element!(tensor.layout().kind.dtype(), T => set.send(&tensor.on_host::<T>(), to)),
        )
    }

    fn receive(&self, py: Python<'_>, tensor: Bound<'_, PyAny>, source: usize) -> PyResult<()> {
        let (set, tensor) = (self.0.clone(), in_host_memory(Tensor::borrow_to_write(&tensor, 0)?)?);
        run_aside(py, move || {
            with_element!(tensor.layout().kind.dtype(), T => {
                set.receive(&mut tensor.on_host::<T>(), source)
            })
        })
    }

    fn join(&self, py: Python<'_>) -> PyResult<usize> {
        let set = self.0.clone();
        run_aside(py, move || set.join())
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        let set = self.0.clone();
        run_aside(py, move || set.remove())
    }
}

impl Group {
    /// The first batch keeps the plain name, so that ranks with other types meet and disagree.
    fn submit(
        &self,
        name: String,
        batches: Vec<(Batch, Vec<usize>)>,
        start: impl Fn(Batch, Submission<'_, 'static>) -> PyResult<Part>,
    ) -> PyResult<Handle> {
        let parts = batches.into_iter().enumerate().map(|(index, (batch, places))| {
            let name = if index == 0 { name.clone() } else { format!("{name}#{index}") };
            Ok((start(batch, self.0.submit(name))?, places))
        });
        parts.collect::<PyResult<_>>().map(Handle::new)
    }
}

fn single(part: Part) -> Handle {
    Handle::new(vec![(part, vec![0])])
}

fn reduction(op: i64, prescale: f64, postscale: f64) -> PyResult<Reduction> {
    match usize::try_from(op).ok().and_then(|op| OPS.get(op)) {
        Some(&op) => Ok(Reduction::new(op).prescale(prescale).postscale(postscale)),
        None => refuse(format!("op is {op}; give Average, Sum, Adasum, Min, Max or Product")),
    }
}

fn borrow(objects: &Objects<'_>, stream: usize) -> PyResult<Vec<Tensor>> {
    objects.iter().map(|object| Tensor::borrow(object, stream)).collect()
}

fn borrow_to_write(objects: &Objects<'_>, stream: usize) -> PyResult<Vec<Tensor>> {
    objects.iter().map(|object| Tensor::borrow_to_write(object, stream)).collect()
}

fn in_host_memory(tensor: Tensor) -> PyResult<Tensor> {
    match tensor.layout().gpu {
        None => Ok(tensor),
        Some(_) => refuse("a message between two ranks must be in host memory; copy it there"),
    }
}
