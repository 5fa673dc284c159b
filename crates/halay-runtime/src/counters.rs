//! What a rank has done, in numbers.

use std::collections::BTreeMap;
use std::time::Duration;

/// What a rank has completed in one process set. `world.counters()` gives it.
///
/// The two times cover named calls. They run from when this rank has submitted all of a batch
/// until the batch is done, and count no moment twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Ordered collectives, and messages sent or received.
    pub ordered_calls: u64,
    /// Named calls. A group is one.
    pub named_calls: u64,
    /// The transfers that those calls were fused into.
    pub named_batches: u64,
    /// The bytes of this rank's inputs, in both styles.
    pub bytes: u64,
    /// Those of them that were reduced where they lie, in buffers from `world.alloc`.
    pub shared_bytes: u64,
    /// The bytes that this rank has sent over RDMA. This and the next two cover all its sets.
    pub rdma_sent_bytes: u64,
    /// Those of them that the device read where they lay, with no copy.
    pub rdma_direct_sent_bytes: u64,
    /// The bytes that other ranks have written over RDMA where they belong, with no copy.
    pub rdma_direct_received_bytes: u64,
    /// Named calls that were agreed on by a number from the cache.
    pub cache_hits: u64,
    /// The bytes that this rank sent to negotiate.
    pub negotiation_bytes: u64,
    /// For each rank of the set that was ever the last to submit, how long this one waited for it.
    pub waited_for: BTreeMap<usize, Duration>,
    /// The time after every rank had submitted: negotiating, queueing and transferring.
    pub protocol_time: Duration,
}

impl Counters {
    /// Adds what some batches came to.
    pub(crate) fn absorb(&mut self, batches: Counters) {
        self.named_calls += batches.named_calls;
        self.named_batches += batches.named_batches;
        self.bytes += batches.bytes;
        self.protocol_time += batches.protocol_time;
        for (rank, waited) in batches.waited_for {
            *self.waited_for.entry(rank).or_default() += waited;
        }
    }
}
