//! The layout of a job. It is fixed at start-up, from the same facts on every rank.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use halay_core::RankSet;
use halay_core::settings::Transports;
use halay_schedule::Fabric;
use halay_transport::{Pacer, WaitMode, Workers};

use crate::cores::{CorePool, Cores};
use crate::rank_info::{Proof, RankInfo};

const HOSTS_SHOWN: usize = 8;

/// Which ranks share hosts, memory and cores, as seen from one of them.
#[derive(Debug)]
pub struct Topology {
    rank: usize,
    infos: Arc<[RankInfo]>,
    /// For each rank, the lowest rank on its host.
    hosts: Vec<usize>,
    /// For each rank, the lowest rank with which it shares memory.
    memories: Vec<usize>,
    /// The cores for which this rank competes, and one of them for it to move to.
    pool: CorePool,
    home: Option<usize>,
    crowding: f64,
    /// For each rank, whether it uses RDMA. It may be empty.
    rdma: Vec<bool>,
    /// Whether two ranks that do were found not to reach each other by it.
    has_rdma_gaps: bool,
    /// Whether some links between hosts may carry tensors unencrypted.
    pub(crate) has_clear_links: bool,
    pub(crate) paths: Paths,
    /// The threads for this rank's share of the cores.
    pub workers: Workers,
}

/// What start-up proved on this host, for libraries beside Halay. A job on one host needs none.
#[derive(Clone, Debug, Default)]
pub struct Paths {
    /// The names of the interfaces that reached other hosts.
    pub interfaces: Vec<String>,
    /// The RDMA ports that carried a transfer, as in `mlx5_1:1`.
    pub rdma_ports: Vec<String>,
}

impl Topology {
    pub(crate) fn new(rank: usize, infos: Arc<[RankInfo]>, proofs: &[Proof]) -> Self {
        let leaders = leaders(&infos);
        let proven = |needed| {
            let group = |(rank, (&leader, &proof))| if proof >= needed { leader } else { rank };
            leaders.iter().zip(proofs).enumerate().map(group).collect()
        };
        let mut kernels = HashMap::<&str, Vec<&Cores>>::new();
        infos.iter().for_each(|info| kernels.entry(&info.kernel).or_default().push(&info.cores));
        let crowdings =
            kernels.values().map(|ranks| CorePool::tightest(ranks, |_| true).crowding());
        let own = &infos[rank];
        let alike = |among: &[RankInfo]| {
            let is_alike =
                |it: &&RankInfo| it.kernel == own.kernel && it.cores.mask == own.cores.mask;
            among.iter().filter(is_alike).count()
        };
        let mut topology = Topology {
            rank,
            hosts: proven(Proof::SameHost),
            memories: proven(Proof::SharedMemory),
            crowding: crowdings.fold(0.0, f64::max),
            pool: CorePool::tightest(&kernels[&*own.kernel], |quota| {
                Some(quota) == own.cores.quota
            }),
            home: own.cores.home(alike(&infos[..rank]), alike(&infos)),
            infos,
            rdma: Vec::new(),
            has_rdma_gaps: false,
            has_clear_links: false,
            paths: Paths::default(),
            workers: Workers::new(1),
        };
        topology.workers = Workers::new(topology.core_share());
        topology
    }

    pub(crate) fn set_rdma(&mut self, users: Vec<bool>, has_gaps: bool) {
        (self.rdma, self.has_rdma_gaps) = (users, has_gaps);
    }

    pub(crate) fn alone() -> Self {
        Topology::new(0, [RankInfo::of_this_process(String::new())].into(), &[Proof::SharedMemory])
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.infos.len()
    }

    /// This rank's place among those on its host.
    pub fn local_rank(&self) -> usize {
        (0..self.rank).filter(|&other| self.shares_host(other)).count()
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        (0..self.size()).filter(|&other| self.shares_host(other)).count()
    }

    /// For each rank, the lowest rank on its host.
    pub fn hosts(&self) -> &[usize] {
        &self.hosts
    }

    /// How messages name `rank`: `rank 2 (node1)`.
    pub fn label(&self, rank: usize) -> String {
        self.infos.get(rank).map_or_else(|| format!("rank {rank}"), |info| info.label(rank))
    }

    /// The slowest kind of link between any two ranks.
    pub fn fabric(&self) -> Fabric {
        self.fabric_among(&Vec::from_iter(0..self.size()))
    }

    /// The slowest kind of link between any two of `members`.
    pub fn fabric_among(&self, members: &[usize]) -> Fabric {
        let distinct = |groups: &[usize]| {
            members.iter().map(|&rank| groups[rank]).collect::<HashSet<_>>().len()
        };
        match (distinct(&self.memories), distinct(&self.hosts)) {
            (1, _) => Fabric::SharedMemory,
            (_, hosts)
                if !self.has_rdma_gaps && members.iter().all(|&rank| self.uses_rdma(rank)) =>
            {
                Fabric::Rdma { hosts }
            }
            (_, 1) => Fabric::Loopback,
            (_, hosts) => Fabric::Network { hosts },
        }
    }

    /// Whether links among `members` may leave a host unencrypted, unless their channel is
    /// [`ENCRYPTED`](crate::ENCRYPTED).
    pub fn has_clear_links(&self, members: &[usize]) -> bool {
        self.has_clear_links
            && members.iter().any(|&rank| self.hosts[rank] != self.hosts[members[0]])
    }

    /// What start-up proved on this host.
    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    /// The name that `rank` gave for its host.
    pub fn host_name(&self, rank: usize) -> Option<&str> {
        Some(&self.infos.get(rank)?.host_name)
    }

    /// The transports that carry data, as in `shm+tcp`, or `none`.
    pub fn transports(&self) -> String {
        let some_share = self.memories.iter().enumerate().any(|(rank, &group)| group != rank);
        let rdma_users = (0..self.size()).filter(|&rank| self.uses_rdma(rank));
        let used = [
            (some_share, "shm"),
            (rdma_users.map(|rank| self.memories[rank]).collect::<HashSet<_>>().len() > 1, "verbs"),
            (matches!(self.fabric(), Fabric::Loopback | Fabric::Network { .. }), "tcp"),
        ];
        let names =
            Vec::from_iter(used.into_iter().filter_map(|(used, name)| used.then_some(name)));
        if names.is_empty() { "none".into() } else { names.join("+") }
    }

    /// Ranks for each core, on the most crowded kernel. Between hosts it counts as 1, since ranks
    /// then wait for the network rather than for a core.
    pub fn crowding(&self) -> f64 {
        if self.hosts.iter().all(|&host| host == 0) { self.crowding } else { 1.0 }
    }

    /// The cores that this rank can use without taking another's, and at least 1.
    pub fn core_share(&self) -> usize {
        (self.pool.cores / self.pool.ranks).clamp(1, self.infos[self.rank].cores.count())
    }

    /// How a thread of the program should wait.
    pub fn pacer(&self) -> Pacer {
        Pacer::new(self.patience(), self.home)
    }

    fn patience(&self) -> WaitMode {
        match self.pool {
            CorePool { ranks, cores, .. } if ranks <= cores => WaitMode::Spin,
            // Yielding to nobody uses up a quota as fast as spinning does.
            CorePool { quota: Some(_), .. } => WaitMode::Sleep,
            _ => WaitMode::Yield,
        }
    }

    /// As in `4 ranks on 2 hosts (node1, node2), over shm+tcp`.
    pub(crate) fn summary(&self) -> String {
        let leaders = (0..self.size()).filter(|&rank| self.hosts[rank] == rank);
        let mut names: Vec<_> =
            leaders.map(|rank| self.infos[rank].host_name.escape_debug().to_string()).collect();
        let count = names.len();
        if count > HOSTS_SHOWN {
            names.splice(HOSTS_SHOWN - 1..count - 1, ["…".to_owned()]);
        }
        let hosts = if count == 1 {
            names.concat()
        } else {
            format!("{count} hosts ({})", names.join(", "))
        };
        format!("{} ranks on {hosts}, over {}", self.size(), self.transports())
    }

    pub(crate) fn shares_host(&self, peer: usize) -> bool {
        self.hosts[peer] == self.hosts[self.rank]
    }

    pub(crate) fn shares_memory(&self, peer: usize) -> bool {
        self.memories[peer] == self.memories[self.rank]
    }

    fn uses_rdma(&self, rank: usize) -> bool {
        self.rdma.get(rank) == Some(&true)
    }

    /// The ranks that no transport of `allowed` joins to rank 0.
    pub(crate) fn out_of_reach(&self, allowed: Transports) -> Option<RankSet> {
        let apart: RankSet = (0..self.size()).filter(|&rank| self.memories[rank] != 0).collect();
        (!allowed.tcp && !allowed.verbs && apart.first().is_some()).then_some(apart)
    }
}

/// For each rank, the lowest one that may share its host.
pub(crate) fn leaders(infos: &[RankInfo]) -> Vec<usize> {
    let mut lowest = HashMap::new();
    let leader = |(rank, info)| *lowest.entry(RankInfo::host_hint(info)).or_insert(rank);
    infos.iter().enumerate().map(leader).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cores::CpuQuota;

    fn info(kernel: &str, mask: u64, quota: Option<(u64, usize)>) -> RankInfo {
        let quota = quota.map(|(group, cores)| CpuQuota { group, cores });
        let cores = Cores { mask: vec![mask], quota };
        RankInfo { kernel: kernel.into(), cores, ..RankInfo::of_this_process(String::new()) }
    }

    fn proven(rank: usize, infos: Vec<RankInfo>) -> Topology {
        let proofs = vec![Proof::SharedMemory; infos.len()];
        Topology::new(rank, infos.into(), &proofs)
    }

    #[test]
    fn ranks_spin_only_if_they_fit_their_cores() {
        let pinned_apart = proven(0, vec![info("a", 0b01, None), info("a", 0b10, None)]);
        assert_eq!((pinned_apart.patience(), pinned_apart.core_share()), (WaitMode::Spin, 1));
        let roomy = proven(0, vec![info("a", 0xff, None); 2]);
        assert_eq!((roomy.patience(), roomy.core_share()), (WaitMode::Spin, 4));
        let pinned_together = proven(0, vec![info("a", 0b01, None); 2]);
        assert_eq!(
            (pinned_together.patience(), pinned_together.crowding()),
            (WaitMode::Yield, 2.0)
        );
        let rationed = proven(0, vec![info("a", 0xff, Some((7, 1))); 2]);
        assert_eq!((rationed.patience(), rationed.core_share()), (WaitMode::Sleep, 1));
    }

    #[test]
    fn a_quota_is_shared_only_within_its_control_group() {
        let pods = proven(3, Vec::from_iter((0..8).map(|pod| info("a", !0, Some((pod, 4))))));
        assert_eq!(
            (pods.patience(), pods.core_share(), pods.crowding()),
            (WaitMode::Spin, 4, 0.25)
        );
        let pinned = Vec::from_iter((0..4).map(|core| info("a", 1 << core, Some((7, 2)))));
        assert_eq!(proven(0, pinned).patience(), WaitMode::Sleep);
        let mixed = [None, Some((7, 1)), Some((7, 1))].map(|quota| info("a", 0xff, quota));
        let patience = |rank| proven(rank, mixed.to_vec()).patience();
        assert_eq!([0, 1].map(patience), [WaitMode::Spin, WaitMode::Sleep]);
    }

    #[test]
    fn only_a_proof_makes_a_shared_host() {
        let infos = ["a", "b", "a", "a", "a"].map(|kernel| info(kernel, 1, None)).to_vec();
        let mut proofs = [Proof::SharedMemory; 5];
        (proofs[3], proofs[4]) = (Proof::SameHost, Proof::Apart);
        let topology = Topology::new(2, infos.into(), &proofs);
        assert_eq!((topology.local_rank(), topology.local_size()), (1, 3));
        assert_eq!(
            [0, 1, 3, 4].map(|peer| topology.shares_memory(peer)),
            [true, false, false, false]
        );
        assert_eq!(
            (topology.transports().as_str(), topology.fabric()),
            ("shm+tcp", Fabric::Network { hosts: 3 })
        );
        let shm_only = Transports { shm: true, tcp: false, verbs: false };
        assert_eq!(topology.out_of_reach(shm_only).unwrap().to_string(), "ranks 1, 3-4");
    }
}
