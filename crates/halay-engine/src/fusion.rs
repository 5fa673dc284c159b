//! Forming batches from the calls that all ranks have submitted.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::message::MESSAGE_BYTES;
use crate::{Arrival, Entry, Operation};

/// A batch completes as one, so less urgent calls may fill only this fraction of the limit.
const STOWAWAY_SHARE: u64 = 16;

/// A call that can run.
pub struct Agreed {
    pub entry: Arc<Entry>,
    pub latest: Arrival,
    pub has_absentees: bool,
}

/// The agreed calls that wait for a batch, queued by priority and by what may be fused.
pub struct Fusion {
    limit_bytes: u64,
    /// None is empty. Queues of one priority take turns, so that a busy one cannot starve another.
    levels: BTreeMap<Reverse<i32>, VecDeque<Queue>>,
}

struct Queue {
    operation: Operation,
    calls: VecDeque<Agreed>,
}

#[derive(Default)]
struct Batch {
    calls: Vec<Agreed>,
    bytes: u64,
    weight: usize,
}

impl Agreed {
    /// Its size, or for an uneven call that of no rows.
    pub fn bytes(&self) -> u64 {
        self.entry.request.sizes().fold(0, u64::saturating_add)
    }
}

impl Fusion {
    pub fn new(limit_bytes: u64) -> Self {
        Fusion { limit_bytes, levels: BTreeMap::new() }
    }

    pub fn push(&mut self, call: Agreed, priority: i32) {
        let operation = call.entry.request.operation;
        let queues = self.levels.entry(Reverse(priority)).or_default();
        match queues.iter_mut().find(|queue| queue.operation == operation) {
            Some(queue) => queue.calls.push_back(call),
            None => queues.push_back(Queue { operation, calls: [call].into() }),
        }
    }

    #[inline]
    pub fn take_all(&mut self, other: &mut Fusion) {
        while let Some((Reverse(priority), queues)) = other.levels.pop_first() {
            let calls = queues.into_iter().flat_map(|queue| queue.calls);
            calls.for_each(|call| self.push(call, priority));
        }
    }

    /// That of the call with which the next batch starts.
    pub fn top_priority(&self) -> Option<i32> {
        self.levels.first_key_value().map(|(priority, _)| priority.0)
    }

    /// The next batch, which starts with the most urgent call. One over the limit travels alone.
    pub fn pop(&mut self) -> Option<Vec<Agreed>> {
        let operation = self.levels.first_key_value()?.1.front()?.operation;
        let (mut batch, mut limit_bytes, mut emptied) =
            (Batch::default(), self.limit_bytes, Vec::new());
        for (&level, queues) in &mut self.levels {
            let place = queues.iter().position(|queue| queue.operation == operation);
            // Going on past other work would put this operation's less urgent calls before it.
            let Some(mut queue) = place.and_then(|place| queues.remove(place)) else { break };
            batch.fill(&mut queue.calls, limit_bytes);
            if !queue.calls.is_empty() {
                queues.push_back(queue);
            }
            if !queues.is_empty() {
                break;
            }
            emptied.push(level);
            limit_bytes = self.limit_bytes / STOWAWAY_SHARE;
        }
        emptied.iter().for_each(|level| _ = self.levels.remove(level));
        Some(batch.calls)
    }
}

impl Batch {
    fn fill(&mut self, queue: &mut VecDeque<Agreed>, limit_bytes: u64) {
        while let Some(call @ Agreed { entry, .. }) = queue.front() {
            let bytes = call.bytes().max(1);
            let total = self.bytes.saturating_add(bytes);
            if !self.calls.is_empty() && (total > limit_bytes || self.weight > MESSAGE_BYTES) {
                return;
            }
            self.bytes = total;
            self.weight += entry.name.len() + entry.request.weight();
            self.calls.extend(queue.pop_front());
        }
    }
}

#[cfg(test)]
mod tests {
    use halay_core::DType::{self, F32, I32};

    use super::*;
    use crate::{Kind, Request, Shapes};

    fn batches(limit_bytes: u64, calls: &[(&str, DType, usize, i32)]) -> Vec<String> {
        let mut fusion = Fusion::new(limit_bytes);
        for &(name, dtype, count, priority) in calls {
            let (operation, mut shapes) =
                (Operation::new(Kind::Allreduce, dtype), Shapes::default());
            shapes.push([count].into_iter());
            let request = Request::new(operation, shapes);
            let entry = Arc::new(Entry { name: name.into(), request });
            fusion
                .push(Agreed { entry, latest: Arrival::default(), has_absentees: false }, priority);
        }
        let names = |batch: Vec<Agreed>| batch.iter().map(|call| &*call.entry.name).collect();
        std::iter::from_fn(|| fusion.pop()).map(names).collect()
    }

    const MIXED: [(&str, DType, usize, i32); 6] = [
        ("a", F32, 10, 0),
        ("x", I32, 1, 0),
        ("b", F32, 15, 0),
        ("c", F32, 1000, 0),
        ("y", I32, 0, 0),
        ("d", F32, 1, 0),
    ];

    #[test]
    fn like_tensors_fuse_up_to_the_limit() {
        assert_eq!(batches(100, &MIXED), ["ab", "xy", "c", "d"]);
    }

    #[test]
    fn a_limit_of_zero_turns_fusion_off() {
        assert_eq!(batches(0, &MIXED), ["a", "x", "b", "y", "c", "d"]);
    }

    #[test]
    fn an_urgent_call_goes_first_with_little_else() {
        let calls = [
            ("a", F32, 100, 0),
            ("b", F32, 100, 0),
            ("x", I32, 1, -1),
            ("c", F32, 1, -2),
            ("d", F32, 10, 1),
            ("e", F32, 10, 5),
        ];
        assert_eq!(batches(1600, &calls), ["ed", "ab", "x", "c"]);
    }
}
