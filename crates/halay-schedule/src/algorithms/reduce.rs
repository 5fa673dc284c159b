//! Reduction up a binomial tree: ceil(log2 n) rounds, in which a rank sends b bytes once.

use super::{WHOLE, doublings};
use crate::{Operands, Schedule, Source, Step};

/// On four ranks or more, some besides the root write partial results to their output.
pub fn reduce(root: usize, rank: usize, size: usize) -> Schedule {
    if size == 1 {
        return Schedule::alone();
    }
    let node = (rank + size - root) % size;
    let rank_of = |node: usize| (node + root) % size;
    let levels = if node == 0 { doublings(size) } else { node.trailing_zeros() as usize };
    let (mut steps, mut own) = (Vec::new(), 1);
    for reach in (0..levels).map(|level| 1 << level).take_while(|reach| node + reach < size) {
        let incoming = reach.min(size - node - reach);
        steps.push(Step::reduce(rank_of(node + reach), WHOLE, Operands { own, incoming }));
        own += incoming;
    }
    if node != 0 {
        steps.push(Step::send(rank_of(node - (1 << levels)), WHOLE, Source::holding(own)));
    }
    Schedule::new(1, steps)
}
