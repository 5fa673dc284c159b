//! What a schedule is, and how it unrolls over chunks.

/// One rank's part in an algorithm.
///
/// A schedule must be right when each step finishes before the next begins and no link buffers
/// anything. The executor is then free to overlap steps that touch different data. It must also be
/// right if what a rank only copies is written to its output as soon as the peer sends it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How many blocks each tensor is cut into.
    pub blocks: usize,
    /// How many blocks to reckon with in one step, when sizing a chunk. The same on every rank.
    pub blocks_per_step: usize,
    /// Whether each chunk uses a link between every two ranks.
    pub joins_every_pair: bool,
    /// Whether this rank's steps all move single blocks, with no lag.
    pub is_plain: bool,
    /// What happens to each chunk.
    pub steps: Vec<Step>,
}

/// A send and a receive that proceed at the same time.
///
/// Their blocks are either apart or the very same. If they are the same, what is sent is the data
/// from before the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// What goes out.
    pub send: Option<Send>,
    /// What comes in.
    pub receive: Option<Receive>,
    /// How many chunks this step runs behind the first, which keeps a pipeline full.
    pub lag: usize,
}

/// The outgoing half of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Send {
    /// The receiver.
    pub peer: usize,
    /// The blocks whose current chunk is sent.
    pub blocks: Blocks,
    /// Where they are read.
    pub source: Source,
}

/// The incoming half of a step. It writes the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive {
    /// The sender. A rank that names itself copies its own input, and uses no link.
    pub peer: usize,
    /// The blocks whose current chunk arrives.
    pub blocks: Blocks,
    /// Combine it with what this rank holds; with `None`, replace that.
    pub reduce: Option<Operands>,
}

/// How many ranks' contributions each side of a reduction holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operands {
    /// On this rank.
    pub own: usize,
    /// In the message.
    pub incoming: usize,
}

/// Which of a call's two buffers holds the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The caller's own contribution, not yet combined with anything.
    Input,
    /// What an earlier step received.
    Output,
}

/// A run of blocks, which may wrap around from the last block to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// The first block.
    pub first: usize,
    /// The number of blocks.
    pub count: usize,
}

/// A place in a schedule unrolled over some number of chunks.
///
/// Tick `t` runs every step once, on chunk `t - lag`, passing over those with no such chunk.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    chunks: usize,
    /// Raised as lagging steps are met, so that starting needs no pass over the steps.
    ticks: usize,
    tick: usize,
    index: usize,
}

impl Schedule {
    /// Whether this rank only copies what it receives, and never reads it again.
    pub fn only_stores(&self) -> bool {
        let mut from_first_receive = self.steps.iter().skip_while(|step| step.receive.is_none());
        let reads_output = |step: &Step| step.send.is_some_and(|it| it.source == Source::Output);
        !from_first_receive.clone().skip(1).any(reads_output)
            && from_first_receive.all(|step| step.receive.is_none_or(|it| it.reduce.is_none()))
    }

    /// What a single rank does in place of any reduction.
    pub(crate) fn alone() -> Self {
        Schedule::new(1, vec![Step::keep(0, Blocks::one(0))])
    }

    /// For an algorithm in which some ranks send nothing, and none more than a block at a time.
    pub(crate) fn blockwise(blocks: usize, steps: impl IntoIterator<Item = Step>) -> Self {
        Schedule { blocks_per_step: 1, ..Schedule::new(blocks, steps.into_iter().collect()) }
    }

    pub(crate) fn new(blocks: usize, steps: Vec<Step>) -> Self {
        let widths = steps.iter().filter_map(|step| step.send).map(|send| send.blocks.count);
        let blocks_per_step = widths.max().unwrap_or(1);
        let is_plain = blocks_per_step == 1
            && steps.iter().all(|step| {
                step.lag == 0 && step.receive.is_none_or(|receive| receive.blocks.count == 1)
            });
        Schedule { blocks, blocks_per_step, joins_every_pair: false, is_plain, steps }
    }
}

impl Step {
    pub(crate) fn send(peer: usize, blocks: Blocks, source: Source) -> Self {
        Step { send: Some(Send { peer, blocks, source }), ..Step::default() }
    }

    pub(crate) fn and_receive(self, peer: usize, blocks: Blocks) -> Self {
        Step { receive: Some(Receive { peer, blocks, reduce: None }), ..self }
    }

    pub(crate) fn and_reduce(self, peer: usize, blocks: Blocks, operands: Operands) -> Self {
        Step { receive: Some(Receive { peer, blocks, reduce: Some(operands) }), ..self }
    }

    pub(crate) fn receive(peer: usize, blocks: Blocks) -> Self {
        Step::default().and_receive(peer, blocks)
    }

    /// Copies the input of `rank` itself to its output.
    pub(crate) fn keep(rank: usize, blocks: Blocks) -> Self {
        Step::receive(rank, blocks)
    }

    pub(crate) fn reduce(peer: usize, blocks: Blocks, operands: Operands) -> Self {
        Step::default().and_reduce(peer, blocks, operands)
    }
}

impl Source {
    /// Where a partial result lies that holds the contributions of `ranks` ranks.
    #[inline]
    pub fn holding(ranks: usize) -> Self {
        if ranks == 1 { Source::Input } else { Source::Output }
    }
}

impl Blocks {
    /// A single block.
    pub const fn one(first: usize) -> Self {
        Blocks { first, count: 1 }
    }

    /// The `index`th block of the run, out of `total` blocks.
    #[inline]
    pub fn nth(self, index: usize, total: usize) -> usize {
        let block = self.first + index;
        if block >= total { block - total } else { block }
    }

    /// Whether the two runs have a block in common, out of `total` blocks.
    #[inline]
    pub fn overlaps(self, other: Blocks, total: usize) -> bool {
        let (low, high) = if self.first <= other.first { (self, other) } else { (other, self) };
        high.first < low.first + low.count || low.first + total < high.first + high.count
    }
}

impl Cursor {
    /// The start of a run over `chunks` chunks.
    #[inline]
    pub fn new(chunks: usize) -> Self {
        Cursor { chunks, ticks: chunks, tick: 0, index: 0 }
    }

    /// The next step, and the chunk that it works on.
    #[inline]
    pub fn next<'a>(&mut self, schedule: &'a Schedule) -> Option<(&'a Step, usize)> {
        while self.tick < self.ticks {
            while let Some(step) = schedule.steps.get(self.index) {
                self.index += 1;
                self.ticks = self.ticks.max(self.chunks + step.lag);
                if let Some(chunk) = self.tick.checked_sub(step.lag)
                    && chunk < self.chunks
                {
                    return Some((step, chunk));
                }
            }
            self.index = 0;
            self.tick += 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_agrees_with_listing_the_blocks() {
        let total = 5;
        let runs =
            || (0..total).flat_map(|first| (1..=total).map(move |count| Blocks { first, count }));
        let listed = |run: Blocks| (0..run.count).map(move |index| run.nth(index, total));
        for (a, b) in runs().flat_map(|a| runs().map(move |b| (a, b))) {
            let shared = listed(a).any(|block| listed(b).any(|other| other == block));
            assert_eq!(a.overlaps(b, total), shared, "{a:?} {b:?}");
        }
    }
}
