//! The algorithms, one to a file. Costs are for `n` ranks and a buffer of `b` bytes.

mod barrier;
mod broadcast;
mod circulant;
mod exchange;
mod ring;
pub(crate) mod star;
mod tree;
mod two_level;

pub use barrier::barrier;
pub use broadcast::{Broadcast, broadcast};
use halay_core::Algorithm;

use crate::{Blocks, Schedule};

/// The only block of an algorithm that does not cut its data.
const WHOLE: Blocks = Blocks::one(0);

/// The part of `rank` in an allreduce. `hosts` has a number for each rank, the same for those that
/// share a host.
pub fn allreduce(algorithm: Algorithm, rank: usize, hosts: &[usize]) -> Schedule {
    let size = hosts.len();
    match algorithm {
        Algorithm::Exchange => exchange::allreduce(rank, size),
        Algorithm::Circulant => circulant::allreduce(rank, size),
        Algorithm::Ring => ring::allreduce(rank, size),
        Algorithm::Tree => tree::allreduce(rank, size),
        Algorithm::Star => star::allreduce(rank, size),
        Algorithm::TwoLevel => two_level::allreduce(rank, hosts),
    }
}

/// `log2(size)`, rounded up.
pub(crate) fn doublings(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}
