//! From the sizes of a call to every rank's schedule, and the bytes of each transfer.

use std::collections::HashSet;
use std::rc::Rc;

use halay_core::quantisation::Format;
use halay_core::settings::Settings;
use halay_core::{Algorithm, Compression, DType, Op, Reduction};
use halay_schedule::quantised::{Collectors, Stage};
use halay_schedule::{Blocks, CostModel, Pattern, Schedule};
use halay_transport::{Layout, Piece};

use crate::{Cluster, Error};

/// Of all ranks together. They take about 700 MB.
const MAX_STEPS: usize = 8 << 20;
/// Of all ranks and chunks together, in one call. They take about two minutes.
const MAX_STEPS_RUN: usize = 128 << 20;
const MAX_BYTES: u64 = 1 << 40;

pub struct Planner {
    hosts: Vec<usize>,
    model: CostModel,
    forced: Option<Algorithm>,
    pub compression: Option<Compression>,
    known: Vec<Rc<Plan>>,
}

/// An algorithm, for all ranks.
pub struct Plan {
    pattern: Pattern,
    pub schedules: Vec<Schedule>,
    /// The most that one rank has.
    pub peers: usize,
}

/// One sum of `f32` tensors.
pub struct SimulatedSum {
    pub plan: Rc<Plan>,
    pub chunks: Chunks,
}

pub enum Chunks {
    /// For each chunk, its bytes in the blocks before each block, and then in all.
    Blocks(Vec<Vec<usize>>),
    /// Each ends before the next begins. It has so many bytes for a peer on another host, and for
    /// one on the same.
    Rounds { bytes: Vec<[usize; 2]>, ranks_per_host: usize },
}

impl Planner {
    pub fn new(cluster: &Cluster, settings: &Settings) -> Self {
        Planner {
            hosts: (0..cluster.ranks()).map(|rank| rank / cluster.ranks_per_host).collect(),
            model: cluster.model(cluster.fabric(), settings),
            forced: settings.algorithm,
            compression: None,
            known: Vec::new(),
        }
    }

    /// The call on tensors of these `sizes`, which is a batch of named ones if it is `fused`.
    pub fn call(&mut self, sizes: &[u64], fused: bool) -> Result<SimulatedSum, Error> {
        let bytes = sizes.iter().copied().fold(0, u64::saturating_add);
        let too_large = Error::Transfers { bytes, ranks: self.hosts.len() };
        if bytes > MAX_BYTES {
            return Err(too_large);
        }
        if sizes.iter().any(|&bytes| self.format(bytes) != Format::Exact) {
            return self.quantised(sizes)?.ok_or(too_large);
        }
        let wire = self.reduction().wire_type(DType::F32);
        let on_wire = |bytes: u64| {
            bytes as usize / size_of::<f32>() * wire.size() + bytes as usize % size_of::<f32>()
        };
        let chosen = || self.model.choose(wire, Op::Sum, on_wire(bytes), fused);
        let plan = self.plan(Pattern::Allreduce(self.forced.unwrap_or_else(chosen)))?;
        let (schedule, mut layout) = (&plan.schedules[0], Layout::default());
        let place =
            |tensor, block| Piece::share(tensor, on_wire(sizes[tensor]), block, schedule.blocks);
        let chunks =
            layout.cut(sizes.len(), schedule.blocks, self.model.chunk_bytes(schedule), place);
        if plan.steps() * chunks > MAX_STEPS_RUN {
            return Err(too_large);
        }
        let mut pieces = Vec::new();
        let sums = |chunk| {
            let mut sums = vec![0];
            for block in 0..schedule.blocks {
                sums.push(sums[block] + layout.locate(Blocks::one(block), chunk, &mut pieces));
            }
            sums
        };
        Ok(SimulatedSum { chunks: Chunks::Blocks((0..chunks).map(sums).collect()), plan })
    }

    /// What a call on one tensor of so many `bytes` asks for, once it is checked.
    pub fn reduction_of(&self, bytes: u64) -> Reduction {
        let is_dropped = self.reduction().quantises() && self.format(bytes) == Format::Exact;
        if is_dropped { Op::Sum.into() } else { self.reduction() }
    }

    fn reduction(&self) -> Reduction {
        self.compression.into_iter().fold(Op::Sum.into(), Reduction::compress)
    }

    fn format(&self, bytes: u64) -> Format {
        let spans_hosts = self.hosts.last() != Some(&0);
        Format::of(self.compression.filter(|_| spans_hosts), bytes as usize / size_of::<f32>())
    }

    /// Every block is taken to be as long as the first. `None` if there are too many transfers.
    fn quantised(&mut self, sizes: &[u64]) -> Result<Option<SimulatedSum>, Error> {
        let (plan, collectors) = (self.plan(Pattern::Quantised)?, Collectors::new(&self.hosts));
        let counts = sizes.iter().map(|&bytes| bytes as usize / size_of::<f32>());
        let first = |count| Piece::share(0, count, 0, self.hosts.len()).bytes;
        let (block, piece) = (
            counts.clone().map(first).sum::<usize>(),
            collectors.piece_elements(&self.model, counts.sum()),
        );
        let (pipeline, hosts) =
            (collectors.pipeline(true, block.div_ceil(piece)), &collectors.hosts);
        let format = Format::of(self.compression, usize::MAX);
        let round = |round| {
            pipeline.work(round).fold([0, 0], |[far, near], (stage, window)| {
                let elements = piece.min(block - window * piece);
                match stage {
                    Stage::Collect => [far, near + hosts.len() * Format::Exact.bytes(elements)],
                    Stage::Deal | Stage::Gather => [far + format.bytes(elements), near],
                    Stage::Spread => [far, near + hosts.len() * format.bytes(elements)],
                    _ => [far, near],
                }
            })
        };
        Ok((plan.steps() * pipeline.rounds().len() <= MAX_STEPS_RUN).then(|| {
            let bytes = pipeline.rounds().map(round).filter(|bytes| *bytes != [0, 0]).collect();
            SimulatedSum { plan, chunks: Chunks::Rounds { bytes, ranks_per_host: hosts[0].len() } }
        }))
    }

    fn plan(&mut self, pattern: Pattern) -> Result<Rc<Plan>, Error> {
        if let Some(known) = self.known.iter().find(|plan| plan.pattern == pattern) {
            return Ok(known.clone());
        }
        let (mut plan, mut steps) = (Plan { pattern, schedules: Vec::new(), peers: 0 }, 0);
        for (rank, mut schedule) in pattern.schedules(&self.hosts).enumerate() {
            steps += schedule.steps.len();
            if steps > MAX_STEPS {
                return Err(Error::Steps { algorithm: plan.algorithm(), ranks: self.hosts.len() });
            }
            schedule.steps.shrink_to_fit();
            plan.peers = plan.peers.max(peers(rank, &schedule));
            plan.schedules.push(schedule);
        }
        let plan = Rc::new(plan);
        self.known.push(plan.clone());
        Ok(plan)
    }
}

impl Plan {
    pub fn algorithm(&self) -> &'static str {
        if let Pattern::Allreduce(algorithm) = self.pattern {
            algorithm.name()
        } else {
            "quantised"
        }
    }

    fn steps(&self) -> usize {
        self.schedules.iter().map(|own| own.steps.len()).sum()
    }
}

impl Chunks {
    pub fn count(&self) -> usize {
        match self {
            Chunks::Blocks(chunks) => chunks.len(),
            Chunks::Rounds { bytes, .. } => bytes.len(),
        }
    }

    /// Those of a transfer between two `ends`.
    pub fn bytes(&self, ends: [usize; 2], blocks: Blocks, chunk: usize) -> usize {
        match self {
            Chunks::Blocks(chunks) => {
                let sums = &chunks[chunk];
                let (total, end) = (sums.len() - 1, blocks.first + blocks.count);
                sums[end.min(total)] - sums[blocks.first] + sums[end.saturating_sub(total)]
            }
            Chunks::Rounds { bytes, ranks_per_host } => {
                bytes[chunk][usize::from(ends[0] / ranks_per_host == ends[1] / ranks_per_host)]
            }
        }
    }
}

fn peers(rank: usize, schedule: &Schedule) -> usize {
    let sent_to = schedule.steps.iter().filter_map(|step| Some(step.send?.peer));
    let heard_from = schedule.steps.iter().filter_map(|step| Some(step.receive?.peer));
    sent_to.chain(heard_from).filter(|&peer| peer != rank).collect::<HashSet<_>>().len()
}
