//! The ports that one rank has opened.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::choice::{Endpoint, Options, Port, Verdict, choose};
use crate::ibv::Device;
use crate::link::Rail;
use crate::locked::{Budget, LEAST_RING_BYTES, rail_bytes};
use crate::meeting::Record;
use crate::memory::{Memories, Memory};

/// A rank's working RDMA ports, of which there is at least one.
pub struct Rdma {
    devices: Vec<Arc<Device>>,
    /// For each endpoint, the place of its device and its number there.
    ports: Vec<(usize, u8)>,
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) budget: Budget,
    pub(crate) rank_place: RankPlace,
    pub(crate) record: Record,
    pub(crate) resources: Arc<SharedResources>,
}

/// What a rank's links share.
pub struct SharedResources {
    pub options: Options,
    pub memories: Memories,
    pub is_job_lost: AtomicBool,
}

/// How a rank stands in its job.
#[derive(Clone, Debug)]
pub struct RankPlace {
    /// The number of ranks.
    pub ranks: usize,
    /// Its place among the ranks on its host, and their number.
    pub on_host: (usize, usize),
    /// The cores that it may run on.
    pub cores: Vec<usize>,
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
    pub fn open(options: Options, rank_place: RankPlace) -> (Result<Rdma, Absence>, Vec<Verdict>) {
        let mut verdicts = choose(Port::all(), &options, &rank_place.cores);
        let is_surprising =
            !options.disabled && verdicts.iter().any(|verdict| verdict.port.objection().is_none());
        let resources =
            SharedResources { options, memories: Memories::default(), is_job_lost: false.into() };
        let mut rdma = Rdma {
            devices: Vec::new(),
            ports: Vec::new(),
            endpoints: Vec::new(),
            budget: Budget::of_this_process(rank_place.ranks),
            rank_place,
            record: Record::default(),
            resources: resources.into(),
        };
        let mut opened = HashMap::new();
        for verdict in &mut verdicts {
            if let Err(why) = rdma.add(verdict, &mut opened) {
                verdict.gids = Err(why);
            }
        }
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

    /// Pins `memory` for as long as it lives. The error gives the cause and the fix.
    pub fn register(&self, memory: &mut Memory) -> Result<(), String> {
        // The kernel counts pages once for each registration.
        let bytes = memory.bytes().len().saturating_mul(self.devices.len());
        let lease = self
            .budget
            .lease_buffer(bytes)
            .ok_or_else(|| self.budget.shortage(bytes.saturating_mul(2)))?;
        self.resources
            .memories
            .register(memory, &self.devices, lease)
            .map_err(|error| self.explain(&error, bytes, "memory cannot be registered"))
    }

    /// Notes that the job has failed, so that a link need not deliver its last bytes.
    pub fn abandon(&self) {
        self.resources.is_job_lost.store(true, Ordering::Relaxed);
    }

    /// A rail on the port at place `port`, with smaller rings if no more memory can be locked.
    pub(crate) fn rail(&self, port: usize, mut ring_bytes: usize) -> Result<Rail, String> {
        let (device, number) = self.ports[port];
        loop {
            let lease = self.budget.lease_rail(ring_bytes);
            match Rail::new(
                (device, &self.devices[device]),
                number,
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
                Err(error) => {
                    return Err(self.explain(
                        &error,
                        rail_bytes(ring_bytes),
                        "no queue pair can be made",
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
        if self.budget.is_too_small() {
            return Err(self.budget.shortage(0));
        }
        let device = opened[&port.device];
        let limits = self.devices[device]
            .port(port.number)
            .map_err(|error| format!("it cannot be queried: {error}"))?;
        self.ports.push((device, port.number));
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

    fn explain(&self, error: &io::Error, wanted_bytes: usize, what: &str) -> String {
        match error.kind() {
            io::ErrorKind::OutOfMemory => self.budget.shortage(wanted_bytes),
            _ => format!(
                "{what}: {error}; check NCCL_IB_PKEY, `ulimit -n` and the rdma cgroup; in a container, give docker \
                 --device=/dev/infiniband --cap-add=IPC_LOCK"
            ),
        }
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
