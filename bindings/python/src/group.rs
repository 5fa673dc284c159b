//! A process set's calls.

use halay::{Op, ProcessSet, Reduction, Submission};
use halay_core::with_element;
use halay_engine::Position;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::batch::{self, Batch};
use crate::borrow::{Borrower, Guard};
use crate::failure::refuse;
use crate::handle::{Handle, Part, in_place};
use crate::signals::run_aside;
use crate::tensor::Tensor;

/// In the order of Horovod's numbers.
const OPS: [Op; 6] = [Op::Average, Op::Sum, Op::Adasum, Op::Min, Op::Max, Op::Product];

#[pyclass(frozen, module = "halay._native")]
pub struct Group(pub ProcessSet);

type Objects<'py> = Vec<Bound<'py, PyAny>>;

/// A call's name, with its [`Position`] if that name is only a number.
pub struct Name(String, Option<Position>);

impl<'a, 'py> FromPyObject<'a, 'py> for Name {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if !object.is_instance_of::<PyTuple>() {
            return Ok(Name(object.extract()?, None));
        }
        let (name, thread, site, refusals, is_at_refused_site) = object.extract()?;
        Ok(Name(name, Some(Position { thread, site, refusals, is_at_refused_site })))
    }
}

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
        name: Name,
        tensors: Objects<'_>,
        outputs: Option<Objects<'_>>,
        op: i64,
        prescale: f64,
        postscale: f64,
        stream: usize,
    ) -> PyResult<Handle> {
        let (how, mut borrower) =
            (reduction(op, prescale, postscale)?, Borrower::new(&name.0, stream));
        let inputs = borrower.take_all(&tensors, outputs.is_none())?;
        if outputs.as_ref().is_some_and(|outputs| outputs.len() != tensors.len()) {
            return refuse("there must be one output for each tensor");
        }
        let outputs = borrower.take_all(&outputs.unwrap_or_default(), true)?;
        let batches = Batch::sort(inputs, outputs, stream)?;
        batches.iter().try_for_each(|(batch, _)| batch.check(how))?;
        self.submit_each(name, borrower, batches, |batch, named| batch.allreduce(named, how))
    }

    #[pyo3(signature = (name, tensors, op, prescale=1.0, postscale=1.0, stream=0))]
    fn reduce_scatter(
        &self,
        name: Name,
        tensors: Objects<'_>,
        op: i64,
        prescale: f64,
        postscale: f64,
        stream: usize,
    ) -> PyResult<Handle> {
        let (how, place) = (reduction(op, prescale, postscale)?, (self.rank(), self.size()));
        let mut borrower = Borrower::new(&name.0, stream);
        let batches = Batch::sort(borrower.take_all(&tensors, false)?, Vec::new(), stream)?;
        batches.iter().try_for_each(|(batch, _)| batch.check(how))?;
        self.submit_each(name, borrower, batches, |batch, named| {
            batch.reduce_scatter(named, how, place)
        })
    }

    #[pyo3(signature = (name, tensors, stream=0))]
    fn allgather(&self, name: Name, tensors: Objects<'_>, stream: usize) -> PyResult<Handle> {
        let mut borrower = Borrower::new(&name.0, stream);
        let batches = Batch::sort(borrower.take_all(&tensors, false)?, Vec::new(), stream)?;
        self.submit_each(name, borrower, batches, Batch::allgather)
    }

    #[pyo3(signature = (name, tensor, splits, stream=0))]
    fn alltoall(
        &self,
        name: Name,
        tensor: Bound<'_, PyAny>,
        splits: Option<Vec<usize>>,
        stream: usize,
    ) -> PyResult<Handle> {
        let mut borrower = Borrower::new(&name.0, stream);
        let input = borrower.take(&tensor, false)?;
        let part = batch::alltoall(self.submit(name), input, splits.as_deref(), stream)?;
        Ok(single(part, borrower.gpu_guards))
    }

    #[pyo3(signature = (name, tensor, root, stream=0))]
    fn broadcast(
        &self,
        name: Name,
        tensor: Bound<'_, PyAny>,
        root: usize,
        stream: usize,
    ) -> PyResult<Handle> {
        let mut borrower = Borrower::new(&name.0, stream);
        let tensor = borrower.take(&tensor, true)?;
        Ok(single(batch::broadcast(self.submit(name), tensor, root, stream)?, borrower.gpu_guards))
    }

    fn barrier(&self, name: Name) -> PyResult<Handle> {
        Ok(single(in_place(self.submit(name).barrier())?, Vec::new()))
    }

    fn send(&self, py: Python<'_>, tensor: Bound<'_, PyAny>, to: usize) -> PyResult<()> {
        let (set, tensor) =
            (self.0.clone(), in_host_memory(Borrower::new("send", 0).take(&tensor, false)?)?);
        run_aside(
            py,
            move || with_element!(tensor.layout().kind.dtype(), T => set.send(&tensor.on_host::<T>(), to)),
        )
    }

    fn receive(&self, py: Python<'_>, tensor: Bound<'_, PyAny>, source: usize) -> PyResult<()> {
        let (set, tensor) =
            (self.0.clone(), in_host_memory(Borrower::new("recv", 0).take(&tensor, true)?)?);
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
    fn submit(&self, Name(name, position): Name) -> Submission<'_, 'static> {
        self.0.submit(name).origin(1, position)
    }

    /// The first batch keeps the plain name, so that ranks with other types meet and disagree.
    fn submit_each(
        &self,
        Name(name, position): Name,
        borrower: Borrower,
        batches: Vec<(Batch, Vec<usize>)>,
        start: impl Fn(Batch, Submission<'_, 'static>) -> PyResult<Part>,
    ) -> PyResult<Handle> {
        let count = batches.len() as u8;
        let parts = batches.into_iter().enumerate().map(|(index, (batch, places))| {
            let name = if index == 0 { name.clone() } else { format!("{name}#{index}") };
            Ok((start(batch, self.0.submit(name).origin(count, position))?, places))
        });
        Ok(Handle::new(parts.collect::<PyResult<_>>()?, borrower.gpu_guards))
    }
}

fn single(part: Part, gpu_guards: Vec<Guard>) -> Handle {
    Handle::new(vec![(part, vec![0])], gpu_guards)
}

fn reduction(op: i64, prescale: f64, postscale: f64) -> PyResult<Reduction> {
    match usize::try_from(op).ok().and_then(|op| OPS.get(op)) {
        Some(&op) => Ok(Reduction::new(op).prescale(prescale).postscale(postscale)),
        None => refuse(format!("op is {op}; give Average, Sum, Adasum, Min, Max or Product")),
    }
}

fn in_host_memory(tensor: Tensor) -> PyResult<Tensor> {
    match tensor.layout().gpu {
        None => Ok(tensor),
        Some(_) => refuse("a message between two ranks must be in host memory; copy it there"),
    }
}
