//! The cluster, as a user describes it.

use halay_core::settings::{MAX_RANKS, Settings};
use halay_schedule::{CostModel, Fabric};

use crate::Error;

/// Like hosts with one network card each, in racks. Ranks fill the hosts in order, and each has a
/// core of its own.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// At least 1.
    pub hosts: usize,
    /// At least 1.
    pub ranks_per_host: usize,
    /// Whether the cards carry RDMA, or else TCP.
    pub has_rdma: bool,
    /// For a message to cross between any two hosts, one way.
    pub latency_us: f64,
    /// The payload that a card carries in each direction.
    pub gbits_s: f64,
    /// The hosts that share a link to the other racks. At least 1.
    pub hosts_per_rack: usize,
    /// What a full rack's cards can carry, over what that link can.
    pub oversubscription: f64,
}

impl Cluster {
    /// The size of the job.
    pub fn ranks(&self) -> usize {
        self.hosts.saturating_mul(self.ranks_per_host)
    }

    /// Refuses more ranks than a job can have.
    pub fn check(&self) -> Result<(), Error> {
        if self.ranks() > MAX_RANKS { Err(Error::Ranks(self.ranks())) } else { Ok(()) }
    }

    pub(crate) fn fabric(&self) -> Fabric {
        match self.hosts {
            1 => Fabric::SharedMemory,
            hosts if self.has_rdma => Fabric::Rdma { hosts },
            hosts => Fabric::Network { hosts },
        }
    }

    /// The cost model that a job on `fabric` would have. It knows nothing of the described links.
    pub(crate) fn model(&self, fabric: Fabric, settings: &Settings) -> CostModel {
        match settings.tuning.filter(|tuning| tuning.fabric == fabric.kind()) {
            Some(tuning) => CostModel::tuned(self.ranks(), fabric, 1.0, &tuning),
            None => CostModel::new(self.ranks(), fabric, 1.0),
        }
    }
}
