//! The questions that can be asked of a cluster.

use std::convert::Infallible;
use std::rc::Rc;

use halay_core::Compression;
use halay_core::settings::Settings;

use crate::planner::Planner;
use crate::step::{self, StepPrediction};
use crate::traffic::Traffic;
use crate::{Cluster, Error};

/// A job on a cluster. It keeps the ranks' schedules from one question to the next.
pub struct Simulator<'a> {
    pub(crate) cluster: Cluster,
    pub(crate) settings: &'a Settings,
    pub(crate) planner: Planner,
}

/// What one allreduce comes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// From when all ranks start until the last has finished.
    pub time_us: f64,
    /// What the job would choose.
    pub algorithm: &'static str,
    /// The most ranks with which any one exchanges data.
    pub peers: usize,
}

impl<'a> Simulator<'a> {
    /// Of `settings`, the algorithm, the tuning, the fusion size and the cache's size count.
    pub fn new(cluster: Cluster, settings: &'a Settings) -> Result<Self, Error> {
        cluster.check()?;
        Ok(Simulator { planner: Planner::new(&cluster, settings), cluster, settings })
    }

    /// Has every sum ask for this. The time that it takes to compute is not counted.
    pub fn compressing(mut self, compression: Option<Compression>) -> Self {
        self.planner.compression = compression;
        self
    }

    /// An ordered sum of `bytes` of `f32`, in place.
    pub fn allreduce(&mut self, bytes: u64) -> Result<Prediction, Error> {
        let (call, ranks) = (Rc::new(self.planner.call(&[bytes], false)?), self.cluster.ranks());
        let mut traffic = Traffic::<Infallible>::new(self.cluster, self.settings);
        (0..ranks).for_each(|rank| traffic.start(rank, call.clone()));
        if std::iter::from_fn(|| traffic.poll()).count() != ranks {
            return Err(Error::Unfinished);
        }
        let (algorithm, peers) = (call.plan.algorithm(), call.plan.peers);
        Ok(Prediction { time_us: traffic.now_us, algorithm, peers })
    }

    /// A training step that is not the first, and takes `compute_us` on a rank by itself.
    ///
    /// `tensors` are the gradients in forward order, as names, which must differ, and counts of `f32`.
    pub fn step(
        &mut self,
        tensors: &[(&str, usize)],
        compute_us: f64,
    ) -> Result<StepPrediction, Error> {
        step::simulate(self, tensors, compute_us)
    }
}
