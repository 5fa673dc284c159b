//! A process set's named calls.

use std::iter::{empty, once, repeat_with};

use halay::{DType, Op, Reduction};
use halay_runtime::call::{Collective, Kind, Position};
use halay_runtime::{Matching, Naming, Set};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::batch::{Batch, Target};
use crate::borrow::Borrower;
use crate::compression::{Codec, How};
use crate::failure::{raise, refuse};
use crate::handle::Handle;
use crate::signals::run_aside;
use crate::tensor::Tensor;

/// In the order of Horovod's numbers, and then Halay's own.
const OPS: [Op; 9] = [
    Op::Average,
    Op::Sum,
    Op::Adasum,
    Op::Min,
    Op::Max,
    Op::Product,
    Op::BitAnd,
    Op::BitOr,
    Op::BitXor,
];

#[pyclass(frozen, module = "halay._native")]
pub struct Group(pub Set);

type Objects<'py> = Vec<Bound<'py, PyAny>>;
/// See [`Allocation::by_python`](crate::allocation::Allocation::by_python).
pub type Allocator<'py> = Option<Bound<'py, PyAny>>;

/// A call's name, with its [`Position`] if that name is only a number.
pub struct Name(pub String, pub Option<Position>);

impl Name {
    pub fn numbered(number: u64, position: Position) -> Self {
        Name(format!("call {number}"), Some(position))
    }

    /// That of one of the `count` calls that it becomes. The first keeps the plain name, so that
    /// ranks with other types meet and disagree.
    pub fn matching(&self, index: usize, count: usize) -> Matching {
        let &Name(ref name, position) = self;
        let name = if index == 0 { name.clone() } else { format!("{name}#{index}") };
        Matching::Name(Naming { name, priority: 0, parts: count as u8, position })
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for Name {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if !object.is_instance_of::<PyTuple>() {
            return Ok(Name(object.extract()?, None));
        }
        let (number, thread, site, refusals, is_at_refused_site) = object.extract()?;
        Ok(Name::numbered(number, Position { thread, site, refusals, is_at_refused_site }))
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn rank(&self) -> usize {
        self.0.context().rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.context().size()
    }

    #[getter]
    fn ranks(&self) -> Vec<usize> {
        self.0.context().members.to_vec()
    }

    #[pyo3(signature = (name, tensors, outputs, op, prescale=1.0, postscale=1.0, stream=0, codec=None))]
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
        codec: Codec<'_>,
    ) -> PyResult<Handle> {
        let (how, mut borrower) =
            (How::new(reduction(op, prescale, postscale)?, codec)?, Borrower::new(&name.0, stream));
        let inputs = borrower.take_all(&tensors, outputs.is_none())?;
        if outputs.as_ref().is_some_and(|outputs| outputs.len() != tensors.len()) {
            return refuse("there must be one output for each tensor");
        }
        let outputs = borrower.take_all(&outputs.unwrap_or_default(), true)?;
        let targets = outputs.into_iter().map(Target::Given).chain(repeat_with(|| Target::InPlace));
        self.submit(
            name,
            Collective::new(Kind::Allreduce),
            Some(how),
            borrower,
            inputs.into_iter().zip(targets),
        )
    }

    #[pyo3(signature = (name, tensors, op, prescale=1.0, postscale=1.0, stream=0, allocate=None, codec=None))]
    #[expect(clippy::too_many_arguments, reason = "as above")]
    fn reduce_scatter(
        &self,
        name: Name,
        tensors: Objects<'_>,
        op: i64,
        prescale: f64,
        postscale: f64,
        stream: usize,
        allocate: Allocator<'_>,
        codec: Codec<'_>,
    ) -> PyResult<Handle> {
        let how = How::new(reduction(op, prescale, postscale)?, codec)?;
        self.allocate(name, Kind::ReduceScatter, Some(how), &tensors, None, (stream, allocate))
    }

    #[pyo3(signature = (name, tensors, stream=0, allocate=None))]
    fn allgather(
        &self,
        name: Name,
        tensors: Objects<'_>,
        stream: usize,
        allocate: Allocator<'_>,
    ) -> PyResult<Handle> {
        self.allocate(name, Kind::Allgather, None, &tensors, None, (stream, allocate))
    }

    #[pyo3(signature = (name, tensor, splits, stream=0, allocate=None))]
    fn alltoall(
        &self,
        name: Name,
        tensor: Bound<'_, PyAny>,
        splits: Option<Vec<usize>>,
        stream: usize,
        allocate: Allocator<'_>,
    ) -> PyResult<Handle> {
        self.allocate(name, Kind::Alltoall, None, &[tensor], splits, (stream, allocate))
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
        let operand = (borrower.take(&tensor, true)?, Target::InPlace);
        self.submit(name, Collective::new(Kind::Broadcast).at(root), None, borrower, once(operand))
    }

    fn barrier(&self, name: Name) -> PyResult<Handle> {
        let borrower = Borrower::new(&name.0, 0);
        self.submit(name, Collective::new(Kind::Barrier), None, borrower, empty())
    }

    fn wait_for_gpu(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize_device()).map_err(raise)
    }

    fn uses_nccl(&self) -> bool {
        halay_gpu::route(&self.0, DType::F32, Op::Sum).transport() == "nccl"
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
    /// Submits a call that allocates an output for each of its `tensors`.
    fn allocate(
        &self,
        name: Name,
        kind: Kind,
        how: Option<How>,
        tensors: &[Bound<'_, PyAny>],
        splits: Option<Vec<usize>>,
        (stream, allocate): (usize, Allocator<'_>),
    ) -> PyResult<Handle> {
        let mut borrower = Borrower::new(&name.0, stream);
        let inputs = borrower.take_all(tensors, false)?;
        let target = |input| Target::allocated(input, splits.clone(), allocate.as_ref());
        let targets = inputs.iter().map(target).collect::<PyResult<Vec<_>>>()?;
        self.submit(name, Collective::new(kind), how, borrower, inputs.into_iter().zip(targets))
    }

    fn submit(
        &self,
        name: Name,
        collective: Collective,
        how: Option<How>,
        borrower: Borrower,
        operands: impl Iterator<Item = (Tensor, Target)>,
    ) -> PyResult<Handle> {
        let matching = |index, count| name.matching(index, count);
        let batches = Batch::sort(operands.map(Ok))?;
        Handle::submit(&self.0, (collective, how), batches, borrower, false, matching)
    }
}

pub fn reduction(op: i64, prescale: f64, postscale: f64) -> PyResult<Reduction> {
    match usize::try_from(op).ok().and_then(|op| OPS.get(op)) {
        Some(&op) => Ok(Reduction::new(op).prescale(prescale).postscale(postscale)),
        None => refuse(format!("op is {op}; give one such as Average, Sum or Max")),
    }
}
