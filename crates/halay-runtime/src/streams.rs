//! The queues of calls that a process set has, none of which can block another.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use halay_core::{Error, Result};
use parking_lot::Mutex;

use crate::call::{Call, DeviceBuffers};
use crate::context::Context;
use crate::counters::Counters;
use crate::device::SharedDevice;
use crate::messages::{DeviceMessages, Messages};
use crate::named::Named;
use crate::ordered::{Ordered, Started};

/// Keeps the identifier of a pair's stream apart from that of any set.
const PAIRS: u64 = u64::MAX;

pub struct Streams {
    pub ordered: Arc<Ordered>,
    pub named: Arc<Named>,
    pub device: SharedDevice,
    /// These are made on first use, since each holds a descriptor.
    started: OnceLock<Arc<Started>>,
    messages: OnceLock<Arc<Messages>>,
    /// Those of messages with no tag, by sender and receiver.
    pairs: Mutex<HashMap<(usize, usize), Arc<Ordered>>>,
    pub device_messages: Arc<DeviceMessages>,
}

impl Streams {
    pub fn new(context: Context, device: SharedDevice) -> Result<Self> {
        let (context, (started, messages, pairs)) = (Arc::new(context), Default::default());
        let named = Named::open(&context, &device)?;
        let ordered = Arc::new(Ordered::new(context, &device)?);
        let device_messages = Arc::new(DeviceMessages::new(&device));
        Ok(Streams { ordered, named, device, started, messages, pairs, device_messages })
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.ordered.context
    }

    #[inline]
    pub fn device_buffers(&self) -> Option<&dyn DeviceBuffers> {
        self.device.as_deref().map(|device| device as _)
    }

    /// Runs an ordered collective, after those that were started.
    #[inline(always)]
    pub fn run(&self, call: &mut Call) -> Result<()> {
        self.ordered.run(call, || self.wait_for_started(None))
    }

    #[cold]
    pub fn wait_for_started(&self, deadline: Option<std::time::Instant>) {
        let has_ended = || !self.ordered.has_started();
        self.started.get().inspect(|started| started.drive_until(has_ended, deadline));
    }

    #[inline]
    pub fn started(&self) -> Result<&Arc<Started>> {
        self.started.get().map_or_else(|| self.open(&self.started, Started::open), Ok)
    }

    #[inline]
    pub fn messages(&self) -> Result<&Arc<Messages>> {
        let open = |ordered: &Arc<Ordered>| Messages::open(&ordered.context, &self.device_messages);
        self.messages.get().map_or_else(|| self.open(&self.messages, open), Ok)
    }

    /// The stream from one member to another, which is a set of those two.
    pub fn pair(&self, from: usize, to: usize) -> Result<Arc<Ordered>> {
        let context = self.context();
        context.job.check_process()?;
        let mut pairs = self.pairs.lock();
        // Under the lock, so that closing misses none.
        context.check_open()?;
        Ok(match pairs.entry((from, to)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                let pair = Ordered::new(context.pair(PAIRS, from, to), &self.device)?;
                slot.insert(Arc::new(pair)).clone()
            }
        })
    }

    pub fn counters(&self) -> Counters {
        if self.context().job.check_process().is_err() {
            return Counters::default();
        }
        let mut counters = self.named.counters();
        counters.shared_bytes = self.context().shared_bytes.load(Ordering::Relaxed);
        let rdma = self.context().job.session.rdma_traffic();
        counters.rdma_sent_bytes = rdma.sent_bytes;
        counters.rdma_direct_sent_bytes = rdma.direct_sent_bytes;
        counters.rdma_direct_received_bytes = rdma.direct_received_bytes;
        let mut add = |(calls, bytes)| {
            counters.ordered_calls += calls;
            counters.bytes += bytes;
        };
        self.messages.get().inspect(|messages| add(messages.completed()));
        self.each_ordered(|stream| add(stream.completed()));
        counters
    }

    /// Bars new calls, and tells those in progress to finish soon or fail.
    pub fn begin_closing(&self, why: &Error) {
        self.context().begin_closing(why);
        self.each_ordered(|stream| stream.context.begin_closing(why));
        self.context().job.session.wake_sleepers();
    }

    /// Waits for the calls in progress, and returns how far each channel has got.
    pub fn settle(&self) -> Vec<(u64, u64)> {
        let mut finished = Vec::from(self.named.settle());
        self.started.get().inspect(|started| started.stop_background());
        finished.extend(self.messages.get().map(|messages| messages.settle()));
        self.device_messages.pairs().iter().for_each(|(_, started)| started.stop_background());
        self.each_ordered(|stream| finished.push(stream.settle()));
        self.device.iter().for_each(|device| device.drain(&self.identifiers()));
        finished
    }

    pub fn close(&self) {
        self.named.close();
        self.messages.get().inspect(|messages| messages.close());
        self.each_ordered(Ordered::close);
        self.device
            .iter()
            .for_each(|device| device.close(&self.context().job, &self.identifiers()));
    }

    /// That of the set, and those of its pairs.
    pub fn identifiers(&self) -> Vec<u64> {
        let mut identifiers = Vec::new();
        self.each_ordered(|stream| identifiers.push(stream.context.id));
        identifiers
    }

    #[cold]
    fn open<'a, T>(
        &self,
        slot: &'a OnceLock<T>,
        open: impl FnOnce(&Arc<Ordered>) -> Result<T>,
    ) -> Result<&'a T> {
        self.context().job.check_process()?;
        // Under the lock, so that it is opened once and closing does not miss it.
        let _pairs = self.pairs.lock();
        self.context().check_open()?;
        match slot.get() {
            Some(opened) => Ok(opened),
            None => open(&self.ordered).map(|opened| slot.get_or_init(|| opened)),
        }
    }

    fn each_ordered(&self, act: impl FnMut(&Ordered)) {
        let mut pairs: Vec<_> = self.pairs.lock().values().cloned().collect();
        pairs.extend(self.device_messages.pairs().into_iter().map(|(stream, _)| stream));
        pairs.iter().chain([&self.ordered]).map(|stream| &**stream).for_each(act);
    }
}
