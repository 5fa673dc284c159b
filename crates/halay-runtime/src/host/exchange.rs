//! The collectives that move rows without combining them: allgather, alltoall, gather and scatter.
//!
//! An uneven one first runs as an even one on its row counts, and then allocates its outputs.

use std::ops::Range;

use halay_core::{DType, Op, Region};
use halay_engine::{Kind, Operation};
use halay_schedule::Pattern;
use halay_transport::{Fault, Piece, Progress};

use super::rounds::Rounds;
use crate::call::{Tensor, out_of_memory};
use crate::context::Context;

#[derive(Default)]
pub struct Exchange {
    /// Row counts, by rank and then by tensor. A gather sends one rank's worth, and a scatter
    /// receives that.
    outgoing: Vec<u64>,
    incoming: Vec<u64>,
}

impl Exchange {
    #[inline]
    pub fn start_even(
        context: &Context,
        rounds: &mut Rounds,
        operation: &Operation,
        tensors: &[Tensor],
    ) {
        let nth = |tensor: usize, rank| nth_of(tensors[tensor].bytes(), rank);
        // A gather's input is one piece, unless it is in place.
        let is_one_piece = |tensor: &Tensor| tensor.region.input_bytes() == tensor.bytes();
        let sent = |tensor: usize, rank| {
            nth(tensor, if is_one_piece(&tensors[tensor]) { 0 } else { rank })
        };
        start(context, rounds, pattern(operation), tensors.len(), sent, nth);
    }

    pub fn start_counting(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        operation: &Operation,
        tensors: &[Tensor],
    ) {
        let pattern = pattern(operation);
        self.outgoing.clear();
        if gathers(pattern) {
            self.outgoing.extend(tensors.iter().map(|tensor| tensor.rows as u64));
        } else {
            for rank in 0..context.size() {
                self.outgoing
                    .extend(tensors.iter().map(|tensor| tensor.split(rank).unwrap_or(0) as u64));
            }
        }
        self.incoming.clear();
        self.incoming.resize(context.size() * tensors.len(), 0);
        let nth = |_, rank| nth_of(size_of::<u64>() * tensors.len(), rank);
        let sent = |_, rank| nth(0, if gathers(pattern) { 0 } else { rank });
        start(context, rounds, pattern, 1, sent, nth);
    }

    pub fn advance_counting(&mut self, rounds: &mut Rounds) -> Result<Progress, Fault> {
        rounds.advance(&mut [Region::apart(&self.outgoing, &mut self.incoming)])
    }

    /// Follows the counting.
    pub fn start_uneven(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        operation: &Operation,
        tensors: &mut [Tensor],
    ) -> Result<(), Fault> {
        let (pattern, count, rank) = (pattern(operation), tensors.len(), context.rank);
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for (index, tensor) in tensors.iter_mut().enumerate() {
            let Some(uneven) = &mut tensor.uneven else { continue };
            let rows = self.incoming[index..].iter().step_by(count).map(|&rows| rows as usize);
            let mut rows: Vec<_> = rows.collect();
            let mut splits = std::mem::take(&mut uneven.splits);
            match pattern {
                // Away from the root, a schedule touches only this rank's own block.
                Pattern::Gather { .. } | Pattern::Allgather => {
                    rows[rank] = tensor.rows;
                    splits = vec![0; context.size()];
                }
                Pattern::Scatter { root } if root != rank => {
                    splits = vec![0; context.size()];
                    splits[rank] = rows[0];
                }
                _ => {}
            }
            sent.push(offsets(&splits, tensor.row_bytes)?);
            let ends = offsets(&rows, tensor.row_bytes)?;
            if !matches!(pattern, Pattern::Gather { root } if root != rank) {
                let total = rows.iter().copied().fold(0, usize::saturating_add);
                tensor.allocate(total, rows).map_err(Fault::Own)?;
            }
            received.push(ends);
        }
        let sent = |tensor: usize, rank: usize| sent[tensor][rank]..sent[tensor][rank + 1];
        let received =
            |tensor: usize, rank: usize| received[tensor][rank]..received[tensor][rank + 1];
        start(context, rounds, pattern, count, sent, received);
        Ok(())
    }
}

/// `sent` and `received` give the bytes of a tensor's input that go to a rank, and those of its
/// output that come from one. A gather needs of the first only where its own piece starts,
/// and a scatter does not need the second.
#[inline]
pub fn start(
    context: &Context,
    rounds: &mut Rounds,
    pattern: Pattern,
    tensors: usize,
    sent: impl Fn(usize, usize) -> Range<usize>,
    received: impl Fn(usize, usize) -> Range<usize>,
) {
    let (rank, size) = (context.rank, context.size());
    rounds.plan(context, pattern);
    rounds.start(DType::U8, Op::Max, tensors, |tensor, block| match pattern {
        Pattern::Scatter { .. } => Piece { output: 0, ..Piece::at(tensor, sent(tensor, block)) },
        Pattern::Alltoall if block < size => Piece {
            output: received(tensor, block).start,
            ..Piece::at(tensor, sent(tensor, block))
        },
        Pattern::Alltoall => Piece::at(tensor, received(tensor, block - size)),
        _ if block == rank => {
            Piece { input: sent(tensor, rank).start, ..Piece::at(tensor, received(tensor, block)) }
        }
        _ => Piece::at(tensor, received(tensor, block)),
    });
}

#[inline]
pub fn nth_of(bytes: usize, place: usize) -> Range<usize> {
    place * bytes..(place + 1) * bytes
}

#[inline]
fn pattern(operation: &Operation) -> Pattern {
    let root = operation.root.into();
    match operation.kind {
        Kind::Allgather => Pattern::Allgather,
        Kind::Alltoall => Pattern::Alltoall,
        Kind::Gather => Pattern::Gather { root },
        // An uneven message is a scatter that leaves the sender nothing.
        _ => Pattern::Scatter { root },
    }
}

fn gathers(pattern: Pattern) -> bool {
    matches!(pattern, Pattern::Allgather | Pattern::Gather { .. })
}

/// Where each run of rows starts, and where the last one ends.
fn offsets(rows: &[usize], row_bytes: usize) -> Result<Vec<usize>, Fault> {
    let mut offsets = vec![0usize];
    for (index, rows) in rows.iter().enumerate() {
        let end = rows.checked_mul(row_bytes).and_then(|bytes| bytes.checked_add(offsets[index]));
        offsets.push(end.ok_or_else(|| Fault::Own(out_of_memory("over 2^64")))?);
    }
    Ok(offsets)
}
