//! Where a rank's streams of calls can be found from any thread, and its record made from them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use halay_bootstrap::{Meters, Session};
use halay_core::Error;
use halay_engine::Entry;
use parking_lot::Mutex;

use super::record::VERSION;
use super::{Journal, Operation, Record, Stream};
use crate::context::Context;
use crate::named::Engine;
use crate::signature::Signature;

const RECENT_KEPT: usize = 16;
const PENDING_KEPT: usize = 64;
const NAME_BYTES_SHOWN: usize = 200;
/// The unit of the coarse time, in which 32 bits last for 13 years.
const COARSE_NS: u64 = 100_000_000;
/// How a record names a pending join.
pub const JOIN: &str = "join";

pub struct Registry {
    /// It moves with the heartbeats, and spares ordered calls a look at the clock.
    coarse_time: AtomicU32,
    meters: Arc<Meters>,
    journals: Mutex<Vec<Weak<Journal>>>,
    engines: Mutex<Vec<Weak<Engine>>>,
}

impl Registry {
    pub fn new(session: &Session) -> Self {
        let (journals, engines) = Default::default();
        Registry { coarse_time: 0.into(), meters: session.meters(), journals, engines }
    }

    #[inline]
    pub fn coarse_time(&self) -> u32 {
        self.coarse_time.load(Ordering::Relaxed)
    }

    pub fn set_coarse_time(&self, now_ns: u64) {
        self.coarse_time.store((now_ns / COARSE_NS) as u32, Ordering::Relaxed);
    }

    pub fn open_journal(&self, context: &Context) -> Arc<Journal> {
        let journal = Arc::new(Journal::new(context.id, context.members.clone()));
        enrol(&self.journals, &journal);
        journal
    }

    pub fn add_engine(&self, engine: &Arc<Engine>) {
        enrol(&self.engines, engine);
    }

    pub fn engines(&self) -> Vec<Arc<Engine>> {
        living(&self.engines)
    }

    pub fn record(&self, now_ns: u64, failure: Option<&Error>) -> Record {
        let [sent_bytes_s, received_bytes_s] = self.meters.recent_rates().map(f64::round);
        let mut record = Record {
            version: VERSION,
            pid: std::process::id(),
            failure: failure.map(Error::to_string),
            sent_bytes_s,
            received_bytes_s,
            ..Record::default()
        };
        living(&self.journals).iter().for_each(|journal| self.add_ordered(&mut record, journal));
        self.engines().iter().for_each(|engine| add_named(&mut record, engine, now_ns));
        let age_s = |operation: &Operation| operation.age_s.unwrap_or(f64::INFINITY);
        record.pending.sort_by(|a, b| age_s(b).total_cmp(&age_s(a)));
        record.recent.sort_by(|a, b| age_s(a).total_cmp(&age_s(b)));
        record.pending.truncate(PENDING_KEPT);
        record.recent.truncate(RECENT_KEPT);
        record
    }

    fn add_ordered(&self, record: &mut Record, journal: &Journal) {
        let (set, completed) = (format!("{:x}", journal.set), journal.completed());
        // Copied first and worded later, since the stream may be making a call every microsecond.
        let current = journal.call(completed + 1);
        let last = (1..=completed).rev().take(RECENT_KEPT);
        let last = Vec::from_iter(last.filter_map(|sequence| journal.call(sequence)));
        let describe = |(signature, time): (Signature, u32)| Operation {
            call: signature.to_string(),
            set: set.clone(),
            sequence: Some(signature.sequence),
            age_s: Some(seconds(u64::from(self.coarse_time().saturating_sub(time)) * COARSE_NS)),
        };
        record.pending.extend(current.map(describe));
        record.pending_count += usize::from(current.is_some());
        record.recent.extend(last.into_iter().map(describe));
        let ranks = journal.members.iter().copied().collect();
        record.streams.push(Stream { set, ranks, begun: completed + u64::from(current.is_some()) });
    }
}

fn add_named(record: &mut Record, engine: &Engine, now_ns: u64) {
    let (context, mut history) = (engine.context(), engine.history());
    let set = format!("{:x}", context.id);
    history.sort_by_key(|&(_, submitted_ns, is_pending)| (is_pending, submitted_ns));
    let (done, pending) =
        history.split_at(history.partition_point(|&(.., is_pending)| !is_pending));
    let describe = |(entry, submitted_ns, _): &(Arc<Entry>, u64, bool)| {
        let name = &entry.name[..entry.name.floor_char_boundary(NAME_BYTES_SHOWN)];
        Operation {
            call: format!("{} {name:?}", entry.request.operation.kind),
            set: set.clone(),
            sequence: None,
            age_s: Some(seconds(now_ns.saturating_sub(*submitted_ns))),
        }
    };
    record.pending.extend(pending.iter().take(PENDING_KEPT).map(describe));
    record.pending_count += pending.len();
    record.recent.extend(done.iter().rev().take(RECENT_KEPT).map(describe));
    if engine.waits().iter().any(|(_, name)| name.is_none()) {
        record.pending.push(Operation { call: JOIN.into(), set, sequence: None, age_s: None });
        record.pending_count += 1;
    }
    for (rank, waited) in engine.counters().waited_for {
        *record.waited_for_s.entry(context.global(rank)).or_default() += waited.as_secs_f64();
    }
}

/// To the microsecond.
fn seconds(nanoseconds: u64) -> f64 {
    (nanoseconds / 1000) as f64 / 1e6
}

fn enrol<T>(list: &Mutex<Vec<Weak<T>>>, new: &Arc<T>) {
    let mut list = list.lock();
    list.retain(|known| known.strong_count() > 0);
    list.push(Arc::downgrade(new));
}

fn living<T>(list: &Mutex<Vec<Weak<T>>>) -> Vec<Arc<T>> {
    list.lock().iter().filter_map(Weak::upgrade).collect()
}
