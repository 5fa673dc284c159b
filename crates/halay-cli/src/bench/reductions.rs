//! The calls and checks of the collectives that combine elements.

use halay::{Reduction, World};

use super::collective::{Collective, Placement};
use super::gpu::{Mirrored, bytes_of};
use super::memory::{Aligned, PAGE_BYTES, Storage};
use super::pattern::{Number, Pattern};
use super::timing::Workload;
use crate::failure::Failure;

/// The most that the buffers of one burst of reduces take, if there are several.
const REDUCE_BURST_BYTES: usize = 256 << 10;

pub struct Allreduce<T> {
    op: Reduction,
    pattern: Pattern<T>,
    input: Storage<T>,
    /// `None` in place.
    output: Option<Storage<T>>,
}

impl<T: Number> Allreduce<T> {
    pub fn new(
        collective @ &Collective { ranks, is_shared, .. }: &Collective,
        world: &World,
        count: usize,
        placement: Placement,
    ) -> Result<Self, Failure> {
        let buffer = || Storage::new(is_shared.then_some(world), count, PAGE_BYTES);
        Ok(Allreduce {
            op: collective.reduction(),
            pattern: Pattern::new(collective.reduction(), world.rank(), ranks),
            input: buffer()?,
            output: (placement == Placement::OutOfPlace).then(buffer).transpose()?,
        })
    }
}

impl<T: Number> Mirrored for Allreduce<T> {
    fn buffers(&mut self) -> [&mut [u8]; 2] {
        [&mut self.input[..], self.output.as_deref_mut().unwrap_or_default()].map(bytes_of)
    }
}

impl<T: Number> Workload for Allreduce<T> {
    fn max_burst(&self) -> usize {
        if self.output.is_some() { self.pattern.burst_limit() } else { self.pattern.max_calls() }
    }

    fn fill(&mut self) {
        if let Some(output) = &mut self.output {
            // No pattern reduces to zero.
            output.fill(T::default());
        }
        self.pattern.fill(&mut self.input, 0);
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        let (input, op) = (&mut self.input[..], self.op);
        match self.output.as_deref_mut() {
            None => (0..calls).try_for_each(|_| world.allreduce(input, op)),
            Some(output) => (0..calls).try_for_each(|_| world.allreduce_into(input, output, op)),
        }
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        let wrong = |data, calls| self.pattern.count_wrong(data, 0, calls);
        match &self.output {
            None => wrong(&self.input, calls),
            Some(output) => wrong(output, 1) + wrong(&self.input, 0),
        }
    }
}

/// A reduce overwrites the root's input alone, so each call of a burst has a buffer of its own.
pub struct Reduce<T> {
    collective: Collective,
    is_root: bool,
    pattern: Pattern<T>,
    count: usize,
    buffers: Aligned<T>,
}

impl<T: Number> Reduce<T> {
    pub fn new(&collective: &Collective, rank: usize, count: usize) -> Result<Self, Failure> {
        let pattern = Pattern::new(collective.op, rank, collective.ranks);
        let calls = (REDUCE_BURST_BYTES / collective.bytes(count)).clamp(1, pattern.burst_limit());
        let buffers = Aligned::new(calls * count, PAGE_BYTES)?;
        Ok(Reduce { collective, is_root: rank == collective.root, pattern, count, buffers })
    }
}

impl<T: Number> Mirrored for Reduce<T> {
    fn buffers(&mut self) -> [&mut [u8]; 2] {
        [&mut self.buffers[..], &mut []].map(bytes_of)
    }
}

impl<T: Number> Workload for Reduce<T> {
    fn max_burst(&self) -> usize {
        self.buffers.len() / self.count
    }

    fn fill(&mut self) {
        self.pattern.fill(&mut self.buffers, 0);
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        let Collective { op, root, .. } = self.collective;
        let mut buffers = self.buffers.chunks_mut(self.count).take(calls);
        buffers.try_for_each(|buffer| world.reduce(buffer, op, root))
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        self.pattern.count_wrong(&self.buffers[..calls * self.count], 0, self.is_root.into())
    }
}

pub struct ReduceScatter<T> {
    op: Reduction,
    rank: usize,
    pattern: Pattern<T>,
    input: Aligned<T>,
    output: Aligned<T>,
}

impl<T: Number> ReduceScatter<T> {
    pub fn new(
        collective @ &Collective { ranks, .. }: &Collective,
        rank: usize,
        count: usize,
    ) -> Result<Self, Failure> {
        Ok(ReduceScatter {
            op: collective.reduction(),
            rank,
            pattern: Pattern::new(collective.reduction(), rank, ranks),
            input: Aligned::new(count * ranks, PAGE_BYTES)?,
            output: Aligned::new(count, PAGE_BYTES)?,
        })
    }
}

impl<T: Number> Mirrored for ReduceScatter<T> {
    fn buffers(&mut self) -> [&mut [u8]; 2] {
        [&mut self.input[..], &mut self.output[..]].map(bytes_of)
    }
}

// Each piece starts at its own place in the pattern, so that no two are alike at any size.
impl<T: Number> Workload for ReduceScatter<T> {
    fn max_burst(&self) -> usize {
        self.pattern.burst_limit()
    }

    fn fill(&mut self) {
        self.output.fill(T::default());
        for (owner, piece) in self.input.chunks_mut(self.output.len()).enumerate() {
            self.pattern.fill(piece, owner);
        }
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        let (input, output) = (&self.input[..], &mut self.output[..]);
        (0..calls).try_for_each(|_| world.reduce_scatter_into(input, output, self.op))
    }

    fn count_wrong(&self, _: usize) -> u64 {
        let pieces = self.input.chunks(self.output.len()).enumerate();
        let changed = pieces.map(|(owner, piece)| self.pattern.count_wrong(piece, owner, 0));
        self.pattern.count_wrong(&self.output, self.rank, 1) + changed.sum::<u64>()
    }
}
