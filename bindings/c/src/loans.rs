//! The memory that named calls hold. In Rust the borrow checker keeps other calls off it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::status::{Result, invalid};

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::new());
/// Spares ordered calls the lock while nothing is lent.
static ANY_LENT: AtomicBool = AtomicBool::new(false);

/// The buffers of one named call. Dropping it gives them back.
pub(crate) struct Loans {
    call: Arc<str>,
    held: Vec<(bool, Key)>,
}

/// A buffer's first address, and a number that tells apart those that share it.
type Key = (usize, u64);

struct Loan {
    end: usize,
    call: Arc<str>,
}

struct Ledger {
    /// None overlaps another.
    written: BTreeMap<Key, Loan>,
    read: BTreeMap<Key, Loan>,
    /// At least the bytes of the longest in `read`, which bounds a search.
    longest_read: usize,
    made: u64,
}

/// Refuses to write what a named call holds, or to read what one writes.
#[inline]
pub(crate) fn check(name: &str, addresses: &Range<usize>, writes: bool) -> Result {
    match ANY_LENT.load(Ordering::Relaxed) {
        true => LEDGER.lock().check(name, addresses, writes, None),
        false => Ok(()),
    }
}

impl Loans {
    pub fn new(call: &str) -> Self {
        Loans { call: call.into(), held: Vec::new() }
    }

    pub fn take(&mut self, name: &str, addresses: Range<usize>, writes: bool) -> Result {
        if !addresses.is_empty() {
            let mut ledger = LEDGER.lock();
            ledger.check(name, &addresses, writes, Some(&self.call))?;
            self.held.push((writes, ledger.add(addresses, writes, self.call.clone())));
            ANY_LENT.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        let mut ledger = LEDGER.lock();
        self.held.iter().for_each(|&(writes, key)| ledger.remove(writes, key));
        ANY_LENT.store(!(ledger.written.is_empty() && ledger.read.is_empty()), Ordering::Relaxed);
    }
}

impl Ledger {
    const fn new() -> Self {
        Ledger { written: BTreeMap::new(), read: BTreeMap::new(), longest_read: 0, made: 0 }
    }

    fn check(&self, name: &str, at: &Range<usize>, writes: bool, own: Option<&Arc<str>>) -> Result {
        match self.holder(at, writes) {
            None => Ok(()),
            Some(call) if own.is_some_and(|own| Arc::ptr_eq(own, call)) => {
                Err(invalid(format!("{name} overlaps another buffer of this call")))
            }
            Some(call) => Err(invalid(format!(
                "{name} overlaps a buffer of the named call {call:?}; halay_wait for that first"
            ))),
        }
    }

    fn holder(&self, at: &Range<usize>, writes: bool) -> Option<&Arc<str>> {
        if at.is_empty() {
            return None;
        }
        let (first, end) = ((at.start.saturating_sub(self.longest_read), 0), (at.end, 0));
        let written = self.written.range(..end).next_back();
        let read = writes.then(|| self.read.range(first..end).rev()).into_iter().flatten();
        let mut loans = written.into_iter().chain(read).map(|(_, loan)| loan);
        loans.find(|loan| loan.end > at.start).map(|loan| &loan.call)
    }

    fn add(&mut self, at: Range<usize>, writes: bool, call: Arc<str>) -> Key {
        self.made += 1;
        if !writes {
            self.longest_read = self.longest_read.max(at.len());
        }
        let key = (at.start, self.made);
        self.side(writes).insert(key, Loan { end: at.end, call });
        key
    }

    fn remove(&mut self, writes: bool, key: Key) {
        self.side(writes).remove(&key);
        if self.read.is_empty() {
            self.longest_read = 0;
        }
    }

    fn side(&mut self, writes: bool) -> &mut BTreeMap<Key, Loan> {
        if writes { &mut self.written } else { &mut self.read }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries every three uses of six bytes, against a comparison of each pair.
    #[test]
    fn the_ledger_finds_exactly_the_conflicts() {
        let ranges = (0..6).flat_map(|start| (start + 1..=6).map(move |end| start..end));
        let uses: Vec<_> = ranges.flat_map(|at| [(at.clone(), false), (at, true)]).collect();
        let conflict = |(a, a_writes): &(Range<usize>, bool), (b, b_writes): &(Range<_>, bool)| {
            (a_writes | b_writes) && a.start < b.end && b.start < a.end
        };
        for first in &uses {
            for second in uses.iter().filter(|second| !conflict(first, second)) {
                let mut ledger = Ledger::new();
                let key = ledger.add(first.0.clone(), first.1, "first".into());
                ledger.add(second.0.clone(), second.1, "second".into());
                for third in &uses {
                    let expected = conflict(first, third) || conflict(second, third);
                    assert_eq!(ledger.holder(&third.0, third.1).is_some(), expected);
                }
                ledger.remove(first.1, key);
                for third in &uses {
                    assert_eq!(ledger.holder(&third.0, third.1).is_some(), conflict(second, third));
                }
            }
        }
    }
}
