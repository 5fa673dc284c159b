//! The dissemination barrier: ceil(log2 n) rounds of one token.
//!
//! In round `k` a rank sends its token to the rank 2^k ahead, and then folds in the token of the
//! one 2^k behind. Since the token is data, no round's signal can leave before the round before
//! it was heard.

use super::{WHOLE, doublings};
use crate::{Operands, Schedule, Source, Step};

/// The part of `rank`, out of `size` ranks, in a barrier.
pub fn barrier(rank: usize, size: usize) -> Schedule {
    let steps = (0..doublings(size)).map(|round| {
        let distance = 1 << round;
        let operands = Operands { own: distance, incoming: distance };
        Step::send((rank + distance) % size, WHOLE, Source::holding(distance)).and_reduce(
            (rank + size - distance) % size,
            WHOLE,
            operands,
        )
    });
    Schedule::new(1, steps.collect())
}
