//! Where a rank's streams of calls can be found from any thread, and its record made from them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use halay_bootstrap::{Meters, Session};
use halay_core::Error;
use halay_engine::census::Wait;
use parking_lot::{Mutex, MutexGuard};

use super::call_clock::CallClock;
use super::record::VERSION;
use super::{Journal, Operation, Record, Stream};
use crate::signature::Signature;

pub const RECENT_KEPT: usize = 16;
pub const PENDING_KEPT: usize = 64;
const LINKS_KEPT: usize = 64;
/// The unit of the coarse time, in which 32 bits last for 13 years.
const COARSE_NS: u64 = 100_000_000;
/// How a record names a pending join.
pub const JOIN: &str = "join";

/// A queue of calls that has no journal.
pub trait CallQueue: Send + Sync {
    /// What a census should hear of.
    fn waits(&self) -> Vec<Wait> {
        Vec::new()
    }

    fn add_to(&self, record: &mut Record, now_ns: u64);
}

pub struct Registry {
    /// It moves with the heartbeats, and spares ordered calls a look at the clock.
    coarse_time: AtomicU32,
    meters: Arc<Meters>,
    pub call_clock: CallClock,
    /// The finished calls that are in none of the `journals`.
    calls: AtomicU64,
    journals: Mutex<Vec<Arc<Journal>>>,
    queues: Mutex<Vec<Weak<dyn CallQueue>>>,
}

impl Registry {
    pub fn new(session: &Session) -> Self {
        let (coarse_time, call_clock, calls, journals, queues) = Default::default();
        Registry { coarse_time, meters: session.meters(), call_clock, calls, journals, queues }
    }

    /// Notes finished calls that have no journal.
    #[inline]
    pub fn count_calls(&self, calls: u64) {
        self.calls.fetch_add(calls, Ordering::Relaxed);
    }

    #[inline]
    pub fn coarse_time(&self) -> u32 {
        self.coarse_time.load(Ordering::Relaxed)
    }

    pub fn set_coarse_time(&self, now_ns: u64) {
        self.coarse_time.store((now_ns / COARSE_NS) as u32, Ordering::Relaxed);
    }

    pub fn open_journal(&self, set: u64, members: Arc<[usize]>) -> Arc<Journal> {
        let journal = Arc::new(Journal::new(set, members));
        self.open_journals().push(journal.clone());
        journal
    }

    pub fn add_queue(&self, queue: Arc<dyn CallQueue>) {
        let mut queues = self.queues.lock();
        queues.retain(|known| known.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
    }

    pub fn queues(&self) -> Vec<Arc<dyn CallQueue>> {
        self.queues.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn record(&self, now_ns: u64, failure: Option<&Error>) -> Record {
        let [sent_bytes_s, received_bytes_s] = self.meters.recent_rates().map(f64::round);
        let [sent_bytes, received_bytes] = self.meters.totals();
        let (in_calls, in_calls_share) = self.call_clock.read();
        let mut record = Record {
            version: VERSION,
            pid: std::process::id(),
            failure: failure.map(Error::to_string),
            sent_bytes_s,
            received_bytes_s,
            sent_bytes,
            received_bytes,
            reconnections: self.meters.reconnections(),
            in_calls_s: seconds(in_calls.as_nanos() as u64),
            in_calls_share: (in_calls_share * 1e3).round() / 1e3,
            links: self.meters.link_loads(),
            ..Record::default()
        };
        record.links.sort_by(|a, b| b.busy_share.total_cmp(&a.busy_share));
        record.links.truncate(LINKS_KEPT);
        let journals = self.open_journals();
        record.calls = self.calls.load(Ordering::Relaxed);
        journals.iter().for_each(|journal| self.add_ordered(&mut record, journal));
        drop(journals);
        self.queues().iter().for_each(|queue| queue.add_to(&mut record, now_ns));
        let age_s = |operation: &Operation| operation.age_s.unwrap_or(f64::INFINITY);
        record.pending.sort_by(|a, b| age_s(b).total_cmp(&age_s(a)));
        record.recent.sort_by(|a, b| age_s(a).total_cmp(&age_s(b)));
        record.pending.truncate(PENDING_KEPT);
        record.recent.truncate(RECENT_KEPT);
        record
    }

    /// Drops those whose streams are gone, and keeps their count of calls.
    fn open_journals(&self) -> MutexGuard<'_, Vec<Arc<Journal>>> {
        let mut journals = self.journals.lock();
        for closed in journals.extract_if(.., |journal| Arc::strong_count(journal) == 1) {
            self.count_calls(closed.completed());
        }
        journals
    }

    fn add_ordered(&self, record: &mut Record, journal: &Journal) {
        let (set, completed) = (format!("{:x}", journal.set), journal.completed());
        // Copied first and worded later, since the stream may be making a call every microsecond.
        let current = journal.call(completed + 1);
        let last = (1..=completed).rev().take(RECENT_KEPT);
        let last = Vec::from_iter(last.filter_map(|sequence| journal.call(sequence)));
        let describe = |(signature, time): (Signature, u32)| Operation {
            call: match journal.caller_of(signature.sequence) {
                Some(caller) => format!("Halay's own {signature} in {caller}"),
                None => signature.to_string(),
            },
            set: set.clone(),
            sequence: Some(signature.sequence),
            age_s: Some(seconds(u64::from(self.coarse_time().saturating_sub(time)) * COARSE_NS)),
        };
        record.calls += completed;
        record.pending.extend(current.map(describe));
        record.pending_count += usize::from(current.is_some());
        record.recent.extend(last.into_iter().map(describe));
        let ranks = journal.members.iter().copied().collect();
        record.streams.push(Stream { set, ranks, begun: completed + u64::from(current.is_some()) });
    }
}

/// To the microsecond.
pub fn seconds(nanoseconds: u64) -> f64 {
    (nanoseconds / 1000) as f64 / 1e6
}
