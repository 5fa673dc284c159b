//! Steps through the parameter server.
//!
//! Values start at zero and gradients are small whole numbers, so every update is exact. Bursts go
//! down and up in turn, which keeps the values small.

use std::array;

use halay::World;
use halay_ps::{Mode, Plan, Role, Servers, Worker};

use super::ALIGNMENT_BYTES;
use super::backward::{Backward, Training};
use crate::bench::memory::Aligned;
use crate::bench::tensors::Tensor;
use crate::bench::timing::Workload;
use crate::failure::Failure;

/// Gradients repeat after this many elements. It is prime, so a misplaced piece lands out of phase.
const PERIOD: usize = 61;
/// Workers' gradients differ by less than this.
const SPREAD: usize = 4;
const LONGEST_BURST: usize = 200;

pub struct PushPull {
    role: Role,
    mode: Mode,
    workers: usize,
    backward: Backward,
    /// In forward order. A rank that only serves has none.
    gradients: Vec<Aligned<f32>>,
    values: Vec<Aligned<f32>>,
    /// The steps down, less those up, before and after the last burst.
    depths: [i64; 2],
    wrong: u64,
}

impl PushPull {
    /// `buffers` are this rank's gradients and values.
    pub fn start(
        world: &World,
        [gradients, mut values]: [Vec<Aligned<f32>>; 2],
        servers: Option<usize>,
        mode: Mode,
    ) -> Result<Self, Failure> {
        let plan =
            Plan::new(1.0).mode(mode).servers(servers.map_or(Servers::Auto, Servers::Dedicated));
        let mut role =
            plan.start(world, &mut slices(&mut values)).map_err(|error| match error.kind() {
                halay::ErrorKind::InvalidCall => Failure::usage(error),
                _ => error.into(),
            })?;
        let mut workers = u64::from(matches!(role, Role::Worker(_)));
        world.allreduce(&mut workers, halay::Op::Sum)?;
        if let (Role::Worker(worker), Mode::Synchronous) = (&mut role, mode) {
            // A step then moves the values by the sum, as it does in the other modes.
            worker.set_learning_rate(workers as f32)?;
        }
        let (backward, depths, workers) = (Backward::default(), [0; 2], workers as usize);
        let [gradients, values] = match role {
            Role::Worker(_) => [gradients, values],
            Role::Server(_) => Default::default(),
        };
        Ok(PushPull { role, mode, workers, backward, gradients, values, depths, wrong: 0 })
    }

    pub fn allocate(tensors: &[Tensor]) -> Result<[Vec<Aligned<f32>>; 2], Failure> {
        let list = || tensors.iter().map(|tensor| Aligned::new(tensor.count, ALIGNMENT_BYTES));
        Ok([list().collect::<Result<_, _>>()?, list().collect::<Result<_, _>>()?])
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    pub fn finish(self) -> halay::Result<()> {
        match self.role {
            Role::Worker(worker) => worker.finish(),
            Role::Server(server) => server.wait().map(drop),
        }
    }

    /// 1 for down, and -1 for up.
    fn direction(&self) -> i64 {
        if self.depths[1] > 0 { -1 } else { 1 }
    }

    /// The values that lack this worker's last burst, or the others' if `all_are_in`.
    fn count_strays(&self, own: usize, all_are_in: bool) -> u64 {
        let [before, after] = self.depths;
        let spreads: i64 = (0..self.workers).map(|worker| gradient(worker, 0) - 1).sum();
        let bounds = |phase| {
            let sum = self.workers as i64 * gradient(0, phase) + spreads;
            let with_own = before * sum + (after - before) * gradient(own, phase);
            let ends = [if all_are_in { after * sum } else { with_own }, after * sum];
            (-ends[0].max(ends[1]) as f32, -ends[0].min(ends[1]) as f32)
        };
        let strays = |(index, value): (usize, &Aligned<f32>)| {
            let bounds: [_; PERIOD] = array::from_fn(|phase| bounds((phase + index) % PERIOD));
            let right = value.chunks(PERIOD).map(|chunk| {
                let bounded = chunk.iter().zip(&bounds);
                bounded.map(|(x, (low, high))| u32::from((low <= x) & (x <= high))).sum::<u32>()
            });
            value.len() as u64 - right.map(u64::from).sum::<u64>()
        };
        self.values.iter().enumerate().map(strays).sum()
    }

    fn worker_index(&self) -> usize {
        if let Role::Worker(worker) = &self.role { worker.index() } else { 0 }
    }
}

impl Workload for PushPull {
    fn max_burst(&self) -> usize {
        LONGEST_BURST.min((1 << f32::MANTISSA_DIGITS) / (self.workers * (PERIOD + SPREAD)))
    }

    fn fill(&mut self) {
        let (direction, own) = (self.direction(), self.worker_index());
        for (index, data) in self.gradients.iter_mut().enumerate() {
            let period: [_; PERIOD] = array::from_fn(|phase| {
                (direction * gradient(own, (phase + index) % PERIOD)) as f32
            });
            data.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
        }
    }

    fn run(&mut self, _: &World, calls: usize) -> halay::Result<()> {
        self.depths = [self.depths[1], self.depths[1] + self.direction() * calls as i64];
        let Role::Worker(worker) = &mut self.role else { return Ok(()) };
        (0..calls).try_for_each(|_| step(worker, &self.backward, &self.gradients, &mut self.values))
    }

    /// Unless workers wait for each other, only a further pull has everyone's last push.
    fn fetch(&mut self, _: &World) -> halay::Result<()> {
        let (own, is_synchronous) = (self.worker_index(), self.mode == Mode::Synchronous);
        self.wrong = self.count_strays(own, is_synchronous);
        if let (Role::Worker(worker), false) = (&mut self.role, is_synchronous) {
            worker.pull(&mut slices(&mut self.values))?;
            self.wrong += self.count_strays(own, true);
        }
        Ok(())
    }

    fn count_wrong(&self, _: usize) -> u64 {
        self.wrong
    }
}

impl Training for PushPull {
    fn set_backward(&mut self, backward: Backward) {
        self.backward = backward;
    }
}

fn step(
    worker: &mut Worker,
    backward: &Backward,
    gradients: &[Aligned<f32>],
    values: &mut [Aligned<f32>],
) -> halay::Result<()> {
    worker.step_with(|step| {
        let mut layers = backward.pace(gradients.iter().zip(values).enumerate().rev());
        layers.try_for_each(|(index, (gradient, value))| {
            step.update(index, &**gradient, &mut **value)
        })
    })
}

fn gradient(worker: usize, phase: usize) -> i64 {
    (1 + phase + worker % SPREAD) as i64
}

fn slices(values: &mut [Aligned<f32>]) -> Vec<&mut [f32]> {
    values.iter_mut().map(|value| &mut **value).collect()
}
