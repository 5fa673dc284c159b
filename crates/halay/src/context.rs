//! What the calls of a rank share, and what those of one process set do.

use std::hash::Hasher;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use fnv::FnvHasher;
use halay_bootstrap::{Agent, Session, Topology};
use halay_core::launcher_connection::{RankMessage, abridged};
use halay_core::settings::Settings;
use halay_core::{Algorithm, DType, Error, ErrorKind, Log, Op, RankSet, Result};
use halay_kernels::Kernels;
use halay_schedule::{CostModel, Fabric};
use halay_transport::shm::Arena;
use halay_transport::{Channel, Pacer};

use crate::backend::Device;
use crate::diagnostics::Diagnostics;
use crate::status::Postmortem;

/// The identifier of the set of all ranks.
pub const WORLD: u64 = 0;

/// The channels of a process set. Each has links of its own.
#[derive(Clone, Copy)]
pub enum Traffic {
    Ordered,
    Batches,
    Negotiation,
}

/// One rank of a job.
pub struct Job {
    pub session: Session,
    pub settings: Settings,
    pub kernels: Arc<Kernels>,
    /// The start of a wait on one of the program's threads.
    pub pacer: Pacer,
    pub diagnostics: Arc<Diagnostics>,
    pub device: Option<Box<dyn Device>>,
    /// Made by the first `alloc`, if the system allows.
    pub arena: OnceLock<Option<Arc<Arena>>>,
    pub postmortem: Postmortem,
    /// The way to `halay run`, if this is the world that it started.
    agent: Option<Agent>,
    /// Why no call can begin any more, in any set.
    failure: OnceLock<Error>,
}

/// One rank of a process set. Below the API, a rank is a place in `members`.
pub struct Context {
    pub job: Arc<Job>,
    /// The same on all members.
    pub id: u64,
    /// Their ranks in the world, which messages use. Sorted.
    pub members: Arc<[usize]>,
    pub rank: usize,
    /// A number for each member, the same for those that share a host.
    pub hosts: Vec<usize>,
    pub model: CostModel,
    pub fusion_bytes: u64,
    /// See [`Counters::shared_bytes`](crate::Counters::shared_bytes).
    pub shared_bytes: AtomicU64,
    /// Why no call can begin any more in this set.
    failure: OnceLock<Error>,
    closing: AtomicBool,
}

impl Job {
    pub fn new(
        session: Session,
        settings: Settings,
        agent: Option<Agent>,
        device: Option<Box<dyn Device>>,
    ) -> Self {
        let topology = session.topology();
        warn_of_unused_tuning(topology, &settings);
        Job {
            kernels: Arc::new(Kernels::with_workers(topology.workers.clone())),
            pacer: topology.pacer(),
            diagnostics: Arc::new(Diagnostics::new(&session)),
            device,
            arena: OnceLock::new(),
            session,
            settings,
            postmortem: Postmortem::default(),
            agent,
            failure: OnceLock::new(),
        }
    }

    /// Says why a call has failed. The launcher itself sees only which rank exits first.
    #[cold]
    pub fn tell_launcher(&self, rank_message: &RankMessage) {
        self.agent
            .iter()
            .for_each(|agent| _ = crate::launcher_connection::send_once(agent, rank_message));
    }

    pub fn device(&self) -> Result<&dyn Device> {
        let lack = "this program was built with no GPU support; turn on Halay's feature `cuda`";
        self.device.as_deref().ok_or_else(|| Error::new(ErrorKind::Device, lack))
    }

    /// Refuses in a forked child. It comes before any lock, which a thread of the parent may hold.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.session.is_inherited() { Err(self.inherited()) } else { Ok(()) }
    }

    #[cold]
    fn inherited(&self) -> Error {
        let message = format!(
            "this process is a fork of rank {}, and cannot use its world; make all calls in the \
             process that called init",
            self.session.topology().rank()
        );
        Error::new(ErrorKind::InvalidCall, message)
    }
}

impl Context {
    /// `members` are sorted, and include this rank.
    pub fn new(job: Arc<Job>, id: u64, members: Arc<[usize]>) -> Self {
        let topology = job.session.topology();
        let (fabric, crowding) = (topology.fabric_among(&members), topology.crowding());
        let tuning = job.settings.tuning.filter(|tuning| tuning.fabric == fabric.kind());
        Context {
            rank: members.partition_point(|&member| member < topology.rank()),
            hosts: members.iter().map(|&member| topology.hosts()[member]).collect(),
            model: match tuning {
                Some(tuning) => CostModel::tuned(members.len(), fabric, crowding, &tuning),
                None => CostModel::new(members.len(), fabric, crowding),
            },
            fusion_bytes: tuning.map_or(job.settings.fusion_bytes, |tuning| tuning.fusion_bytes),
            job,
            id,
            members,
            shared_bytes: AtomicU64::new(0),
            failure: OnceLock::new(),
            closing: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The world's rank for a member. A broken peer may name one that does not exist.
    pub fn global(&self, rank: usize) -> usize {
        self.members.get(rank).copied().unwrap_or(rank)
    }

    pub fn globals(&self, ranks: impl Iterator<Item = usize>) -> RankSet {
        ranks.map_while(|rank| self.members.get(rank).copied()).collect()
    }

    /// Whom a call that is blocked on `channel` waits for. Only a GPU call can watch no link.
    pub fn awaited_on(&self, channel: &Channel) -> String {
        let peers = self.globals(channel.watched_peers());
        peers.first().map_or("its GPU".into(), |_| peers.to_string())
    }

    /// How messages name a rank of the world.
    pub fn label(&self, global: usize) -> String {
        self.job.session.topology().label(global)
    }

    pub fn own_label(&self) -> String {
        self.label(self.global(self.rank))
    }

    pub fn shares_memory_with(&self, rank: usize) -> bool {
        self.is_memory_shared_among(&[self.rank, rank].map(|rank| self.global(rank)))
    }

    pub fn shares_memory_with_all(&self) -> bool {
        self.is_memory_shared_among(&self.members)
    }

    fn is_memory_shared_among(&self, globals: &[usize]) -> bool {
        self.job.settings.own_transport.is_none()
            && self.job.session.topology().fabric_among(globals) == Fabric::SharedMemory
    }

    pub fn channel_number(&self, traffic: Traffic) -> u64 {
        self.id << 2 | traffic as u64
    }

    pub fn channel(&self, traffic: Traffic) -> Channel {
        self.job.session.channel(self.channel_number(traffic), self.members.clone(), self.rank)
    }

    /// The algorithm of an allreduce of `bytes`. That of a `fused` one must not depend on those.
    #[inline]
    pub fn algorithm(&self, dtype: DType, op: Op, bytes: usize, fused: bool) -> Algorithm {
        self.job.settings.algorithm.unwrap_or(self.model.choose(dtype, op, bytes, fused))
    }

    /// Whether a call may begin.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.failure.get().or(self.job.failure.get()).map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Makes every later call fail with `error`, unless an earlier one has that place. A rank that
    /// has left ends only the sets that it was in.
    pub fn refuse_calls(&self, error: &Error) {
        let is_first = self.failure.set(error.clone()).is_ok();
        let tell = |rank_message| self.job.tell_launcher(&rank_message);
        match error.kind() {
            ErrorKind::PeerLeft if is_first => tell(RankMessage::PeerLeft(error.into())),
            ErrorKind::PeerLeft | ErrorKind::ShutDown => {}
            kind => {
                self.job.failure.get_or_init(|| {
                    tell(match kind {
                        ErrorKind::Timeout if error.rank().is_none() => RankMessage::Stalled(
                            self.members.iter().copied().collect(),
                            abridged(error),
                        ),
                        _ => RankMessage::Failed(error.into()),
                    });
                    error.clone()
                });
            }
        }
        if error.kind() != ErrorKind::ShutDown {
            self.job.postmortem.write(&self.job, error);
        }
    }

    /// Fails the job, on every rank.
    pub fn spread(&self, error: Error) -> Error {
        self.job.session.fail(error.clone());
        error
    }

    /// Bars new calls, and tells those in progress to finish soon or fail.
    pub fn begin_closing(&self, why: &Error) {
        self.refuse_calls(why);
        self.closing.store(true, Ordering::SeqCst);
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::SeqCst)
    }
}

/// A tuning applies to the sets whose slowest link is of its kind, and a job may have no such link.
fn warn_of_unused_tuning(topology: &Topology, settings: &Settings) {
    let Some(tuning) = settings.tuning.filter(|_| topology.rank() == 0) else { return };
    let joins = |a, b| a != b && topology.fabric_among(&[a, b]).kind() == tuning.fabric;
    let mut hosts = topology.hosts().iter().enumerate();
    if !hosts.any(|(rank, &leader)| joins(leader, rank) || joins(0, rank)) {
        Log(settings.log).warn(format_args!(
            "HALAY_TUNING has no effect: it was measured on {} links, and this job has none; unset \
             it, or run `halay bench` with --save-tuning on these ranks",
            tuning.fabric
        ));
    }
}

/// A number of 60 bits that ranks can each work out from the same `words`.
pub fn fingerprint(words: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = FnvHasher::default();
    words.into_iter().for_each(|word| hasher.write(&word.to_le_bytes()));
    (hasher.finish() >> 4).max(WORLD + 1)
}
