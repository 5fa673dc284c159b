//! Forming batches from the tensors that all ranks have submitted.

use std::collections::VecDeque;

use halay_core::{DType, Op};

use crate::{Name, Request};

/// The most tensors in a batch, which bounds the message that announces it.
pub const BATCH_TENSORS: usize = 4096;

/// The agreed tensors that wait for a batch, queued by what may be fused.
pub struct Fusion {
    limit_bytes: u64,
    /// None is empty. They take turns, so that a busy one cannot starve another.
    queues: VecDeque<Queue>,
}

struct Queue {
    kind: (DType, Op),
    tensors: VecDeque<(Name, u64)>,
}

impl Fusion {
    pub fn new(limit_bytes: u64) -> Self {
        Fusion { limit_bytes, queues: VecDeque::new() }
    }

    pub fn push(&mut self, name: Name, request: Request) {
        let kind = (request.dtype, request.op);
        let tensor = (name, request.count.saturating_mul(request.dtype.size() as u64));
        match self.queues.iter_mut().find(|queue| queue.kind == kind) {
            Some(queue) => queue.tensors.push_back(tensor),
            None => self.queues.push_back(Queue { kind, tensors: [tensor].into() }),
        }
    }

    /// The next batch. A tensor over the limit travels alone.
    pub fn pop(&mut self) -> Option<Vec<Name>> {
        let mut queue = self.queues.pop_front()?;
        let mut total = 0u64;
        let fitting = queue.tensors.iter().take(BATCH_TENSORS).take_while(|(_, bytes)| {
            total = total.saturating_add((*bytes).max(1));
            total <= self.limit_bytes
        });
        let count = fitting.count().max(1);
        let batch = queue.tensors.drain(..count).map(|(name, _)| name).collect();
        if !queue.tensors.is_empty() {
            self.queues.push_back(queue);
        }
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(limit_bytes: u64) -> Vec<String> {
        let mut fusion = Fusion::new(limit_bytes);
        for (name, dtype, count) in [
            ("a", DType::F32, 10),
            ("x", DType::I32, 1),
            ("b", DType::F32, 15),
            ("c", DType::F32, 1000),
            ("y", DType::I32, 0),
            ("d", DType::F32, 1),
        ] {
            fusion.push(name.into(), Request { dtype, op: Op::Sum, count });
        }
        std::iter::from_fn(|| fusion.pop()).map(|batch| batch.concat()).collect()
    }

    #[test]
    fn like_tensors_fuse_up_to_the_limit() {
        assert_eq!(batches(100), ["ab", "xy", "c", "d"]);
    }

    #[test]
    fn a_limit_of_zero_turns_fusion_off() {
        assert_eq!(batches(0), ["a", "x", "b", "y", "c", "d"]);
    }
}
