//! What an operation does, as `halay/_plans.py` writes it into a graph.

use std::sync::Arc;

use halay_runtime::call::{Collective, Kind, invalid};
use pyo3::prelude::*;
use serde::Deserialize;

use super::sets::Members;
use crate::allocation::Allocation;
use crate::batch::{Batch, Batches, Target};
use crate::compression::{How, Residual};
use crate::failure::{raise, refuse};
use crate::group::reduction;
use crate::tensor::Tensor;

/// Saved graphs hold plans.
const VERSION: u32 = 1;

#[derive(Deserialize)]
pub struct Plan {
    operation: String,
    name: Option<String>,
    /// Those of its process set, unless that is the global one.
    pub ranks: Option<Vec<usize>>,
    op: i64,
    /// As text, which keeps every bit.
    scales: [String; 2],
    root_rank: i64,
    compression: Option<String>,
    residuals: Vec<u64>,
    pub has_splits: bool,
    /// How many calls its graph had refused when it was added.
    pub refusals: i64,
    pub is_eager: bool,
    /// The one in which JAX traced it.
    pub thread: u64,
}

/// The tensors of one run of an operation. Each input has an output of its type.
pub trait Frame: Send + Sync + 'static {
    fn count(&self) -> usize;

    fn input(&self, index: usize) -> halay::Result<Tensor>;

    /// Any thread may ask.
    fn output(&self, index: usize, shape: &[usize]) -> halay::Result<Tensor>;

    fn for_allreduce(&self, index: usize) -> halay::Result<(Tensor, Target)>;

    fn for_broadcast(&self, index: usize, is_root: bool) -> halay::Result<(Tensor, Target)>;
}

/// A plan with its tensors, ready to be submitted.
pub struct Prepared {
    pub collective: Collective,
    pub how: Option<How>,
    pub batches: Batches,
}

impl Plan {
    pub fn parse(text: &[u8]) -> halay::Result<Plan> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |why| invalid(format!("the graph's call is damaged: {why}; save it again"));
        match serde_json::from_slice(text).map_err(damaged)? {
            Versioned { version: VERSION } => serde_json::from_slice(text).map_err(damaged),
            Versioned { version } => Err(invalid(format!(
                "the graph's call has version {version}, and this Halay reads {VERSION}; upgrade it"
            ))),
        }
    }

    /// The name by which ranks match it, if it has one. `number` sets apart its uses in one run.
    pub fn full_name(&self, number: i64) -> Option<String> {
        let (operation, name) = (&self.operation, self.name.as_ref()?);
        Some(match number {
            0 => format!("{operation}.{name}"),
            _ => format!("{operation}.{name}~{number}"),
        })
    }

    pub fn prepare(
        &self,
        members: &Members,
        frame: &Arc<impl Frame>,
        splits: Option<Vec<usize>>,
    ) -> PyResult<Prepared> {
        let kind = match &*self.operation {
            "allreduce" => Kind::Allreduce,
            "broadcast" => Kind::Broadcast,
            "allgather" => Kind::Allgather,
            "alltoall" => Kind::Alltoall,
            "reducescatter" => Kind::ReduceScatter,
            other => return refuse(format!("there is no collective {other:?}")),
        };
        let root = if kind == Kind::Broadcast { members.root(self.root_rank)? } else { 0 };
        let how = kind.reduces().then(|| self.how()).transpose()?;
        let operand = |index| match kind {
            Kind::Allreduce => frame.for_allreduce(index),
            Kind::Broadcast => frame.for_broadcast(index, members.set.context().rank == root),
            _ => {
                let (input, frame) = (frame.input(index)?, frame.clone());
                if input.layout().shape.is_empty() {
                    let lack = "works on rows, and a scalar has none; reshape it to [1]";
                    return Err(invalid(format!("{} {lack}", self.operation)));
                }
                let output = Allocation::new(move |index, shape| frame.output(index, shape));
                Ok((input, Target::AllocatedByFramework(splits.clone(), output)))
            }
        };
        let batches = Batch::sort((0..frame.count()).map(|index| operand(index).map_err(raise)))?;
        Ok(Prepared { collective: Collective::new(kind).at(root), how, batches })
    }

    fn how(&self) -> PyResult<How> {
        let [before, after] = self.scales.each_ref().map(|text| text.parse().unwrap_or(f64::NAN));
        // Another process has none of them, and uses those of the call's name.
        let residuals = self.residuals.iter().map(|&number| Residual::find(number));
        let residuals = residuals.collect::<Option<_>>().unwrap_or_default();
        How::named(reduction(self.op, before, after)?, self.compression.as_deref(), residuals)
    }
}
