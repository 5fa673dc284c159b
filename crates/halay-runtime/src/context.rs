//! What the calls of a rank share, and what those of one process set do.

use std::fmt::Display;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use halay_bootstrap::{Agent, ENCRYPTED, Session, Topology};
use halay_core::launcher_connection::{RankMessage, abridged};
use halay_core::settings::Settings;
use halay_core::{Algorithm, DType, Error, ErrorKind, Log, Op, RankSet, Result};
use halay_engine::Kind;
use halay_kernels::Kernels;
use halay_schedule::{CostModel, Fabric};
use halay_transport::shm::Arena;
use halay_transport::{Channel, Pacer};
use parking_lot::Mutex;

use crate::diagnostics::Diagnostics;
use crate::residuals::Residuals;
use crate::signature::{Signature, fingerprint};

/// The channels of a process set. Each has links of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Ordered,
    Batches,
    /// Small batches that overtake a large one.
    Urgent,
    Negotiation,
    /// Messages with tags, and the replies to their senders.
    Messages,
    Replies,
}

/// One rank of a job.
pub struct Job {
    pub session: Session,
    pub settings: Settings,
    pub kernels: Arc<Kernels>,
    /// The start of a wait on one of the program's threads.
    pub pacer: Pacer,
    pub diagnostics: Arc<Diagnostics>,
    /// Made by the first `alloc`, if the system allows.
    pub arena: OnceLock<Option<Arc<Arena>>>,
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
    /// Their ranks in the world, which messages use.
    pub members: Arc<[usize]>,
    pub rank: usize,
    /// A number for each member, the same for those that share a host.
    pub hosts: Vec<usize>,
    pub model: CostModel,
    pub fusion_bytes: u64,
    /// The bytes that were reduced where they lie.
    pub shared_bytes: AtomicU64,
    pub(crate) residuals: Mutex<Residuals>,
    /// Set by an interface that has words of its own.
    pub vocabulary: OnceLock<Vocabulary>,
    /// In nanoseconds. 0 is the job's, and the greatest is none.
    stall_timeout_ns: AtomicU64,
    /// Why no call can begin any more in this set.
    failure: OnceLock<Error>,
    closing: AtomicBool,
}

/// How an interface speaks of a set and its calls. It says itself which call has failed.
pub struct Vocabulary {
    /// Such as `group "dp"`.
    pub set: String,
    pub name_of: fn(Kind) -> &'static str,
}

impl Job {
    pub fn new(session: Session, settings: Settings, agent: Option<Agent>) -> Self {
        let topology = session.topology();
        warn_of_unused_tuning(topology, &settings);
        Job {
            kernels: Arc::new(Kernels::with_workers(topology.workers.clone())),
            pacer: topology.pacer(),
            diagnostics: Arc::new(Diagnostics::new(&session, &settings)),
            arena: OnceLock::new(),
            session,
            settings,
            agent,
            failure: OnceLock::new(),
        }
    }

    /// Says why a call has failed. The launcher itself sees only which rank exits first.
    #[cold]
    pub fn report_failure(&self, error: &Error) {
        self.tell_launcher(&RankMessage::Failed(error.into()));
    }

    fn tell_launcher(&self, rank_message: &RankMessage) {
        self.agent
            .iter()
            .for_each(|agent| _ = crate::launcher_connection::send_once(agent, rank_message));
    }

    /// Only rank 0 opens `path`, and has the other ranks record.
    pub fn start_timeline(&self, path: &Path) -> Result<()> {
        self.check_process()?;
        self.diagnostics.start_timeline(self.session.topology(), &self.settings, path)
    }

    pub fn stop_timeline(&self) -> Result<()> {
        self.check_process()?;
        self.diagnostics.stop_timeline()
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
    /// `members` include this rank.
    pub fn new(job: Arc<Job>, id: u64, members: Arc<[usize]>) -> Self {
        let topology = job.session.topology();
        let (fabric, crowding) = (topology.fabric_among(&members), topology.crowding());
        let tuning = job.settings.tuning.filter(|tuning| tuning.fabric == fabric.kind());
        let hosts = job.settings.simulated_hosts.as_deref().unwrap_or(topology.hosts());
        Context {
            rank: members.iter().take_while(|&&member| member != topology.rank()).count(),
            hosts: members.iter().map(|&member| hosts[member]).collect(),
            model: match tuning {
                Some(tuning) => CostModel::tuned(members.len(), fabric, crowding, &tuning),
                None => CostModel::new(members.len(), fabric, crowding),
            },
            fusion_bytes: tuning.map_or(job.settings.fusion_bytes, |tuning| tuning.fusion_bytes),
            job,
            id,
            members,
            shared_bytes: AtomicU64::new(0),
            residuals: Mutex::default(),
            vocabulary: OnceLock::new(),
            stall_timeout_ns: AtomicU64::new(0),
            failure: OnceLock::new(),
            closing: AtomicBool::new(false),
        }
    }

    /// The set of two members in which one sends to the other. `salt` tells such sets apart.
    pub fn pair(&self, salt: u64, from: usize, to: usize) -> Arc<Context> {
        let id = fingerprint([salt, self.id, from as u64, to as u64]);
        let members = [from.min(to), from.max(to)].map(|rank| self.global(rank));
        Arc::new(Context::new(self.job.clone(), id, members.into()))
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

    /// How messages name an ordered call.
    pub fn describe(&self, signature: Signature) -> String {
        match self.vocabulary.get() {
            Some(words) => signature.unnumbered((words.name_of)(signature.operation.kind)),
            None => signature.to_string(),
        }
    }

    /// What follows the name of a call to say which set it is in, if anything does.
    pub fn place(&self) -> String {
        self.vocabulary.get().map(|words| format!(" in {}", words.set)).unwrap_or_default()
    }

    /// Says which `call` an error concerns, unless the interface does.
    #[cold]
    pub fn about(&self, call: impl Display, error: Error) -> Error {
        if self.vocabulary.get().is_some() { error } else { error.during(call) }
    }

    /// Refuses what is not another member.
    pub fn check_peer(&self, peer: usize) -> Result<()> {
        let message = match self.size() - 1 {
            last if peer > last => format!("there is no rank {peer}; the last is {last}"),
            _ if peer == self.rank => {
                "a rank cannot send to itself; copy the buffer instead".into()
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidCall, message))
    }

    /// How long a call may wait with nothing moving.
    pub fn stall_timeout(&self) -> Option<Duration> {
        match self.stall_timeout_ns.load(Ordering::Relaxed) {
            0 => self.job.settings.stall_timeout,
            u64::MAX => None,
            nanoseconds => Some(Duration::from_nanos(nanoseconds)),
        }
    }

    /// Replaces the job's for this set. With none, its calls also wait with no warning.
    pub fn set_stall_timeout(&self, timeout: Option<Duration>) {
        let nanoseconds = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.stall_timeout_ns.store(nanoseconds.unwrap_or(u64::MAX).max(1), Ordering::Relaxed);
    }

    /// How often a call that waits says so.
    pub fn stall_warn(&self) -> Option<Duration> {
        self.job.settings.stall_warn.filter(|_| !self.may_wait_for_ever())
    }

    pub fn may_wait_for_ever(&self) -> bool {
        self.stall_timeout_ns.load(Ordering::Relaxed) == u64::MAX
    }

    pub fn spans_hosts(&self) -> bool {
        self.hosts.iter().any(|&host| host != self.hosts[0])
    }

    pub fn shares_memory_with_all(&self) -> bool {
        self.job.settings.own_transport.is_none()
            && self.job.session.topology().fabric_among(&self.members) == Fabric::SharedMemory
    }

    pub fn channel_number(&self, traffic: Traffic) -> u64 {
        self.id << 3 | traffic as u64
    }

    /// Negotiation has names in it, and is deserialised.
    pub fn channel(&self, traffic: Traffic) -> Channel {
        self.open_channel(traffic, if traffic == Traffic::Negotiation { ENCRYPTED } else { 0 })
    }

    /// Where calls that only copy bytes go, if the usual links may be in the clear. Any bytes may be an
    /// object, and unpickling one that was changed on its way could run an attacker's code.
    pub fn channel_for_bytes(&self, traffic: Traffic) -> Option<Channel> {
        let is_needed = self.job.session.topology().has_clear_links(&self.members);
        is_needed.then(|| self.open_channel(traffic, ENCRYPTED))
    }

    fn open_channel(&self, traffic: Traffic, flags: u64) -> Channel {
        self.job.session.channel(
            self.channel_number(traffic) | flags,
            self.members.clone(),
            self.rank,
        )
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
            ErrorKind::PeerLeft | ErrorKind::ShutDown => return,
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
        self.job.diagnostics.write_postmortem(error);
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
