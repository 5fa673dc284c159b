//! From the sizes of a call to every rank's schedule, and the bytes of each transfer.

use std::collections::HashSet;
use std::rc::Rc;

use halay_core::settings::Settings;
use halay_core::{Algorithm, DType, Op};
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
    known: Vec<Rc<Plan>>,
}

/// An algorithm, for all ranks.
pub struct Plan {
    pub algorithm: Algorithm,
    pub schedules: Vec<Schedule>,
    /// The most that one rank has.
    pub peers: usize,
}

/// One sum of `f32` tensors.
pub struct SimulatedSum {
    pub plan: Rc<Plan>,
    /// For each chunk, its bytes in the blocks before each block, and then in all.
    pub chunks: Vec<Vec<usize>>,
}

impl Planner {
    pub fn new(cluster: &Cluster, settings: &Settings) -> Self {
        Planner {
            hosts: (0..cluster.ranks()).map(|rank| rank / cluster.ranks_per_host).collect(),
            model: cluster.model(cluster.fabric(), settings),
            forced: settings.algorithm,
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
        let chosen = || self.model.choose(DType::F32, Op::Sum, bytes as usize, fused);
        let plan = self.plan(self.forced.unwrap_or_else(chosen))?;
        let (schedule, mut layout) = (&plan.schedules[0], Layout::default());
        let place =
            |tensor, block| Piece::share(tensor, sizes[tensor] as usize, block, schedule.blocks);
        let chunks =
            layout.cut(sizes.len(), schedule.blocks, self.model.chunk_bytes(schedule), place);
        if plan.schedules.iter().map(|own| own.steps.len()).sum::<usize>() * chunks > MAX_STEPS_RUN
        {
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
        Ok(SimulatedSum { chunks: (0..chunks).map(sums).collect(), plan })
    }

    fn plan(&mut self, algorithm: Algorithm) -> Result<Rc<Plan>, Error> {
        if let Some(known) = self.known.iter().find(|plan| plan.algorithm == algorithm) {
            return Ok(known.clone());
        }
        let (mut plan, mut steps) = (Plan { algorithm, schedules: Vec::new(), peers: 0 }, 0);
        for (rank, mut schedule) in Pattern::Allreduce(algorithm).schedules(&self.hosts).enumerate()
        {
            steps += schedule.steps.len();
            if steps > MAX_STEPS {
                return Err(Error::Steps { algorithm, ranks: self.hosts.len() });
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

impl SimulatedSum {
    pub fn bytes(&self, blocks: Blocks, chunk: usize) -> usize {
        let sums = &self.chunks[chunk];
        let (total, end) = (sums.len() - 1, blocks.first + blocks.count);
        sums[end.min(total)] - sums[blocks.first] + sums[end.saturating_sub(total)]
    }
}

fn peers(rank: usize, schedule: &Schedule) -> usize {
    let sent_to = schedule.steps.iter().filter_map(|step| Some(step.send?.peer));
    let heard_from = schedule.steps.iter().filter_map(|step| Some(step.receive?.peer));
    sent_to.chain(heard_from).filter(|&peer| peer != rank).collect::<HashSet<_>>().len()
}
