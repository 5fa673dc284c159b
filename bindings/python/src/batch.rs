//! A call's tensors as operands, in a batch for each type.

use halay::call::{Allocated, Operand};
use halay::gpu::{self, Raw};
use halay::{DType, Op, Reduction};
use pyo3::prelude::*;

use crate::failure::refuse;
use crate::output::Output;
use crate::tensor::{Kind, Tensor};

/// One tensor of a call, and where its result goes.
pub struct Slot {
    /// Its place among the call's tensors.
    place: usize,
    input: Tensor,
    target: Target,
}

pub enum Target {
    InPlace,
    Given(Tensor),
    /// With the rows for each rank, if the program gave them, and the output in either memory.
    Allocated(Option<Vec<usize>>, Allocated, Option<gpu::Output<Raw>>),
}

/// Tensors of one type, since a named call has one.
pub struct Batch {
    kind: Kind,
    pub slots: Vec<Slot>,
}

impl Target {
    pub fn allocated(splits: Option<Vec<usize>>) -> Self {
        Target::Allocated(splits, Allocated::default(), None)
    }
}

impl Slot {
    pub fn operand(&mut self) -> halay::Result<Operand<'_>> {
        Ok(match &mut self.target {
            Target::InPlace => Operand::in_place(self.input.memory_mut()?),
            Target::Given(output) => Operand::apart(self.input.memory()?, output.memory_mut()?),
            Target::Allocated(splits, on_host, on_gpu) => match self.input.on_gpu() {
                Some(input) => gpu::operands::allocating(input, splits.as_deref(), on_gpu)?,
                None => on_host.operand(self.input.memory()?, splits.as_deref()),
            },
        })
    }

    /// What the call allocated, with the tensor's place.
    pub fn into_output(self) -> Option<(usize, Output)> {
        let Target::Allocated(_, on_host, on_gpu) = self.target else { return None };
        let kind = self.input.layout().kind;
        let output = on_gpu
            .map_or_else(|| Output::on_host(kind, on_host), |on_gpu| Output::on_gpu(kind, on_gpu));
        Some((self.place, output))
    }
}

impl Batch {
    pub fn sort(tensors: impl Iterator<Item = (Tensor, Target)>) -> PyResult<Vec<Batch>> {
        let mut batches = Vec::<Batch>::new();
        for (place, (input, target)) in tensors.enumerate() {
            let (kind, gpu) = (input.layout().kind, input.layout().gpu);
            if batches.first().is_some_and(|first| first.slots[0].input.layout().gpu != gpu) {
                return refuse(
                    "the tensors of one call are on different devices; make a call for each",
                );
            }
            let slot = Slot { place, input, target };
            match batches.iter_mut().find(|batch| batch.kind == kind) {
                Some(batch) => batch.slots.push(slot),
                None => batches.push(Batch { kind, slots: vec![slot] }),
            }
        }
        Ok(batches)
    }

    /// The reduction for this type. A sum of bools is whether any is true, as in NumPy and PyTorch.
    pub fn fit(&self, how: Reduction) -> PyResult<Reduction> {
        let is_scaled = how.scales();
        match (self.kind, how.op) {
            (Kind::Bool, Op::Sum | Op::Max) if !is_scaled => Ok(Op::Max.into()),
            (Kind::Bool, Op::Product | Op::Min) if !is_scaled => Ok(Op::Min.into()),
            (Kind::Bool, op) if op.is_bitwise() && !is_scaled => Ok(how),
            (Kind::Bool, _) => {
                refuse("bools cannot be averaged or scaled; give op=Sum or op=Min, or cast them")
            }
            (Kind::Number(dtype), Op::Adasum) if !dtype.is_float() => refuse(format!(
                "Adasum applies only to floats, and a tensor is {dtype}; give op=Sum"
            )),
            (Kind::Number(dtype), op) if op.is_bitwise() && (dtype.is_float() || is_scaled) => {
                refuse("a bitwise op applies only to integers and bools, with no scaling")
            }
            (Kind::Number(DType::F32 | DType::F16 | DType::BF16), _) => {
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
