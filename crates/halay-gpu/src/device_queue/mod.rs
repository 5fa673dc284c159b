//! What a rank keeps for its GPU, and the three threads that serve it.
//!
//! `halay-gpu` does all that may wait for the GPU or for other ranks. `halay-gpu-poll` only asks the
//! driver and NCCL, and `halay-gpu-watch` does not even ask. No thread calls either under the lock
//! of the state.

mod connect;
mod issuer;
mod lifecycle;
mod order;
mod poller;
mod sole_channel;
mod watch;
mod workspace;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::{Arc, OnceLock, Weak};

use halay_core::{Error, Log, Result};
use halay_cuda::nccl::{Nccl, UniqueId};
use halay_cuda::{Device, Event, Pinned, Stream};
use parking_lot::{Condvar, Mutex};

use self::connect::Connected;
use self::issuer::Turn;
pub use self::issuer::{Step, Task};
pub use self::lifecycle::Gpu;
use self::order::Order;
use self::sole_channel::SoleChannel;
use self::watch::Abort;
use self::workspace::Workspace;
use super::handover::StreamHandover;
use halay_runtime::context::Context;
use halay_runtime::signature::Signature;

const LEAST_PINNED_BYTES: usize = 16 << 10;

pub struct DeviceQueue {
    pub device: Arc<Device>,
    pub sole_channel: SoleChannel,
    /// For every communicator that has no stream of its own. It keeps their kernels in order.
    main: Stream,
    /// For the path through host memory.
    pub to_host: Stream,
    pub to_gpu: Stream,
    nccl: OnceLock<Result<Nccl>>,
    workspace: Mutex<Option<Arc<Workspace>>>,
    /// For each set of which this rank is the first, what its communicator meets by.
    ids: Mutex<HashMap<u64, UniqueId>>,
    spare_pinned: Mutex<Vec<Pinned>>,
    announced: Mutex<HashSet<&'static str>>,
    state: Mutex<State>,
    /// Each signals one of the three threads, or those that wait for them.
    to_issuer: Condvar,
    to_poller: Condvar,
    to_watch: Condvar,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    order: Order<Task>,
    /// The batch whose turn it is, and that turn while no thread has it.
    issuing: Option<Origin>,
    paused: Option<Turn>,
    /// Whether the issuer is to take turns.
    is_summoned: bool,
    /// By channel, until its device batch asks.
    outcomes: HashMap<u64, Result<()>>,
    enqueued: Vec<Arc<Enqueued>>,
    /// For the issuer to drop, since an owner's destructor may wait for the GPU.
    retired: Vec<Arc<Enqueued>>,
    /// Events whose passing must wake a rank's sleepers.
    alarms: Vec<(Arc<Event>, Weak<Context>)>,
    /// By set.
    communicators: HashMap<u64, Connected>,
    failure: Option<Error>,
    abort: Option<Abort>,
    /// Whether the poller and the watch look at times.
    is_active: bool,
    /// The threads that wait for enqueued work.
    synchronizing: usize,
    is_stopping: bool,
}

/// Which batch some work is for.
#[derive(Clone)]
pub struct Origin {
    pub context: Weak<Context>,
    pub set: u64,
    pub channel: u64,
    pub signature: Signature,
}

/// Work on the GPU, and what must outlast it.
struct Enqueued {
    origin: Origin,
    done: Arc<Event>,
    needs_peers: bool,
    _handovers: Vec<Arc<StreamHandover>>,
    pinned: Mutex<Vec<Pinned>>,
}

impl DeviceQueue {
    fn new(device: Arc<Device>) -> Result<Self> {
        Ok(DeviceQueue {
            main: Stream::new(&device)?,
            to_host: Stream::new(&device)?,
            to_gpu: Stream::new(&device)?,
            device,
            sole_channel: SoleChannel::default(),
            nccl: OnceLock::new(),
            workspace: Mutex::default(),
            ids: Mutex::default(),
            spare_pinned: Mutex::default(),
            announced: Mutex::default(),
            state: Mutex::default(),
            to_issuer: Condvar::new(),
            to_poller: Condvar::new(),
            to_watch: Condvar::new(),
            changed: Condvar::new(),
        })
    }

    pub fn nccl(&self, context: &Context) -> Result<&Nccl> {
        let load = || Nccl::load(context.job.settings.nccl_library.as_deref());
        self.nccl.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// The same for both styles of call, since whichever goes first makes the communicator.
    pub fn unique_id(&self, context: &Context) -> Result<UniqueId> {
        let mut ids = self.ids.lock();
        let id =
            ids.get(&context.id).copied().map_or_else(|| self.nccl(context)?.unique_id(), Ok)?;
        Ok(*ids.entry(context.id).or_insert(id))
    }

    pub fn has_communicator(&self, set: u64) -> bool {
        self.state.lock().communicators.contains_key(&set)
    }

    /// Pinning is slow, so the memory of finished work is used again.
    pub fn pinned(&self, bytes: usize) -> Result<Pinned> {
        let bytes = bytes.max(LEAST_PINNED_BYTES).next_power_of_two();
        let mut spare = self.spare_pinned.lock();
        let found = spare.iter().position(|pinned| pinned.bytes() == bytes);
        let found = found.map(|place| spare.swap_remove(place));
        drop(spare);
        found.map_or_else(|| Pinned::new(&self.device, bytes), Ok)
    }

    /// Warns, unless this rank has done so on the `topic`.
    pub fn announce(&self, context: &Context, topic: &'static str, message: impl Display) {
        if self.announced.lock().insert(topic) {
            Log(context.job.settings.log).warn(message);
        }
    }

    /// As [`announce`](Self::announce), for what needs no action.
    pub fn inform(&self, context: &Context, topic: &'static str, message: impl Display) {
        if self.announced.lock().insert(topic) {
            Log(context.job.settings.log).info(message);
        }
    }

    /// Ends a batch's work at `done`, and keeps its memory until then.
    pub fn keep_until(
        &self,
        done: Arc<Event>,
        origin: Origin,
        needs_peers: bool,
        handovers: Vec<Arc<StreamHandover>>,
        pinned: Vec<Pinned>,
    ) {
        handovers.iter().for_each(|handover| handover.end_at(&done));
        let work =
            Enqueued { origin, done, needs_peers, _handovers: handovers, pinned: pinned.into() };
        let mut state = self.state.lock();
        state.enqueued.push(Arc::new(work));
        self.activate(&mut state);
    }

    /// Wakes the sleepers of `origin`'s rank once `event` has passed.
    pub fn set_alarm(&self, event: &Arc<Event>, origin: &Origin) {
        let mut state = self.state.lock();
        state.alarms.push((event.clone(), origin.context.clone()));
        self.activate(&mut state);
        self.to_poller.notify_one();
    }
}

impl State {
    fn has_work(&self) -> bool {
        !self.enqueued.is_empty() || !self.alarms.is_empty() || self.issuing.is_some()
    }

    /// The batch that the others wait for.
    fn oldest(&self) -> Option<Origin> {
        let stuck = self.enqueued.iter().find(|work| work.needs_peers).or(self.enqueued.first());
        stuck.map(|work| &work.origin).or(self.issuing.as_ref()).cloned()
    }
}
