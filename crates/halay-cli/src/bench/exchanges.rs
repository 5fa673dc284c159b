//! The calls and checks of the collectives that move elements as they are.

use halay::World;

use super::collective::{Collective, Kind};
use super::gpu::{Mirrored, bytes_of};
use super::memory::{Aligned, PAGE_BYTES};
use super::pattern::{Number, Pattern, burst_limit};
use super::timing::Workload;
use crate::failure::Failure;

pub struct Exchange<T> {
    collective: Collective,
    rank: usize,
    input: Pieces<T>,
    output: Pieces<T>,
}

impl<T: Number + From<u8>> Exchange<T> {
    pub fn new(&collective: &Collective, rank: usize, count: usize) -> Result<Self, Failure> {
        let Collective { kind, root, ranks, .. } = collective;
        // A piece is marked with its sender, and with its receiver if it has only one.
        let mark = |from: usize, to: Option<usize>| from + ranks * to.map_or(0, |to| to + 1);
        let mine = || vec![mark(rank, None)];
        let from_each = |to| (0..ranks).map(|from| mark(from, to)).collect();
        let to_each = || (0..ranks).map(|to| mark(rank, Some(to))).collect();
        let (sent, received) = match (kind, rank == root) {
            (Kind::Broadcast, true) | (Kind::Gather, false) => (mine(), vec![]),
            (Kind::Broadcast, false) => (vec![], vec![mark(root, None)]),
            (Kind::Allgather, _) | (Kind::Gather, true) => (mine(), from_each(None)),
            (Kind::Alltoall, _) => (to_each(), from_each(Some(rank))),
            (Kind::Scatter, true) => (to_each(), vec![mark(root, Some(rank))]),
            (Kind::Scatter, false) => (vec![], vec![mark(root, Some(rank))]),
            (Kind::Sendrecv, _) => (mine(), vec![mark((rank + ranks - 1) % ranks, None)]),
            _ => (vec![], vec![]),
        };
        let (input, output) = (Pieces::new(sent, count)?, Pieces::new(received, count)?);
        Ok(Exchange { collective, rank, input, output })
    }
}

impl<T: Number + From<u8>> Mirrored for Exchange<T> {
    fn buffers(&mut self) -> [&mut [u8]; 2] {
        [&mut self.input.data[..], &mut self.output.data[..]].map(bytes_of)
    }
}

impl<T: Number + From<u8>> Workload for Exchange<T> {
    fn max_burst(&self) -> usize {
        burst_limit(self.collective.ranks)
    }

    fn fill(&mut self) {
        self.output.data.fill(T::default());
        self.input.fill();
        if matches!(self.collective.kind, Kind::Allgather) {
            let own = &self.input.data[..];
            self.output.data[self.rank * own.len()..][..own.len()].copy_from_slice(own);
        }
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        let Collective { kind, root, ranks, .. } = self.collective;
        let (next, previous) = ((self.rank + 1) % ranks, (self.rank + ranks - 1) % ranks);
        let (input, output) = (&mut self.input.data[..], &mut self.output.data[..]);
        (0..calls).try_for_each(|_| match kind {
            Kind::Broadcast if self.rank == root => world.broadcast(input, root),
            Kind::Broadcast => world.broadcast(output, root),
            Kind::Allgather => world.allgather_in_place(output),
            Kind::Alltoall => world.alltoall_into(input, output),
            Kind::Gather => world.gather_into(input, output, root),
            Kind::Scatter => world.scatter_into(input, output, root),
            Kind::Sendrecv => world.send_receive(input, next, output, previous),
            _ => world.barrier(),
        })
    }

    fn count_wrong(&self, _: usize) -> u64 {
        self.input.count_wrong() + self.output.count_wrong()
    }
}

/// A buffer of equal pieces, and the mark that each should bear.
struct Pieces<T> {
    data: Aligned<T>,
    count: usize,
    patterns: Vec<Pattern<T>>,
}

impl<T: Number + From<u8>> Pieces<T> {
    fn new(marks: Vec<usize>, count: usize) -> Result<Self, Failure> {
        let data = Aligned::new(marks.len() * count, PAGE_BYTES)?;
        Ok(Pieces { data, count, patterns: marks.into_iter().map(Pattern::marked).collect() })
    }

    fn fill(&mut self) {
        for (index, pattern) in self.patterns.iter().enumerate() {
            pattern.fill(&mut self.data[index * self.count..][..self.count], 0);
        }
    }

    fn count_wrong(&self) -> u64 {
        let piece = |index: usize| &self.data[index * self.count..][..self.count];
        let patterns = self.patterns.iter().enumerate();
        patterns.map(|(index, pattern)| pattern.count_wrong(piece(index), 0, 0)).sum()
    }
}
