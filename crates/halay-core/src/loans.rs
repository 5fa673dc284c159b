//! The memory that a binding's calls hold. In Rust, the borrow checker keeps other calls off it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

static LEDGER: Mutex<LoanTable> = Mutex::new(LoanTable::new());
/// Spares [`check`] the lock while nothing is lent.
static ANY_LENT: AtomicBool = AtomicBool::new(false);

/// One buffer of a call. Dropping it gives the buffer back.
pub struct Loan(Option<(bool, Key)>);

/// Who has a buffer's memory already. It prints as the end of "the buffer overlaps".
pub enum Holder {
    /// The call that asks for it.
    SameCall,
    /// The call of this name.
    Other(Arc<str>),
}

/// A buffer's first address, and a number that tells apart those that share it.
type Key = (usize, u64);

struct Entry {
    end: usize,
    call: Arc<str>,
}

struct LoanTable {
    /// None overlaps another.
    written: BTreeMap<Key, Entry>,
    read: BTreeMap<Key, Entry>,
    /// At least the bytes of the longest in `read`, which bounds a search.
    longest_read: usize,
    made: u64,
}

/// Refuses to write what a call holds, or to read what one writes.
#[inline]
pub fn check(addresses: &Range<usize>, writes: bool) -> Result<(), Holder> {
    let holder = || LEDGER.lock().holder(addresses, writes).cloned();
    ANY_LENT.load(Ordering::Relaxed).then(holder).flatten().map(Holder::Other).map_or(Ok(()), Err)
}

impl Loan {
    /// Holds `addresses` if they pass [`check`]. The buffers of a call give clones of one name.
    pub fn take(call: &Arc<str>, addresses: Range<usize>, writes: bool) -> Result<Self, Holder> {
        if addresses.is_empty() {
            return Ok(Loan(None));
        }
        let mut table = LEDGER.lock();
        match table.holder(&addresses, writes) {
            Some(holder) if Arc::ptr_eq(holder, call) => Err(Holder::SameCall),
            Some(holder) => Err(Holder::Other(holder.clone())),
            None => {
                ANY_LENT.store(true, Ordering::Relaxed);
                Ok(Loan(Some((writes, table.add(addresses, writes, call.clone())))))
            }
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some((writes, key)) = self.0 else { return };
        let mut table = LEDGER.lock();
        table.remove(writes, key);
        ANY_LENT.store(!(table.written.is_empty() && table.read.is_empty()), Ordering::Relaxed);
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::SameCall => {
                f.write_str("another buffer of this call; give each its own memory")
            }
            Holder::Other(call) if call.is_empty() => {
                f.write_str("a buffer of a started call; wait for that first")
            }
            Holder::Other(call) => {
                write!(f, "a buffer of the named call {call:?}; wait for that first")
            }
        }
    }
}

impl LoanTable {
    const fn new() -> Self {
        LoanTable { written: BTreeMap::new(), read: BTreeMap::new(), longest_read: 0, made: 0 }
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
        self.side(writes).insert(key, Entry { end: at.end, call });
        key
    }

    fn remove(&mut self, writes: bool, key: Key) {
        self.side(writes).remove(&key);
        if self.read.is_empty() {
            self.longest_read = 0;
        }
    }

    fn side(&mut self, writes: bool) -> &mut BTreeMap<Key, Entry> {
        if writes { &mut self.written } else { &mut self.read }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries every three uses of six bytes, against a comparison of each pair.
    #[test]
    fn the_table_finds_exactly_the_conflicts() {
        let ranges = (0..6).flat_map(|start| (start + 1..=6).map(move |end| start..end));
        let uses: Vec<_> = ranges.flat_map(|at| [(at.clone(), false), (at, true)]).collect();
        let conflict = |(a, a_writes): &(Range<usize>, bool), (b, b_writes): &(Range<_>, bool)| {
            (a_writes | b_writes) && a.start < b.end && b.start < a.end
        };
        for first in &uses {
            for second in uses.iter().filter(|second| !conflict(first, second)) {
                let mut table = LoanTable::new();
                let key = table.add(first.0.clone(), first.1, "first".into());
                table.add(second.0.clone(), second.1, "second".into());
                for third in &uses {
                    let expected = conflict(first, third) || conflict(second, third);
                    assert_eq!(table.holder(&third.0, third.1).is_some(), expected);
                }
                table.remove(first.1, key);
                for third in &uses {
                    assert_eq!(table.holder(&third.0, third.1).is_some(), conflict(second, third));
                }
            }
        }
    }
}
