//! Träff's circulant schedule: 2·ceil(log2 n) rounds, in which a rank sends 2b(n-1)/n bytes in
//! all, for any n.
//!
//! There is a block for each rank, and rank `r` calls block `r + i` its slot `i`. Each round folds
//! the upper half of the live slots onto the lower half of another rank's, until slot 0 alone is
//! left, complete. The same rounds, backwards, spread the results.
//!
//! ```text
//! 5 ranks   live slots   0 1 2 | 3 4  -> slots 0 1 of rank r + 3
//!                        0 1 | 2      -> slot 0 of rank r + 2
//!                        0 | 1        -> slot 0 of rank r + 1
//! ```

use crate::{Blocks, Operands, Schedule, Source, Step};

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let (folds, spreads) = halves(rank, size);
    Schedule::new(size, [folds, spreads].concat())
}

/// The first half alone. It writes partial results to the output of other blocks than its own.
pub fn reduce_scatter(rank: usize, size: usize) -> Schedule {
    if size == 1 { Schedule::alone() } else { Schedule::new(size, halves(rank, size).0) }
}

/// The second half alone, which starts from the input.
pub fn allgather(rank: usize, size: usize) -> Schedule {
    let mut steps = halves(rank, size).1;
    if let Some(first) = steps.first_mut().and_then(|step| step.send.as_mut()) {
        first.source = Source::Input;
    }
    // The copy follows the first send, so that it overlaps that transfer and finds it in cache.
    steps.insert(steps.len().min(1), Step::keep(rank, Blocks::one(rank)));
    Schedule::new(size, steps)
}

fn halves(rank: usize, size: usize) -> (Vec<Step>, Vec<Step>) {
    let slots = |first: usize, count: usize| Blocks { first: (rank + first) % size, count };
    let (mut folds, mut spreads) = (Vec::new(), Vec::new());
    // How many contributions each live slot holds. It is the same on every rank.
    let mut held = vec![1; size];
    while held.len() > 1 {
        let kept = held.len().div_ceil(2);
        let (ahead, behind) = ((rank + kept) % size, (rank + size - kept) % size);
        let leaving = held.split_off(kept);
        let operands: Vec<_> =
            held.iter().zip(&leaving).map(|(&own, &incoming)| Operands { own, incoming }).collect();

        // A step has one pair of weights, so slots that hold unlike counts go separately.
        let mut slot = 0;
        for run in operands.chunk_by(|a, b| a == b) {
            folds.push(
                Step::send(ahead, slots(kept + slot, run.len()), Source::holding(run[0].incoming))
                    .and_reduce(behind, slots(slot, run.len()), run[0]),
            );
            slot += run.len();
        }
        spreads.push(
            Step::send(behind, slots(0, leaving.len()), Source::Output)
                .and_receive(ahead, slots(kept, leaving.len())),
        );
        held.iter_mut().zip(leaving).for_each(|(own, incoming)| *own += incoming);
    }
    spreads.reverse();
    (folds, spreads)
}
