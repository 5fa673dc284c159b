//! Broadcast, down a binomial tree or along a chain.

use super::{WHOLE, doublings};
use crate::{Schedule, Source, Step};

/// The shape that a broadcast takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broadcast {
    /// ceil(log2 n) rounds; the root sends all b bytes in each.
    Binomial,
    /// n-1 rounds, pipelined; no rank sends more than b bytes.
    Chain,
}

/// The part of `rank`, out of `size` ranks, in a broadcast from `root`.
pub fn broadcast(shape: Broadcast, root: usize, rank: usize, size: usize) -> Schedule {
    let node = (rank + size - root) % size;
    let rank_of = |node: usize| (node + root) % size;
    // A node hears from `reach` places behind it, and tells those at each lower power of two ahead.
    let (reach, fan_out) = match shape {
        Broadcast::Chain => (1, 1),
        Broadcast::Binomial if node == 0 => (0, doublings(size)),
        Broadcast::Binomial => (1 << node.trailing_zeros(), node.trailing_zeros() as usize),
    };
    let source = if node == 0 { Source::Input } else { Source::Output };
    let receive = (node != 0).then(|| Step::receive(rank_of(node - reach), WHOLE));
    let children =
        (0..fan_out).rev().map(|level| node + (1 << level)).filter(|&child| child < size);
    let sends = children.map(|child| Step::send(rank_of(child), WHOLE, source));
    Schedule::new(1, receive.into_iter().chain(sends).collect())
}
