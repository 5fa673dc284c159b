//! The last ordered calls of one stream, kept at the cost of three stores each.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use crate::signature::Signature;

/// Twice what is shown, since a busy writer overtakes a reader.
const SLOTS: usize = 32;

/// One thread at a time writes, and any may read.
pub struct Journal {
    pub set: u64,
    pub members: Arc<[usize]>,
    completed: AtomicU64,
    /// The signature's low half, which has its sequence; its high half; and a stamp of the sequence's
    /// low 32 bits and the time. They are written in that order and read in the other, so a slot
    /// whose two sequences agree is whole.
    slots: [[AtomicU64; 3]; SLOTS],
    /// The calls that Halay made for itself, and within which function, oldest first.
    labels: Mutex<VecDeque<(RangeInclusive<u64>, &'static str)>>,
}

/// Labels calls until it is dropped. One made within another's life does nothing.
pub struct Label<'a>(Option<&'a Journal>);

impl Journal {
    pub fn new(set: u64, members: Arc<[usize]>) -> Self {
        let (completed, slots, labels) = Default::default();
        Journal { set, members, completed, slots, labels }
    }

    /// Says that the calls from number `first` on are made by Halay, within its function `caller`.
    /// A user would look for them in vain in the program.
    pub fn label(&self, first: u64, caller: &'static str) -> Label<'_> {
        let mut labels = self.labels.lock();
        if labels.back().is_some_and(|(calls, _)| *calls.end() == u64::MAX) {
            return Label(None);
        }
        if labels.len() == SLOTS {
            labels.pop_front();
        }
        labels.push_back((first..=u64::MAX, caller));
        Label(Some(self))
    }

    pub fn caller_of(&self, sequence: u64) -> Option<&'static str> {
        let labels = self.labels.lock();
        labels.iter().find(|(calls, _)| calls.contains(&sequence)).map(|&(_, caller)| caller)
    }

    #[inline]
    pub fn begin(&self, signature: &Signature, time: u32) {
        let ([low, high, stamp], bits) = (self.slot(signature.sequence), signature.encode());
        low.store(bits as u64, Relaxed);
        high.store((bits >> 64) as u64, Release);
        stamp.store(signature.sequence << 32 | u64::from(time), Release);
    }

    #[inline]
    pub fn complete(&self, sequence: u64) {
        self.completed.store(sequence, Relaxed);
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    /// The call with this number and when it began, if it has begun and is not forgotten.
    pub fn call(&self, sequence: u64) -> Option<(Signature, u32)> {
        let [low, high, stamp] = self.slot(sequence);
        let (stamp, high, low) = (stamp.load(Acquire), high.load(Acquire), low.load(Relaxed));
        let signature = Signature::decode(sequence, u128::from(high) << 64 | u128::from(low))?;
        let is_whole = stamp >> 32 == u64::from(sequence as u32) && signature.sequence == sequence;
        (is_whole && sequence > 0).then_some((signature, stamp as u32))
    }

    #[inline]
    fn slot(&self, sequence: u64) -> &[AtomicU64; 3] {
        &self.slots[sequence as usize % SLOTS]
    }
}

impl Drop for Label<'_> {
    fn drop(&mut self) {
        if let Some(journal) = self.0
            && let Some((calls, _)) = journal.labels.lock().back_mut()
        {
            // A call that has failed stays pending.
            let (next, completed) = (journal.completed() + 1, journal.completed());
            *calls = *calls.start()..=journal.call(next).map_or(completed, |_| next);
        }
    }
}

#[cfg(test)]
mod tests {
    use halay_core::DType;
    use halay_engine::{Kind, Operation};

    use super::*;

    #[test]
    fn it_holds_the_last_calls_and_no_others() {
        let (journal, operation) =
            (Journal::new(0, [0].into()), Operation::new(Kind::Allreduce, DType::F32));
        let call = |sequence| Signature { sequence, operation, count: 3 * sequence, digest: 0 };
        (1..=100).for_each(|sequence| journal.begin(&call(sequence), sequence as u32));
        let held = Vec::from_iter((0..200).filter_map(|sequence| journal.call(sequence)));
        assert_eq!(held, Vec::from_iter((69..=100).map(|number| (call(number), number as u32))));
    }
}
