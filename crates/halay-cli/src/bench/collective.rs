//! The collectives that can be swept, and what nccl-tests mean by the size and bandwidth of each.

use halay::{DType, Op, Reduction, World};
use halay_core::with_element;

use super::exchanges::Exchange;
use super::gpu::Mirrored;
use super::reductions::{Allreduce, Reduce, ReduceScatter};
use super::types::WireType;
use crate::failure::Failure;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Allreduce,
    Broadcast,
    Allgather,
    Alltoall,
    ReduceScatter,
    Reduce,
    Gather,
    Scatter,
    Sendrecv,
    Barrier,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    InPlace,
    OutOfPlace,
}

/// A collective with all of its arguments but the buffers.
#[derive(Clone, Copy)]
pub struct Collective {
    pub kind: Kind,
    pub dtype: DType,
    /// Ignored unless the kind reduces.
    pub op: Op,
    /// Ignored unless the kind has one.
    pub root: usize,
    pub ranks: usize,
    /// Whether an allreduce's buffers come from `World::alloc`.
    pub is_shared: bool,
    pub compress: Option<WireType>,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::Allreduce => "allreduce",
            Kind::Broadcast => "broadcast",
            Kind::Allgather => "allgather",
            Kind::Alltoall => "alltoall",
            Kind::ReduceScatter => "reduce-scatter",
            Kind::Reduce => "reduce",
            Kind::Gather => "gather",
            Kind::Scatter => "scatter",
            Kind::Sendrecv => "sendrecv",
            Kind::Barrier => "barrier",
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter)
    }

    /// Whether a size covers one piece for each rank.
    pub fn has_pieces(self) -> bool {
        use Kind::*;
        matches!(self, Allgather | Alltoall | ReduceScatter | Gather | Scatter)
    }

    /// The form that is always measured. Only an allreduce has the other as well.
    pub fn placement(self) -> Placement {
        use Kind::*;
        match self {
            Allreduce | Broadcast | Allgather | Reduce | Barrier => Placement::InPlace,
            _ => Placement::OutOfPlace,
        }
    }
}

impl Collective {
    pub fn f32_sum(kind: Kind, ranks: usize) -> Self {
        Collective {
            kind,
            dtype: DType::F32,
            op: Op::Sum,
            root: 0,
            ranks,
            is_shared: false,
            compress: None,
        }
    }

    pub fn reduction(&self) -> Reduction {
        WireType::applied(self.compress, self.op)
    }

    /// The elements in one piece of a buffer of `size` bytes: at least one.
    pub fn count(&self, size: u64) -> usize {
        (usize::try_from(size).unwrap_or(usize::MAX) / self.bytes(1)).max(1)
    }

    /// The size of a call with `count` elements in each piece.
    pub fn bytes(&self, count: usize) -> usize {
        count * self.dtype.size() * if self.kind.has_pieces() { self.ranks } else { 1 }
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.kind {
            Kind::Allreduce => 2.0 * others,
            kind if kind.has_pieces() => others,
            _ => self.ranks.min(2) as f64 - 1.0,
        }
    }

    /// The memory that the average rank of a host needs, as a multiple of the size.
    pub fn footprint(&self, placement: Placement, local_ranks: usize) -> f64 {
        let piece = 1.0 / self.ranks as f64;
        match self.kind {
            // An allgather keeps its own piece apart too, to check against.
            Kind::Allgather | Kind::ReduceScatter => 1.0 + piece,
            _ if placement == Placement::InPlace => 1.0,
            Kind::Gather | Kind::Scatter => 1.0 / local_ranks as f64 + piece,
            _ => 2.0,
        }
    }

    /// The type, operation and root, as far as they apply.
    pub fn label(&self) -> String {
        let op = self.kind.reduces().then(|| format!(" {}", self.op));
        let root = self.kind.has_root().then(|| format!(", root {}", self.root));
        let wire = self.compress.map(|wire| format!(" as {}", wire.name()));
        format!("{}{}", self.dtype, String::from_iter([op, root, wire].into_iter().flatten()))
    }

    pub fn workload(
        &self,
        world: &World,
        count: usize,
        placement: Placement,
    ) -> Result<Box<dyn Mirrored>, Failure> {
        let rank = world.rank();
        Ok(match (self.kind, self.dtype.size()) {
            (Kind::Allreduce, _) => {
                with_element!(self.dtype, T => Box::new(Allreduce::<T>::new(self, world, count, placement)?))
            }
            (Kind::Reduce, _) => {
                with_element!(self.dtype, T => Box::new(Reduce::<T>::new(self, rank, count)?))
            }
            (Kind::ReduceScatter, _) => {
                with_element!(self.dtype, T => Box::new(ReduceScatter::<T>::new(self, rank, count)?))
            }
            // Elements that are only moved differ in nothing but width, and each type is slow to
            // compile.
            (_, 1) => Box::new(Exchange::<u8>::new(self, rank, count)?),
            (_, 2) => Box::new(Exchange::<u16>::new(self, rank, count)?),
            (_, 4) => Box::new(Exchange::<u32>::new(self, rank, count)?),
            _ => Box::new(Exchange::<u64>::new(self, rank, count)?),
        })
    }
}
