//! A reduction that quantises only between hosts, and each value at most twice.
//!
//! Rank `b` *owns* block `b`. On each host one rank *collects* it: the owner on its own host.
//!
//! 1. Collect: each rank sends each block, as it is, to its collector, which sums them.
//! 2. Deal: each collector quantises its sum and sends it to the owner, which sums those. That ends
//!    a reduce-scatter.
//! 3. Gather: the owner quantises the result, and sends it to the collectors.
//! 4. Spread: each collector passes that on within its host.
//!
//! For h like hosts, each sends 2b(h-1)/h quantised bytes, as in a ring. One round carries each
//! stage of a different window, and the arithmetic on a window takes the rounds between its stages.

use std::collections::BTreeMap;
use std::ops::Range;

use halay_core::quantisation::BLOCK;

use crate::{Blocks, CostModel, Schedule, Source, Step};

/// A call has this many windows if they are not too small, so that little arithmetic is left before
/// its first round and after its last.
const WINDOWS: usize = 4;
const LEAST_WINDOW_ELEMENTS: usize = 256 << 10;
const LEAST_PIECE_ELEMENTS: usize = 4 << 10;

/// The ranks of a set, by host.
pub struct Collectors {
    /// For each host, its ranks in rising order.
    pub hosts: Vec<Vec<usize>>,
    /// For each rank, its host and its place there.
    pub places: Vec<(usize, usize)>,
}

/// What happens to a window. The four that travel are the module's; the others are arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Stage {
    Load,
    Collect,
    Encode,
    Deal,
    Sum,
    Gather,
    Spread,
    Store,
}

/// The stages of a call. Round `r` has the `i`th of them on window `r - i`.
#[derive(Clone, Copy, Default)]
pub struct Pipeline {
    stages: &'static [Stage],
    windows: usize,
}

impl Collectors {
    /// `hosts` has the same number for ranks that share a host.
    pub fn new(hosts: &[usize]) -> Self {
        let mut members = BTreeMap::<usize, Vec<usize>>::new();
        hosts
            .iter()
            .enumerate()
            .for_each(|(rank, &host)| members.entry(host).or_default().push(rank));
        let mut places = vec![(0, 0); hosts.len()];
        for (host, ranks) in members.values().enumerate() {
            ranks.iter().enumerate().for_each(|(place, &rank)| places[rank] = (host, place));
        }
        Collectors { hosts: members.into_values().collect(), places }
    }

    /// The place on `host` of the rank that collects `block`.
    pub fn collector(&self, block: usize, host: usize) -> usize {
        self.places[block].1 % self.hosts[host].len()
    }

    /// Whether `rank` collects `block`.
    pub fn collects(&self, rank: usize, block: usize) -> bool {
        let (host, place) = self.places[rank];
        self.collector(block, host) == place
    }

    /// One round, with blocks as in an alltoall, among the ranks that have anything for each other.
    pub fn schedule(&self, rank: usize) -> Schedule {
        let size = self.places.len();
        let meets = |peer: usize| {
            self.places[rank].0 == self.places[peer].0
                || self.collects(rank, peer)
                || self.collects(peer, rank)
        };
        let steps = (1..size).map(|far| {
            let (ahead, behind) = ((rank + far) % size, (rank + size - far) % size);
            let send = meets(ahead).then(|| Step::send(ahead, Blocks::one(ahead), Source::Input));
            let send = send.unwrap_or_default();
            if meets(behind) { send.and_receive(behind, Blocks::one(size + behind)) } else { send }
        });
        Schedule::blockwise(2 * size, steps.filter(|step| *step != Step::default()))
    }

    /// How much of each block one window has, in a call of so many `elements`.
    pub fn piece_elements(&self, model: &CostModel, elements: usize) -> usize {
        // Where ranks share a host, more windows are held, and their elements as they are too.
        let most = model.window_bytes() / size_of::<f32>() / if self.are_shared() { 4 } else { 1 };
        let window = elements.div_ceil(WINDOWS).max(LEAST_WINDOW_ELEMENTS).min(most);
        window.div_ceil(self.places.len()).max(LEAST_PIECE_ELEMENTS).next_multiple_of(BLOCK)
    }

    /// That of an allreduce if it `gathers`, or else of a reduce-scatter.
    pub fn pipeline(&self, gathers: bool, windows: usize) -> Pipeline {
        use Stage::*;
        let stages: &[Stage] = match (self.are_shared(), gathers) {
            (false, false) => &[Encode, Deal, Sum],
            (false, true) => &[Encode, Deal, Sum, Gather, Store],
            (true, false) => &[Load, Collect, Encode, Deal, Sum],
            (true, true) => &[Load, Collect, Encode, Deal, Sum, Gather, Spread, Store],
        };
        Pipeline { stages, windows }
    }

    fn are_shared(&self) -> bool {
        self.hosts.len() < self.places.len()
    }
}

impl Stage {
    /// Whether it is a transfer.
    pub fn travels(self) -> bool {
        matches!(self, Stage::Collect | Stage::Deal | Stage::Gather | Stage::Spread)
    }
}

impl Pipeline {
    /// The most windows that any pipeline has under way.
    pub const MOST_DEPTH: usize = 8;

    /// The windows that this one has under way.
    pub fn depth(&self) -> usize {
        self.stages.len()
    }

    /// The numbers of its rounds. Some have only arithmetic.
    pub fn rounds(&self) -> Range<usize> {
        0..self.windows + self.depth() - 1
    }

    /// The stages of a `round`, each with its window.
    pub fn work(&self, round: usize) -> impl Iterator<Item = (Stage, usize)> + use<> {
        let (stages, windows) = (self.stages.iter().enumerate(), self.windows);
        stages.filter_map(move |(lag, &stage)| {
            round.checked_sub(lag).filter(|&window| window < windows).map(|window| (stage, window))
        })
    }
}
