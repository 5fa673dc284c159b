//! The algorithms, one to a file. Costs are for `n` ranks and a buffer of `b` bytes.
//!
//! The collectives other than allreduce use these:
//!
//! - allgather: the second half of `circulant`;
//! - reduce-scatter: `pairwise` on up to 8 ranks, because it needs no scratch memory, and otherwise
//!   the first half of `circulant`;
//! - alltoall, gather and scatter: `pairwise`;
//! - broadcast, reduce and barrier: the modules of those names.

mod barrier;
mod broadcast;
mod circulant;
mod exchange;
mod pairwise;
mod reduce;
mod ring;
pub(crate) mod star;
mod tree;
pub(crate) mod two_level;

pub use broadcast::Broadcast;
use halay_core::Algorithm;
use two_level::Hosts;

use crate::quantised::Collectors;
use crate::{Blocks, Schedule};

/// The only block of an algorithm that does not cut its data.
const WHOLE: Blocks = Blocks::one(0);

/// A collective and its algorithm: all that it takes to make each rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Pattern {
    Allreduce(Algorithm),
    Broadcast {
        shape: Broadcast,
        root: usize,
    },
    Barrier,
    Allgather,
    Alltoall,
    ReduceScatter(Scatter),
    Reduce {
        root: usize,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    /// One round of a [quantised](crate::quantised) reduction.
    Quantised,
}

/// The algorithm of a reduce-scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scatter {
    /// A link to every rank, and no scratch memory.
    Pairwise,
    /// A logarithmic number of links and rounds.
    Circulant,
}

impl Pattern {
    /// The part of `rank`. `hosts` has a number for each rank, the same for those that share a host.
    pub fn schedule(self, rank: usize, hosts: &[usize]) -> Schedule {
        let size = hosts.len();
        match self {
            Pattern::Allreduce(_) if size == 1 => Schedule::alone(),
            Pattern::Allreduce(Algorithm::Exchange) => exchange::allreduce(rank, size),
            Pattern::Allreduce(Algorithm::Circulant) => circulant::allreduce(rank, size),
            Pattern::Allreduce(Algorithm::Ring) => ring::allreduce(rank, size),
            Pattern::Allreduce(Algorithm::Tree) => tree::allreduce(rank, size),
            Pattern::Allreduce(Algorithm::Star) => star::allreduce(rank, size),
            Pattern::Allreduce(Algorithm::TwoLevel) => {
                Hosts::new(hosts).allreduce(rank, hosts[rank])
            }
            Pattern::Broadcast { shape, root } => broadcast::broadcast(shape, root, rank, size),
            Pattern::Barrier => barrier::barrier(rank, size),
            Pattern::Allgather => circulant::allgather(rank, size),
            Pattern::Alltoall => pairwise::alltoall(rank, size),
            Pattern::ReduceScatter(Scatter::Pairwise) => pairwise::reduce_scatter(rank, size),
            Pattern::ReduceScatter(Scatter::Circulant) => circulant::reduce_scatter(rank, size),
            Pattern::Reduce { root } => reduce::reduce(root, rank, size),
            Pattern::Gather { root } => pairwise::gather(root, rank, size),
            Pattern::Scatter { root } => pairwise::scatter(root, rank, size),
            Pattern::Quantised => Collectors::new(hosts).schedule(rank),
        }
    }

    /// The part of each rank in turn, for one who simulates or checks them all.
    pub fn schedules(self, hosts: &[usize]) -> impl Iterator<Item = Schedule> {
        let has_levels = self == Pattern::Allreduce(Algorithm::TwoLevel) && hosts.len() > 1;
        let grouped = has_levels.then(|| Hosts::new(hosts));
        (0..hosts.len()).map(move |rank| match &grouped {
            Some(grouped) => grouped.allreduce(rank, hosts[rank]),
            None => self.schedule(rank, hosts),
        })
    }

    /// Whether some of `size` ranks write to parts of an output that hold no result of theirs.
    #[inline]
    pub fn needs_scratch(self, size: usize) -> bool {
        match self {
            Pattern::ReduceScatter(Scatter::Circulant) => true,
            Pattern::Reduce { .. } => size > 3,
            _ => false,
        }
    }
}

/// `log2(size)`, rounded up.
pub(crate) fn doublings(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}
