//! A symbolic checker: it runs all ranks' schedules on sums of names, in place of numbers.
//!
//! Links here hold nothing, so a send finishes only when its receive takes it. A set of schedules
//! that passes cannot deadlock on any real link, and is right both in place and out of place.

use std::collections::HashMap;

use crate::{Cursor, Receive, Schedule, Send, Source};

/// What a set of schedules should achieve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Every rank holds each contribution exactly once, summed in an order that is the same on all
    /// ranks and for all chunks of a block.
    Allreduce,
    /// Every rank holds this root's data.
    Broadcast(usize),
    /// Every rank has heard from every other, directly or not.
    Barrier,
}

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
    #[error("rank {rank} sums block {block} in an order of its own")]
    WrongOrder { rank: usize, block: usize },
}

/// Proves that `schedules`, one for each rank, reach `goal` on data of `chunks` chunks.
pub fn check(schedules: &[Schedule], chunks: usize, goal: Goal) -> Result<(), Flaw> {
    let cut = |schedule: &Schedule| (schedule.blocks, schedule.blocks_per_step);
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
            moved |= ranks[receiver].begin_step()? | deliver(&mut ranks, receiver, &mut sums)?;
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

struct Rank<'a> {
    id: usize,
    schedule: &'a Schedule,
    cursor: Cursor,
    /// By chunk, then block.
    output: Vec<Vec<Option<Sum>>>,
    /// The chunk of the current step, and the halves of it that are still to happen.
    chunk: usize,
    outgoing: Option<(Send, Vec<Sum>)>,
    expected: Option<Receive>,
}

impl<'a> Rank<'a> {
    fn new(id: usize, schedule: &'a Schedule, chunks: usize) -> Self {
        let output = vec![vec![None; schedule.blocks]; chunks];
        let cursor = Cursor::new(chunks);
        Rank { id, schedule, cursor, output, chunk: 0, outgoing: None, expected: None }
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
        if let Some(send) = step.send {
            let read = |index| self.read(send.blocks.nth(index, total), send.source);
            self.outgoing =
                Some((send, (0..send.blocks.count).map(read).collect::<Result<_, _>>()?));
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
            self.output[self.chunk][block] = Some(sum);
        }
        Ok(())
    }

    fn reached(&self, goal: Goal, ranks: &[Rank], sums: &Sums) -> Result<(), Flaw> {
        let size = ranks.len();
        for (block, &sum) in self.output.iter().flat_map(|blocks| blocks.iter().enumerate()) {
            let held = &sums.held[sum.unwrap_or(self.id)];
            let right = match goal {
                Goal::Allreduce => held.iter().copied().eq(0..size),
                Goal::Broadcast(root) => *held == [root],
                Goal::Barrier => (0..size).all(|rank| held.contains(&rank)),
            };
            if !right {
                return Err(Flaw::WrongResult { rank: self.id, block, held: held.clone() });
            }
            if goal == Goal::Allreduce && sum != ranks[0].output[0][block] {
                return Err(Flaw::WrongOrder { rank: self.id, block });
            }
        }
        Ok(())
    }
}

/// Completes `receiver`'s pending receive, if its peer is at the matching send.
fn deliver(ranks: &mut [Rank], receiver: usize, sums: &mut Sums) -> Result<bool, Flaw> {
    let (Some(receive), chunk) = (ranks[receiver].expected, ranks[receiver].chunk) else {
        return Ok(false);
    };
    let Some(sender) = ranks.get_mut(receive.peer) else { return Ok(false) };
    let Some((send, message)) = sender.outgoing.take_if(|(send, _)| send.peer == receiver) else {
        return Ok(false);
    };
    if (send.blocks, sender.chunk) != (receive.blocks, chunk) {
        return Err(Flaw::WrongBlocks { sender: sender.id, receiver });
    }
    ranks[receiver].expected = None;
    ranks[receiver].take_in(receive, message, sums)?;
    Ok(true)
}
