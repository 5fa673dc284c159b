//! The streams of calls that a process set has, none of which can block another.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use halay_core::{Error, Result};
use parking_lot::Mutex;

use crate::Counters;
use crate::call::Call;
use crate::context::{Context, fingerprint};
use crate::named::Engine;
use crate::ordered::Ordered;

/// Keeps the identifier of a stream of messages apart from that of any set.
const MESSAGES: u64 = u64::MAX;

pub struct Streams {
    pub ordered: Arc<Ordered>,
    pub engine: Arc<Engine>,
    /// By sender and receiver, made on first use.
    messages: Mutex<HashMap<(usize, usize), Arc<Ordered>>>,
}

impl Streams {
    pub fn new(context: Context) -> Result<Self> {
        let ordered = Arc::new(Ordered::new(Arc::new(context))?);
        Ok(Streams { engine: Engine::new(&ordered)?, ordered, messages: Mutex::default() })
    }

    /// Runs an ordered collective, after those that were started.
    #[inline(always)]
    pub fn run(&self, call: &mut Call) -> Result<()> {
        self.ordered.run(call, || self.engine.wait_for_started())
    }

    /// The stream from one member to another, which is a set of those two.
    pub fn messages(&self, from: usize, to: usize) -> Result<Arc<Ordered>> {
        let context = &self.ordered.context;
        context.job.check_process()?;
        let mut streams = self.messages.lock();
        // Under the lock, so that closing misses none.
        context.check_open()?;
        Ok(match streams.entry((from, to)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                let id = fingerprint([MESSAGES, context.id, from as u64, to as u64]);
                let members = [from.min(to), from.max(to)].map(|rank| context.global(rank));
                let pair = Context::new(context.job.clone(), id, members.into());
                slot.insert(Arc::new(Ordered::new(Arc::new(pair))?)).clone()
            }
        })
    }

    pub fn counters(&self) -> Counters {
        if self.ordered.context.job.check_process().is_err() {
            return Counters::default();
        }
        let mut counters = self.engine.counters();
        counters.shared_bytes = self.ordered.context.shared_bytes.load(Ordering::Relaxed);
        self.each_ordered(|stream| {
            let (calls, bytes) = stream.completed();
            counters.ordered_calls += calls;
            counters.bytes += bytes;
        });
        counters
    }

    /// Bars new calls, and tells those in progress to finish soon or fail.
    pub fn begin_closing(&self, why: &Error) {
        self.ordered.context.begin_closing(why);
        self.each_ordered(|stream| stream.context.begin_closing(why));
        self.ordered.context.job.session.wake_sleepers();
    }

    /// Waits for the calls in progress, and returns how far each channel has got.
    pub fn settle(&self) -> Vec<(u64, u64)> {
        let mut finished = vec![self.engine.settle()];
        self.each_ordered(|stream| finished.push(stream.settle()));
        self.ordered.context.job.device.iter().for_each(|device| device.drain(&self.identifiers()));
        finished
    }

    pub fn close(&self) {
        self.engine.close();
        self.each_ordered(Ordered::close);
        let job = &self.ordered.context.job;
        job.device.iter().for_each(|device| device.close(job, &self.identifiers()));
    }

    /// That of the set, and those of its streams of messages.
    pub fn identifiers(&self) -> Vec<u64> {
        let mut identifiers = Vec::new();
        self.each_ordered(|stream| identifiers.push(stream.context.id));
        identifiers
    }

    fn each_ordered(&self, act: impl FnMut(&Ordered)) {
        let messages: Vec<_> = self.messages.lock().values().cloned().collect();
        messages.iter().chain([&self.ordered]).map(|stream| &**stream).for_each(act);
    }
}
