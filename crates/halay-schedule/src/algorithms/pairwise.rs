//! Each block goes straight to the rank that needs it: n-1 rounds, in which a rank sends b(n-1)/n
//! bytes in all, and nothing is held on the way.
//!
//! In round `d` a rank sends to the one `d` ahead and receives from the one `d` behind, so no rank
//! is ever wanted by two.

use crate::{Blocks, Operands, Schedule, Source, Step};

/// Block `j` is what goes to rank `j`, and block `size + j` is what comes from it. A rank's own
/// block is both.
pub fn alltoall(rank: usize, size: usize) -> Schedule {
    let rounds = rounds(rank, size).map(|(_, ahead, behind)| {
        Step::send(ahead, Blocks::one(ahead), Source::Input)
            .and_receive(behind, Blocks::one(size + behind))
    });
    let steps = rounds.chain([Step::keep(rank, Blocks::one(rank))]);
    Schedule { joins_every_pair: true, ..Schedule::blockwise(2 * size, steps) }
}

/// Rank `r` completes block `r`, and writes no other.
pub fn reduce_scatter(rank: usize, size: usize) -> Schedule {
    let rounds = rounds(rank, size).map(|(own, ahead, behind)| {
        let operands = Operands { own, incoming: 1 };
        Step::send(ahead, Blocks::one(ahead), Source::Input).and_reduce(
            behind,
            Blocks::one(rank),
            operands,
        )
    });
    if size == 1 { Schedule::alone() } else { Schedule::blockwise(size, rounds) }
}

/// Block `r` goes from rank `r` to the root.
pub fn gather(root: usize, rank: usize, size: usize) -> Schedule {
    if rank != root {
        return Schedule::blockwise(size, [Step::send(root, Blocks::one(rank), Source::Input)]);
    }
    let receives = rounds(root, size).map(|(_, _, other)| Step::receive(other, Blocks::one(other)));
    Schedule::blockwise(size, receives.chain([Step::keep(root, Blocks::one(root))]))
}

/// Block `r` goes from the root to rank `r`.
pub fn scatter(root: usize, rank: usize, size: usize) -> Schedule {
    if rank != root {
        return Schedule::blockwise(size, [Step::receive(root, Blocks::one(rank))]);
    }
    let sends = rounds(root, size)
        .map(|(_, other, _)| Step::send(other, Blocks::one(other), Source::Input));
    Schedule::blockwise(size, sends.chain([Step::keep(root, Blocks::one(root))]))
}

/// Each distance, with the ranks that far ahead and behind.
fn rounds(rank: usize, size: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    (1..size).map(move |far| (far, (rank + far) % size, (rank + size - far) % size))
}
