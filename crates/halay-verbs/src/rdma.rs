//! The ports that one rank has opened.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::ByteCounts;
use crate::choice::{Endpoint, Options, Port, PortSettings, Verdict, choose, place_among_sharers};
use crate::ibv::Device;
use crate::link::Rail;
use crate::locked::{Budget, FAIR_RING_BYTES, LEAST_RING_BYTES, rail_bytes};
use crate::meeting::Record;
use crate::memory::{Memory, MemoryTable};

/// A rank's working RDMA ports, of which there is at least one.
pub struct Rdma {
    devices: Vec<Arc<Device>>,
    /// For each endpoint, the place of its device and how to use it.
    ports: Vec<(usize, PortSettings)>,
    pub(crate) endpoints: Vec<Endpoint>,
    /// The rank's place among those that prefer the same ports, and their number.
    pub(crate) among_sharers: (usize, usize),
    pub(crate) record: Record,
    pub(crate) resources: Arc<SharedResources>,
}

/// What a rank's links share.
pub struct SharedResources {
    pub options: Options,
    pub registry: Arc<MemoryTable>,
    pub traffic: ByteCounts<AtomicU64>,
    pub is_job_lost: AtomicBool,
}

/// How a rank stands in its job.
#[derive(Clone, Debug)]
pub struct RankPlace {
    /// The number of ranks.
    pub ranks: usize,
    /// Its place among the ranks on its host.
    pub local_rank: usize,
    /// For each of those, the cores that it may run on.
    pub cores: Vec<Vec<usize>>,
}

/// Why a rank has no RDMA.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Absence {
    /// The cause, and the fix if there is one.
    pub why: String,
    /// Whether a port is up and the user did not turn RDMA off, so that they may be expecting it.
    pub is_surprising: bool,
}

impl Absence {
    /// That of a machine which lists no port.
    pub fn of_devices() -> Self {
        Absence { why: "/sys/class/infiniband lists no device".into(), is_surprising: false }
    }
}

impl Rdma {
    /// Opens the ports that `options` allow, and makes a queue pair on each. Also gives a verdict on
    /// every port. libibverbs is loaded only if some port is worth opening.
    /// `warn` hears once why RDMA copies more than it should.
    pub fn open(
        options: Options,
        RankPlace { ranks, local_rank, cores }: RankPlace,
        warn: impl Fn(&str) + Send + Sync + 'static,
    ) -> (Result<Rdma, Absence>, Vec<Verdict>) {
        let mut verdicts = choose(Port::all(), &options, &cores[local_rank]);
        let is_surprising =
            !options.disabled && verdicts.iter().any(|verdict| verdict.port.objection().is_none());
        let own = &cores[local_rank];
        let sharers = cores.iter().filter(|other| other.iter().any(|core| own.contains(core)));
        let budget = Budget::of_this_process(ranks, own.len() >= 2 * sharers.count());
        let registry = MemoryTable::new(budget, options.relaxed_ordering, Box::new(warn)).into();
        let (traffic, is_job_lost) = Default::default();
        let resources = SharedResources { options, registry, traffic, is_job_lost };
        let mut rdma = Rdma {
            devices: Vec::new(),
            ports: Vec::new(),
            endpoints: Vec::new(),
            among_sharers: (0, 1),
            record: Record::default(),
            resources: resources.into(),
        };
        let mut opened = HashMap::new();
        for verdict in &mut verdicts {
            if let Err(why) = rdma.add(verdict, &mut opened) {
                verdict.gids = Err(why);
            }
        }
        rdma.among_sharers =
            place_among_sharers(&verdicts, &rdma.resources.options, &cores, local_rank);
        let outcome = match (rdma.endpoints.is_empty(), verdicts.is_empty()) {
            (false, _) => Ok(rdma),
            (true, true) => Err(Absence::of_devices()),
            (true, false) => Err(Absence { why: reasons(&verdicts), is_surprising }),
        };
        (outcome, verdicts)
    }

    /// The MTU of the open port with this name.
    pub fn mtu_bytes(&self, port: &str) -> Option<u32> {
        Some(self.endpoints.iter().find(|endpoint| endpoint.name == port)?.mtu_bytes)
    }

    /// Pins `memory` for as long as it lives, if it can.
    pub fn register(&self, memory: &mut Memory) {
        self.resources.registry.keep(memory, &self.devices);
    }

    /// What its links have carried.
    pub fn traffic(&self) -> ByteCounts {
        self.resources.traffic.read()
    }

    /// Notes that the job has failed, so that a link need not deliver its last bytes.
    pub fn abandon(&self) {
        self.resources.is_job_lost.store(true, Ordering::Relaxed);
    }

    /// The size of each ring of a new link with so many `rails`.
    pub(crate) fn ring_bytes(&self, rails: usize) -> usize {
        let bytes = self.budget().ring_bytes(rails);
        if self.budget().is_limited() && bytes < FAIR_RING_BYTES {
            let shortage = self.budget().shortage(self.budget().fair_bytes());
            self.resources
                .registry
                .warn_once(&format!("its rings have {} KiB; {shortage}", bytes >> 10));
        }
        bytes
    }

    /// A rail on the port at place `port`, with smaller rings if no more memory can be locked.
    pub(crate) fn rail(&self, port: usize, mut ring_bytes: usize) -> Result<Rail, String> {
        let (device, settings) = self.ports[port];
        loop {
            let lease = self.budget().lease_rail(ring_bytes);
            match Rail::new(
                &self.devices[device],
                settings,
                ring_bytes,
                lease,
                &self.resources.options,
            ) {
                Ok(rail) => return Ok(rail),
                Err(error)
                    if error.kind() == io::ErrorKind::OutOfMemory
                        && ring_bytes > LEAST_RING_BYTES =>
                {
                    ring_bytes /= 2
                }
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                    return Err(self.budget().shortage(rail_bytes(ring_bytes)));
                }
                Err(error) => {
                    return Err(format!(
                        "no queue pair can be made: {error}; check NCCL_IB_PKEY, `ulimit -n` and the rdma \
                         cgroup; in a container, give docker --device=/dev/infiniband --cap-add=IPC_LOCK"
                    ));
                }
            }
        }
    }

    fn add(
        &mut self,
        verdict: &Verdict,
        opened: &mut HashMap<String, usize>,
    ) -> Result<(), String> {
        let (port, gids) = (&verdict.port, verdict.gids.clone()?);
        if !opened.contains_key(&port.device) {
            self.devices.push(Device::open(&port.device)?);
            opened.insert(port.device.clone(), self.devices.len() - 1);
        }
        if self.budget().is_too_small() {
            return Err(self.budget().shortage(0));
        }
        let device = opened[&port.device];
        let limits = self.devices[device]
            .port(port.number)
            .map_err(|error| format!("it cannot be queried: {error}"))?;
        self.ports.push((device, self.resources.options.for_port(port)));
        self.rail(self.ports.len() - 1, LEAST_RING_BYTES).inspect_err(|_| _ = self.ports.pop())?;
        self.endpoints.push(Endpoint {
            name: port.name(),
            layer: port.layer,
            mbits_s: port.mbits_s,
            is_near: verdict.is_near,
            lid: port.lid,
            needs_gid: limits.needs_gid,
            mtu_bytes: limits.mtu_bytes,
            message_bytes: limits.message_bytes,
            gids,
        });
        Ok(())
    }

    fn budget(&self) -> &Budget {
        &self.resources.registry.budget
    }
}

/// The ports that are skipped, with those together that share a reason. Live ones come last, so
/// that the text ends with their fix.
fn reasons(verdicts: &[Verdict]) -> String {
    let (mut groups, mut verdicts) =
        (Vec::<(Vec<String>, &String)>::new(), Vec::from_iter(verdicts));
    verdicts.sort_by_key(|verdict| verdict.port.objection().is_none());
    for Verdict { port, gids, .. } in verdicts {
        let Err(why) = gids else { continue };
        match groups.iter_mut().find(|(_, known)| *known == why) {
            Some((names, _)) => names.push(port.name()),
            None => groups.push((vec![port.name()], why)),
        }
    }
    groups
        .iter()
        .map(|(names, why)| format!("{}: {why}", names.join(", ")))
        .collect::<Vec<_>>()
        .join("; ")
}
