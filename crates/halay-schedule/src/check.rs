//! A symbolic checker: it runs all ranks' schedules on sums of names, in place of numbers.
//!
//! Links here hold nothing, so a send finishes only when its receive takes it. A set of schedules
//! that passes cannot deadlock on any real link, and is right both in place and out of place.
//!
//! It also proves that each contribution arrives exactly once, that all ranks sum in the same
//! order, and that a block is free before a copy into it can be sent.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Blocks, Cursor, Pattern, Receive, Schedule, Send, Source};

/// Why a set of schedules is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Flaw {
    #[error("rank {rank} waits for ever")]
    Deadlock { rank: usize },
    #[error("rank {rank} would cut the data otherwise than rank 0")]
    WrongCut { rank: usize },
    #[error("rank {sender} sends other data than rank {receiver} expects")]
    WrongBlocks { sender: usize, receiver: usize },
    #[error("rank {rank} reads an input that was overwritten, or an output that was not written")]
    WrongSource { rank: usize },
    #[error("rank {rank} sends and receives partly overlapping blocks in one step")]
    Overlap { rank: usize },
    #[error("rank {rank} miscounts the contributions in an operand")]
    WrongOperands { rank: usize },
    #[error("rank {rank} ends with the contributions of {held:?} in block {block}")]
    WrongResult { rank: usize, block: usize, held: Vec<usize> },
    #[error(
        "rank {rank} leaves its result in block {block} unwritten, or writes one that it lacks"
    )]
    WrongOutput { rank: usize, block: usize },
    #[error("rank {rank} sums block {block} in an order of its own")]
    WrongOrder { rank: usize, block: usize },
    #[error("a copy into block {block} could reach rank {rank} while it still needs what is there")]
    EarlyCopy { rank: usize, block: usize },
}

/// Proves that `schedules`, one for each rank, do the collective of `goal` on data of `chunks`
/// chunks: each result holds the right contributions once, summed in one order for all ranks and
/// chunks, and no other output is written unless the pattern says that it needs scratch.
pub fn check(schedules: &[Schedule], chunks: usize, goal: Pattern) -> Result<(), Flaw> {
    let cut = |schedule: &Schedule| {
        (schedule.blocks, schedule.blocks_per_step, schedule.joins_every_pair)
    };
    if let Some(rank) = schedules.iter().position(|schedule| cut(schedule) != cut(&schedules[0])) {
        return Err(Flaw::WrongCut { rank });
    }
    let mut sums = Sums::new(schedules.len());
    let mut ranks: Vec<_> = schedules
        .iter()
        .enumerate()
        .map(|(id, schedule)| Rank::new(id, schedule, chunks))
        .collect();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for receiver in 0..ranks.len() {
            moved |=
                ranks[receiver].begin_step()? | deliver(&mut ranks, receiver, goal, &mut sums)?;
        }
    }
    match ranks.iter().find(|rank| rank.outgoing.is_some() || rank.expected.is_some()) {
        Some(stuck) => Err(Flaw::Deadlock { rank: stuck.id }),
        None => ranks.iter().try_for_each(|rank| rank.reached(goal, &ranks, &sums)),
    }
}

/// A symbolic value. Sum `r` is rank `r`'s contribution; two sums are equal only if they add the
/// same operands in the same order, up to swapping the two sides of an addition.
type Sum = usize;

struct Sums {
    /// The ranks whose contributions each sum holds, sorted, repeats included.
    held: Vec<Vec<usize>>,
    known: HashMap<(Sum, Sum), Sum>,
}

impl Sums {
    fn new(size: usize) -> Self {
        Sums { held: (0..size).map(|rank| vec![rank]).collect(), known: HashMap::new() }
    }

    fn add(&mut self, a: Sum, b: Sum) -> Sum {
        *self.known.entry((a.min(b), a.max(b))).or_insert_with(|| {
            let mut held = [self.held[a].as_slice(), &self.held[b]].concat();
            held.sort();
            self.held.push(held);
            self.held.len() - 1
        })
    }
}

/// What a rank has done with a block.
#[derive(Clone, Copy, Default)]
struct History {
    is_written: bool,
    sends: usize,
    is_written_after_send: bool,
}

struct Rank<'a> {
    id: usize,
    schedule: &'a Schedule,
    cursor: Cursor,
    /// By chunk, then block.
    output: Vec<Vec<Option<Sum>>>,
    histories: Vec<Vec<History>>,
    /// A block that could be overwritten too soon.
    early_copy: Option<usize>,
    /// The chunk of the current step, and the halves of it that are still to happen.
    chunk: usize,
    outgoing: Option<(Send, Vec<Sum>)>,
    expected: Option<Receive>,
}

impl<'a> Rank<'a> {
    fn new(id: usize, schedule: &'a Schedule, chunks: usize) -> Self {
        let output = vec![vec![None; schedule.blocks]; chunks];
        let histories = vec![vec![History::default(); schedule.blocks]; chunks];
        let cursor = Cursor::new(chunks);
        Rank {
            id,
            schedule,
            cursor,
            output,
            histories,
            early_copy: None,
            chunk: 0,
            outgoing: None,
            expected: None,
        }
    }

    fn begin_step(&mut self) -> Result<bool, Flaw> {
        if self.outgoing.is_some() || self.expected.is_some() {
            return Ok(false);
        }
        let Some((step, chunk)) = self.cursor.next(self.schedule) else { return Ok(false) };
        let total = self.schedule.blocks;
        if let (Some(send), Some(receive)) = (step.send, step.receive)
            && send.blocks.overlaps(receive.blocks, total)
            && send.blocks != receive.blocks
        {
            return Err(Flaw::Overlap { rank: self.id });
        }
        (self.chunk, self.expected) = (chunk, step.receive);
        let own_copy = step.receive.filter(|receive| receive.peer == self.id).map(|receive| Send {
            peer: self.id,
            blocks: receive.blocks,
            source: Source::Input,
        });
        if let Some(send) = step.send.or(own_copy) {
            let read = |index| self.read(send.blocks.nth(index, total), send.source);
            self.outgoing =
                Some((send, (0..send.blocks.count).map(read).collect::<Result<_, _>>()?));
            for index in 0..send.blocks.count {
                self.histories[chunk][send.blocks.nth(index, total)].sends += 1;
            }
        }
        Ok(true)
    }

    fn read(&self, block: usize, source: Source) -> Result<Sum, Flaw> {
        match (source, self.output[self.chunk][block]) {
            (Source::Input, None) => Ok(self.id),
            (Source::Output, Some(sum)) => Ok(sum),
            _ => Err(Flaw::WrongSource { rank: self.id }),
        }
    }

    fn take_in(
        &mut self,
        receive: Receive,
        message: Vec<Sum>,
        sums: &mut Sums,
    ) -> Result<(), Flaw> {
        for (index, mut sum) in message.into_iter().enumerate() {
            let block = receive.blocks.nth(index, self.schedule.blocks);
            if let Some(operands) = receive.reduce {
                let own = self.read(block, Source::holding(operands.own))?;
                if (sums.held[own].len(), sums.held[sum].len()) != (operands.own, operands.incoming)
                {
                    return Err(Flaw::WrongOperands { rank: self.id });
                }
                sum = sums.add(own, sum);
            }
            let history = &mut self.histories[self.chunk][block];
            // A copy that holds this rank's contribution cannot exist before that has left.
            let is_free = match history.sends {
                0 => !history.is_written,
                1 => !history.is_written_after_send && sums.held[sum].contains(&self.id),
                _ => false,
            };
            if !is_free && receive.reduce.is_none() && receive.peer != self.id {
                self.early_copy = Some(block);
            }
            (history.is_written, history.is_written_after_send) = (true, history.sends > 0);
            self.output[self.chunk][block] = Some(sum);
        }
        Ok(())
    }

    fn reached(&self, goal: Pattern, ranks: &[Rank], sums: &Sums) -> Result<(), Flaw> {
        let (rank, size) = (self.id, ranks.len());
        for (block, &sum) in self.output.iter().flat_map(|blocks| blocks.iter().enumerate()) {
            let held = &sums.held[sum.unwrap_or(rank)];
            let right = match (wanted(goal, rank, block, size), sum) {
                _ if goal == Pattern::Barrier => (0..size).all(|rank| held.contains(&rank)),
                (_, None) if goal == Pattern::Quantised => true,
                (Some(wanted), Some(_)) => held.iter().copied().eq(wanted),
                (None, None) => true,
                (None, Some(_)) if goal.needs_scratch(size) => true,
                _ => return Err(Flaw::WrongOutput { rank, block }),
            };
            if !right {
                return Err(Flaw::WrongResult { rank, block, held: held.clone() });
            }
            let model = if matches!(goal, Pattern::Allreduce(_)) { &ranks[0] } else { self };
            if sum != model.output[0][block] {
                return Err(Flaw::WrongOrder { rank, block });
            }
        }
        self.early_copy.map_or(Ok(()), |block| Err(Flaw::EarlyCopy { rank, block }))
    }
}

/// The ranks whose contributions `rank` must end with in `block`, if it has a result there.
fn wanted(goal: Pattern, rank: usize, block: usize, size: usize) -> Option<Range<usize>> {
    let only = |rank| rank..rank + 1;
    match goal {
        Pattern::Allreduce(_) | Pattern::Barrier => Some(0..size),
        Pattern::Broadcast { root, .. } => (rank != root).then(|| only(root)),
        Pattern::Allgather => Some(only(block)),
        Pattern::Alltoall if block < size => (block == rank).then(|| only(rank)),
        Pattern::Alltoall => (block != size + rank).then(|| only(block - size)),
        Pattern::ReduceScatter(_) => (block == rank).then_some(0..size),
        Pattern::Reduce { root } => (rank == root).then_some(0..size),
        Pattern::Gather { root } => (rank == root).then(|| only(block)),
        Pattern::Scatter { root } => (block == rank).then(|| only(root)),
        // Its arithmetic lies between rounds, so only the transfers that there are can be checked.
        Pattern::Quantised => block.checked_sub(size).map(only),
    }
}

/// Completes `receiver`'s pending receive, if its peer is at the matching send.
fn deliver(
    ranks: &mut [Rank],
    receiver: usize,
    goal: Pattern,
    sums: &mut Sums,
) -> Result<bool, Flaw> {
    let size = ranks.len();
    let (Some(receive), chunk) = (ranks[receiver].expected, ranks[receiver].chunk) else {
        return Ok(false);
    };
    let Some(sender) = ranks.get_mut(receive.peer) else { return Ok(false) };
    let Some((send, message)) = sender.outgoing.take_if(|(send, _)| send.peer == receiver) else {
        return Ok(false);
    };
    let expected = match goal {
        Pattern::Alltoall | Pattern::Quantised if sender.id != receiver => {
            (Blocks::one(receiver), Blocks::one(size + sender.id))
        }
        _ => (receive.blocks, receive.blocks),
    };
    if (send.blocks, receive.blocks) != expected || sender.chunk != chunk {
        return Err(Flaw::WrongBlocks { sender: sender.id, receiver });
    }
    ranks[receiver].expected = None;
    ranks[receiver].take_in(receive, message, sums)?;
    Ok(true)
}
