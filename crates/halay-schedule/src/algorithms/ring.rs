//! The ring: 2(n-1) rounds, in which a rank sends 2b(n-1)/n bytes in all, to one neighbour.
//!
//! There is a block for each rank. Block `r` starts at rank `r + 1` and goes once around the
//! ring, taking up each contribution, so that rank `r` completes it. It then goes around again.
//! A chunk makes both trips before the next one starts, so it is still in cache for the second.

use crate::{Blocks, Operands, Schedule, Source, Step};

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let behind = |distance: usize| (rank + 2 * size - distance) % size;
    let (next, previous) = ((rank + 1) % size, behind(1));
    let steps = (1..2 * size - 1).map(|round| {
        let send = Step::send(next, Blocks::one(behind(round)), Source::holding(round));
        let arriving = Blocks::one(behind(round + 1));
        if round < size {
            send.and_reduce(previous, arriving, Operands { own: 1, incoming: round })
        } else {
            send.and_receive(previous, arriving)
        }
    });
    Schedule { blocks: size, steps: steps.collect() }
}
