//! What each rank tells the others about itself.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RankInfo {
    /// For messages only: names repeat across containers.
    pub host_name: String,
    /// Ranks with the same boot identifier compete for the same processors.
    pub kernel: String,
    /// Ranks with the same kernel and network namespace are worth probing for a shared host.
    pub namespace: u64,
    /// The abstract Unix socket on which it listens.
    pub local_name: String,
    /// Its TCP port, and the addresses at which other hosts may dial it, best first.
    pub port: Option<u16>,
    pub endpoints: Vec<Endpoint>,
    /// The addresses that `filter` leaves out, for the advice in an error.
    pub barred: Vec<Endpoint>,
    pub filter: Option<String>,
    pub cores: Cores,
    /// Whether the settings allow RDMA, and its kernel lists a device.
    pub may_have_rdma: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub interface: String,
    pub address: SocketAddr,
    /// The speed that the interface reports.
    pub mbits_s: Option<u32>,
}

/// The processors that a rank may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cores {
    /// Its affinity mask, 64 processors to a word.
    pub mask: Vec<u64>,
    /// The whole cores' worth of time that its control group allows, if fewer than the mask has.
    pub quota: Option<usize>,
}

/// What a rank found when it dialled the lowest rank that seemed to share its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Proof {
    Apart,
    SameHost,
    SharedMemory,
}

impl RankInfo {
    /// One with no TCP port yet.
    pub fn of_this_process(local_name: String) -> Self {
        let (kernel, namespace) = own_host_hint();
        RankInfo {
            host_name: host_name(),
            kernel,
            namespace,
            local_name,
            port: None,
            endpoints: Vec::new(),
            barred: Vec::new(),
            filter: None,
            cores: Cores::of_this_thread(),
            may_have_rdma: false,
        }
    }

    pub fn may_share_this_host(&self) -> bool {
        let (kernel, namespace) = own_host_hint();
        self.host_hint() == (&kernel, namespace)
    }

    /// Equal for ranks that may share a host.
    pub fn host_hint(&self) -> (&str, u64) {
        (&self.kernel, self.namespace)
    }

    /// How messages name `rank`, whose info this is.
    pub fn label(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.host_name.escape_debug())
    }
}

impl Endpoint {
    pub fn at(interface: &str, address: SocketAddr) -> Self {
        Endpoint { interface: interface.to_owned(), address, mbits_s: None }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn own_host_hint() -> (String, u64) {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |link| link.ino());
    (boot_id.unwrap_or_else(|_| host_name()), namespace)
}

impl Cores {
    pub fn of_this_thread() -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed: Vec<usize> = match sched_getaffinity(None) {
            Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
            Err(_) => (0..usable).collect(),
        };
        let mut mask = vec![0; allowed.last().map_or(0, |last| last / 64 + 1)];
        allowed.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
        Cores { mask, quota: (usable < allowed.len()).then_some(usable) }
    }

    /// Adds another rank's. Ranks under a quota are taken to share one, as in a container.
    pub fn merge(&mut self, other: &Cores) {
        self.mask.resize(self.mask.len().max(other.mask.len()), 0);
        self.mask.iter_mut().zip(&other.mask).for_each(|(word, other)| *word |= other);
        self.quota = self.quota.max(other.quota);
    }

    pub fn allowed(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len() * 64).filter(|cpu| self.mask[cpu / 64] >> (cpu % 64) & 1 == 1)
    }

    pub fn count(&self) -> usize {
        let allowed = self.allowed().count();
        allowed.min(self.quota.unwrap_or(allowed)).max(1)
    }
}
