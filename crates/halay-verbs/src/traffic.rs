//! Counting what a rank's links carry, and how much of it with no copy.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Totals over all of a rank's links.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByteCounts<T = u64> {
    /// All that was sent.
    pub sent_bytes: T,
    /// What of that the device read where it lay.
    pub direct_sent_bytes: T,
    /// What peers wrote where it belonged.
    pub direct_received_bytes: T,
}

impl ByteCounts<AtomicU64> {
    pub(crate) fn note_sent(&self, bytes: usize, is_direct: bool) {
        self.sent_bytes.fetch_add(bytes as u64, Relaxed);
        if is_direct {
            self.direct_sent_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    pub(crate) fn note_placed(&self, bytes: usize) {
        self.direct_received_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn read(&self) -> ByteCounts {
        ByteCounts {
            sent_bytes: self.sent_bytes.load(Relaxed),
            direct_sent_bytes: self.direct_sent_bytes.load(Relaxed),
            direct_received_bytes: self.direct_received_bytes.load(Relaxed),
        }
    }
}
