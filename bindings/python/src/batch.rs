//! A call's tensors as operands, in a batch for each type.

use halay::gpu::Raw;
use halay::{DType, Error, ErrorKind, Op, Reduction};
use halay_runtime::call::{Allocated, Kind, Operand, check_reduction};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::allocation::Allocation;
use crate::failure::{raise, refuse};
use crate::output::Output;
use crate::tensor::{ElementType, Layout, Tensor};

/// One tensor of a call, and where its result goes.
pub struct Slot {
    /// Its place among the call's tensors.
    pub place: usize,
    input: Tensor,
    target: Target,
}

pub type Slots = SmallVec<[Slot; 1]>;
pub type Batches = SmallVec<[Batch; 1]>;

pub enum Target {
    Nothing,
    InPlace,
    /// It is a receive's buffer. This becomes the sender. On a GPU, the receive's input is empty.
    FromAny(usize, Option<Box<Raw>>),
    Given(Tensor),
    /// With the rows for each rank where this one deals them out, and those that must come from each.
    Uneven(Option<Vec<usize>>, Option<Vec<usize>>, Tensor),
    /// With the rows for each rank, if the program gave them, and the output.
    Allocated(Option<Vec<usize>>, Box<Allocated>),
    AllocatedByFramework(Option<Vec<usize>>, Box<Allocation>),
}

/// Tensors of one type, since a call has one.
#[derive(Default)]
pub struct Batch {
    pub slots: Slots,
}

impl Target {
    /// For an `input` on a GPU, the framework must `allocate`.
    pub fn allocated(
        input: &Tensor,
        splits: Option<Vec<usize>>,
        allocate: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        match (input.on_gpu(), allocate) {
            (None, _) => Ok(Target::Allocated(splits, Box::default())),
            (Some(raw), Some(allocate)) => {
                let allocation = Allocation::by_python(allocate.clone().unbind(), raw.stream());
                Ok(Target::AllocatedByFramework(splits, allocation))
            }
            (Some(_), None) => refuse("the tensor is on a GPU; use its framework's module"),
        }
    }
}

impl Slot {
    pub fn operand(&mut self) -> halay::Result<Operand<'_>> {
        Ok(match &mut self.target {
            Target::InPlace => Operand::in_place(self.input.memory_mut()?),
            Target::Given(output) => Operand::apart(self.input.memory()?, output.memory_mut()?),
            Target::Nothing => Operand::read(self.input.memory()?),
            Target::FromAny(from, None) => {
                Operand::receiving(self.input.memory_mut()?, |rank| *from = rank)
            }
            Target::FromAny(from, Some(empty)) => {
                let output = self.input.memory_mut()?;
                Operand::allocating(halay_gpu::operands::memory(empty)?, None, |_, senders| {
                    *from = senders.first().copied().unwrap_or_default();
                    Ok(output)
                })
            }
            Target::Uneven(splits, expected, output) => {
                let (expected, output) = (expected.as_deref(), output.memory_mut()?);
                Operand::allocating(self.input.memory()?, splits.as_deref(), move |_, rows| {
                    expected.map_or(Ok(()), |expected| check_rows(expected, &rows)).map(|()| output)
                })
            }
            Target::Allocated(splits, output) => {
                output.operand(self.input.memory()?, splits.as_deref())
            }
            Target::AllocatedByFramework(splits, output) => {
                output.operand((self.place, self.input.memory()?), splits.as_deref())
            }
        })
    }

    /// What the call allocated, with the tensor's place.
    pub fn into_output(self) -> Option<(usize, Output)> {
        let only_rows = |rows| {
            let mut nothing = Allocated::default();
            nothing.rows = rows;
            nothing
        };
        let allocated = match self.target {
            Target::Allocated(_, output) => *output,
            Target::AllocatedByFramework(_, output) => only_rows(output.rows),
            Target::FromAny(from, _) => only_rows(vec![from]),
            _ => return None,
        };
        Some((self.place, Output::new(self.input.layout().element_type, allocated)))
    }
}

impl Batch {
    pub fn sort(tensors: impl Iterator<Item = PyResult<(Tensor, Target)>>) -> PyResult<Batches> {
        let mut batches = Batches::new();
        for (place, tensor) in tensors.enumerate() {
            let (input, target) = tensor?;
            let &Layout { element_type, gpu, .. } = input.layout();
            if batches.first().is_some_and(|first| first.slots[0].input.layout().gpu != gpu) {
                return refuse(
                    "the tensors of one call are on different devices; make a call for each",
                );
            }
            let known = batches.iter().position(|batch| batch.element_type() == Some(element_type));
            let index = known.unwrap_or(batches.len());
            batches.extend(known.is_none().then(Batch::default));
            batches[index].slots.push(Slot { place, input, target });
        }
        Ok(batches)
    }

    fn element_type(&self) -> Option<ElementType> {
        Some(self.slots.first()?.input.layout().element_type)
    }

    /// The reduction for this type. A sum of bools is whether any is true, as in NumPy and PyTorch.
    pub fn fit(&self, how: Reduction) -> PyResult<Reduction> {
        let is_scaled = how.scales();
        let Some(element_type) = self.element_type() else { return Ok(how) };
        match (element_type, how.op) {
            (ElementType::Bool, Op::Sum | Op::Max) if !is_scaled => Ok(Op::Max.into()),
            (ElementType::Bool, Op::Product | Op::Min) if !is_scaled => Ok(Op::Min.into()),
            (ElementType::Bool, op) if op.is_bitwise() && !is_scaled => Ok(how),
            (ElementType::Bool, _) => {
                refuse("bools cannot be averaged or scaled; give op=Sum or op=Min, or cast them")
            }
            (ElementType::Number(dtype), _)
                if let Err(why) = check_reduction(Kind::Allreduce, dtype, how) =>
            {
                Err(raise(why))
            }
            (ElementType::Number(DType::F32 | DType::F16 | DType::BF16), _) => {
                Ok(how.prescale(in_single(how.prescale)).postscale(in_single(how.postscale)))
            }
            _ => Ok(how),
        }
    }
}

/// Frameworks and Horovod round a factor before they multiply, and scripts compare the bits.
fn in_single(factor: f64) -> f64 {
    let rounded = factor as f32;
    if rounded.is_normal() { rounded.into() } else { factor }
}

fn check_rows(expected: &[usize], found: &[usize]) -> halay::Result<()> {
    if expected == found {
        return Ok(());
    }
    let message =
        format!("its output is for {expected:?} elements from the ranks, and they sent {found:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
}
