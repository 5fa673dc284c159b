//! What each rank found when it proved its paths, and what rank 0 makes of it all.

use std::collections::{BTreeSet, HashMap};

use halay_core::RankSet;
use serde::{Deserialize, Serialize};

use crate::rank_info::{Proof, RankInfo};
use crate::topology::leaders;
use crate::verbs::{RdmaStatus, RdmaSummary};

#[derive(Clone, Serialize, Deserialize)]
pub struct Findings {
    pub proof: Proof,
    /// The interfaces, at both ends, by which it reached other hosts.
    pub interfaces: BTreeSet<String>,
    pub rdma: RdmaStatus,
}

/// All that one rank needs of the findings. It does not grow with a job whose hosts are alike.
#[derive(Clone, Serialize, Deserialize)]
pub struct Conclusions {
    /// The ranks that share no memory with the lowest that seemed to be on their host, and those that
    /// are not on that host at all.
    unshared: RankSet,
    apart: RankSet,
    /// The rank's interfaces that reached other hosts. Rank 0 gets everybody's.
    pub interfaces: BTreeSet<String>,
    /// The RDMA ports of its host that did.
    pub rdma_ports: BTreeSet<String>,
    pub rdma: RdmaSummary,
}

impl Conclusions {
    pub fn for_each_rank<'a>(
        infos: &'a [RankInfo],
        all: &'a [Findings],
    ) -> impl Fn(usize) -> Self + 'a {
        let lacking = |proof| (0..all.len()).filter(move |&rank| all[rank].proof < proof).collect();
        let (unshared, apart): (RankSet, RankSet) =
            (lacking(Proof::SharedMemory), lacking(Proof::SameHost));
        let interfaces = BTreeSet::from_iter(all.iter().flat_map(|found| &found.interfaces));
        let (leaders, mut ports) = (leaders(infos), HashMap::<usize, BTreeSet<String>>::new());
        for (&leader, found) in leaders.iter().zip(all) {
            ports.entry(leader).or_default().extend(found.rdma.ports.iter().cloned());
        }
        let rdma = RdmaSummary::new(infos, &Vec::from_iter(all.iter().map(|found| &found.rdma)));
        move |rank| {
            let own = infos[rank].endpoints.iter().filter_map(|own| interfaces.get(&own.interface));
            let interfaces = if rank == 0 { interfaces.clone() } else { own.copied().collect() };
            Conclusions {
                unshared: unshared.clone(),
                apart: apart.clone(),
                interfaces: interfaces.into_iter().cloned().collect(),
                rdma_ports: ports[&leaders[rank]].clone(),
                rdma: rdma.clone(),
            }
        }
    }

    pub fn proof(&self, rank: usize) -> Proof {
        match (self.apart.contains(rank), self.unshared.contains(rank)) {
            (true, _) => Proof::Apart,
            (false, true) => Proof::SameHost,
            (false, false) => Proof::SharedMemory,
        }
    }
}
