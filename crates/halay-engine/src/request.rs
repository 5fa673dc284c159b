//! What a rank asks for under a name.

use std::fmt;
use std::sync::Arc;

use halay_core::{DType, Op, RankSet, Reduction};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Position;

/// A tensor's name.
pub type Name = Arc<str>;

/// The kinds of call.
// The order numbers the kinds on the wire: add new ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    Allreduce,
    Broadcast,
    Barrier,
    Allgather,
    Alltoall,
    ReduceScatter,
    Reduce,
    Gather,
    Scatter,
    Send,
    /// The barriers with which a process set begins and ends.
    Form,
    Remove,
    /// That of a message with a tag. One with none is a `Send` at both ends.
    Receive,
}

/// What a call does, whatever its tensors' shapes. Equal operations can be fused.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// The collective.
    pub kind: Kind,
    /// The type of the elements.
    pub dtype: DType,
    /// A plain sum where nothing is reduced.
    pub reduction: Reduction,
    /// 0 where there is none.
    pub root: u16,
    /// Whether ranks may have different numbers of rows, and tell each other first.
    pub uneven: bool,
    /// Whether the tensors are in GPU memory.
    pub on_gpu: bool,
}

/// The shape of each tensor of a call. An uneven call gives 0 for the rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shapes(
    /// For each tensor, its number of dimensions and then those.
    SmallVec<[u64; 4]>,
);

/// All that ranks must agree on about a named call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// What is done.
    pub operation: Operation,
    /// What it is done to.
    pub shapes: Shapes,
    /// Gets the call refused on all ranks.
    pub not_finite: Option<NotFinite>,
    /// How many calls a binding made of one, since its tensors have so many types.
    pub parts: u8,
    /// If its name is only a number. Ranks need not agree on all of it.
    pub position: Option<Box<Position>>,
}

/// The first element of an input that is NaN or infinite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotFinite {
    /// The tensor's place in its group, if it is in one.
    pub member: Option<u32>,
    /// The element's place in the tensor.
    pub element: u64,
    /// Otherwise it is infinite.
    pub is_nan: bool,
}

/// A request with its name.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Entry {
    pub name: Name,
    pub request: Request,
}

/// A request, and the ranks that made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// What was asked for.
    pub request: Request,
    /// Who asked.
    pub ranks: RankSet,
}

impl Kind {
    /// Whether it moves elements as they are.
    pub fn copies(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | Allgather | Alltoall | Gather | Scatter | Send | Receive)
    }

    /// Every kind, in the order of their discriminants.
    pub const ALL: &[Kind] = {
        use Kind::*;
        &[
            Allreduce,
            Broadcast,
            Barrier,
            Allgather,
            Alltoall,
            ReduceScatter,
            Reduce,
            Gather,
            Scatter,
            Send,
            Form,
            Remove,
            Receive,
        ]
    };

    /// The name that messages use.
    pub const fn name(self) -> &'static str {
        match self {
            Kind::Allreduce => "allreduce",
            Kind::Broadcast => "broadcast",
            Kind::Barrier => "barrier",
            Kind::Allgather => "allgather",
            Kind::Alltoall => "alltoall",
            Kind::ReduceScatter => "reduce-scatter",
            Kind::Reduce => "reduce",
            Kind::Gather => "gather",
            Kind::Scatter => "scatter",
            Kind::Send | Kind::Receive => "message",
            Kind::Form => "making a process set",
            Kind::Remove => "removing a process set",
        }
    }

    /// Whether elements are combined.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce)
    }

    /// Whether it can go on without the ranks that have joined.
    pub const fn spares_joined_ranks(self) -> bool {
        matches!(self, Kind::Allreduce | Kind::Barrier)
    }
}

impl Operation {
    /// An even call on the CPU, with no root, which reduces nothing.
    #[inline]
    pub const fn new(kind: Kind, dtype: DType) -> Self {
        let reduction = Reduction::new(Op::Sum);
        Operation { kind, dtype, reduction, root: 0, uneven: false, on_gpu: false }
    }
}

impl Shapes {
    /// Adds a tensor.
    #[inline]
    pub fn push(&mut self, dimensions: impl ExactSizeIterator<Item = usize>) {
        self.0.push(dimensions.len() as u64);
        self.0.extend(dimensions.map(|length| length as u64));
    }

    /// Adds a tensor of one dimension.
    #[inline(always)]
    pub fn push_flat(&mut self, length: usize) {
        self.0.push(1);
        self.0.push(length as u64);
    }

    /// Each tensor's dimensions.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u64]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (&count, after) = rest.split_first()?;
            let shape;
            (shape, rest) = after.split_at_checked(count as usize)?;
            Some(shape)
        })
    }
}

impl Claim {
    /// Adds it to `claims`, in which each request stands once.
    pub(crate) fn add_to(self, claims: &mut Vec<Claim>) {
        match claims.iter_mut().find(|known| known.request == self.request) {
            Some(known) => known.ranks.merge(&self.ranks),
            None => claims.push(self),
        }
    }
}

impl Request {
    /// One with finite inputs and a name of its own.
    pub const fn new(operation: Operation, shapes: Shapes) -> Self {
        Request { operation, shapes, not_finite: None, parts: 1, position: None }
    }

    /// The bytes of each tensor.
    #[inline]
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        let element = self.operation.dtype.size() as u64;
        let size = move |shape: &[u64]| shape.iter().copied().fold(element, u64::saturating_mul);
        self.shapes.iter().map(size)
    }

    /// A bound on the bytes that it takes in a message.
    pub(crate) fn weight(&self) -> usize {
        96 + 10 * self.shapes.0.len()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for NotFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = if self.is_nan { "NaN" } else { "infinity" };
        write!(f, "contributed {value} at element {}", self.element)?;
        self.member.map_or(Ok(()), |member| write!(f, " of the group's tensor {member}"))?;
        f.write_str("; look for the cause on that rank, or unset HALAY_CHECK_FINITE")
    }
}
