//! Recursive doubling: log2 n rounds, in each of which a rank sends all b bytes.
//!
//! Ranks swap what they hold with a partner at distance 1, 2, 4 and so on. Both partners add the
//! same two operands, so both get the same bits. Ranks past the largest power of two hand their
//! data to a stand-in first and get the result from it last, which costs two more rounds.

use super::WHOLE;
use crate::{Operands, Schedule, Source, Step};

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let core = 1 << size.ilog2();
    let extras = size - core;
    if rank >= core {
        let stand_in = rank - core;
        let steps =
            vec![Step::send(stand_in, WHOLE, Source::Input), Step::receive(stand_in, WHOLE)];
        return Schedule::new(1, steps);
    }

    // The contributions that `member` holds once groups of `width` have combined theirs.
    let held = |member: usize, width: usize| {
        width + extras.saturating_sub(member - member % width).min(width)
    };
    let extra = (rank < extras).then_some(rank + core);
    let mut steps = Vec::new();
    steps.extend(extra.map(|extra| Step::reduce(extra, WHOLE, Operands { own: 1, incoming: 1 })));
    steps.extend((0..core.ilog2()).map(|round| {
        let (width, partner) = (1 << round, rank ^ (1 << round));
        let operands = Operands { own: held(rank, width), incoming: held(partner, width) };
        Step::send(partner, WHOLE, Source::holding(operands.own))
            .and_reduce(partner, WHOLE, operands)
    }));
    steps.extend(extra.map(|extra| Step::send(extra, WHOLE, Source::Output)));
    Schedule::new(1, steps)
}
