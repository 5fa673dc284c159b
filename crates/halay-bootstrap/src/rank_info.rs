//! What each rank tells the others about itself.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::cores::Cores;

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
