//! The star: 2·ceil(log8 n) rounds and 2(n-1) messages of b bytes, the fewest possible.
//!
//! Groups of eight ranks send everything to their first, who form groups of eight in turn; the
//! result comes back the same way. The hubs do all the work, so this wins only where ranks share
//! cores, and every round costs each rank a turn on one.

use super::WHOLE;
use crate::{Operands, Schedule, Source, Step};

/// The ranks in a group, its hub included.
pub const GROUP: usize = 8;

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let (mut steps, mut spokes) = (Vec::new(), Vec::new());
    let mut own = 1;
    let mut stride = 1;
    while stride < size {
        let hub = rank - rank % (stride * GROUP);
        if hub != rank {
            steps.push(Step::send(hub, WHOLE, Source::holding(own)));
            steps.push(Step::receive(hub, WHOLE));
            break;
        }
        for spoke in (rank + stride..size).step_by(stride).take(GROUP - 1) {
            let incoming = stride.min(size - spoke);
            steps.push(Step::reduce(spoke, WHOLE, Operands { own, incoming }));
            spokes.push(spoke);
            own += incoming;
        }
        stride *= GROUP;
    }
    // The last spokes have the most ranks waiting behind them.
    steps.extend(spokes.into_iter().rev().map(|spoke| Step::send(spoke, WHOLE, Source::Output)));
    Schedule::new(1, steps)
}
