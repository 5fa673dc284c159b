//! What a rank keeps for its GPU, and the two threads that serve it.
//!
//! `halay-gpu` issues the batches of all process sets to NCCL, in the job's one order. It can block
//! in the driver behind a kernel whose peer has died, so `halay-gpu-watch` does nothing that waits
//! for the GPU: it retires finished work, and aborts the communicators when work cannot finish.

mod issuer;
mod lifecycle;
mod order;
mod watch;
mod workspace;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::{Arc, OnceLock, Weak};

use halay_core::{Error, Log, Result};
use halay_cuda::nccl::{Communicator, Nccl, UniqueId};
use halay_cuda::{Device, Event, Pinned, Stream};
use parking_lot::{Condvar, Mutex};

pub use self::issuer::{StreamAccess, Task};
pub use self::lifecycle::Gpu;
use self::order::Order;
pub use self::workspace::Workspace;
use super::handover::StreamHandover;
use halay_runtime::context::Context;
use halay_runtime::signature::Signature;

const LEAST_PINNED_BYTES: usize = 16 << 10;

pub struct DeviceQueue {
    pub device: Arc<Device>,
    /// NCCL's one stream, which keeps its kernels in the order that they were issued.
    pub main: Stream,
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
    /// Each signals the issuer, the watch, or threads that wait for those.
    to_issuer: Condvar,
    to_watch: Condvar,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    order: Order<Task>,
    issuing: Option<Origin>,
    /// By channel, until its device batch asks.
    outcomes: HashMap<u64, Result<()>>,
    enqueued: Vec<Arc<Enqueued>>,
    /// For the issuer to drop, since an owner's destructor may wait for the GPU.
    retired: Vec<Arc<Enqueued>>,
    /// Events whose passing must wake a rank's sleepers.
    alarms: Vec<(Arc<Event>, Weak<Context>)>,
    /// By set.
    communicators: HashMap<u64, Arc<Communicator>>,
    failure: Option<Error>,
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
            nccl: OnceLock::new(),
            workspace: Mutex::default(),
            ids: Mutex::default(),
            spare_pinned: Mutex::default(),
            announced: Mutex::default(),
            state: Mutex::default(),
            to_issuer: Condvar::new(),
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

    /// Ends a batch's work with what `stream` now holds, and keeps its memory until that is done.
    pub fn launch(
        &self,
        stream: &Stream,
        origin: Origin,
        handovers: Vec<Arc<StreamHandover>>,
        pinned: Vec<Pinned>,
    ) -> Result<()> {
        let done = Arc::new(stream.mark()?);
        handovers.iter().for_each(|handover| handover.end_at(&done));
        let (needs_peers, pinned) = (std::ptr::eq(stream, &self.main), pinned.into());
        let work = Enqueued { origin, done, needs_peers, _handovers: handovers, pinned };
        let mut state = self.state.lock();
        if !state.needs_watching() {
            self.to_watch.notify_one();
        }
        state.enqueued.push(Arc::new(work));
        Ok(())
    }

    /// Wakes the sleepers of `origin`'s rank once `event` has passed.
    pub fn set_alarm(&self, event: &Arc<Event>, origin: &Origin) {
        self.state.lock().alarms.push((event.clone(), origin.context.clone()));
        self.to_watch.notify_one();
    }
}

impl State {
    fn needs_watching(&self) -> bool {
        !self.enqueued.is_empty() || !self.alarms.is_empty() || self.issuing.is_some()
    }
}
