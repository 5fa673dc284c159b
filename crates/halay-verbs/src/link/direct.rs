//! Sending from registered memory, with no copy.
//!
//! The device reads such bytes after `send` has returned, so they count as taken only once they are
//! delivered. Until then the caller goes on offering them, as it does any that were not taken.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;

use super::Rail;
use crate::memory::{Memories, Registered};

/// Waiting for a delivery costs a round trip, which is about as long as a copy of this much.
const LEAST_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Direct {
    /// Held while the device may read it.
    memory: Option<Arc<Registered>>,
    /// The address of the first byte that was not yet taken, and how many are on their way.
    start: usize,
    posted_bytes: usize,
    /// The last offer, all of which may be on its way.
    offered_bytes: usize,
    /// Each write's rail, number and length.
    writes: VecDeque<(usize, u64, usize)>,
}

impl Direct {
    /// The first part that has any bytes, and how many leading bytes must be copied. If none must,
    /// that part is for [`send`](Self::send).
    pub fn divide<'a>(
        &mut self,
        parts: &'a [IoSlice<'_>],
        memories: &Memories,
    ) -> io::Result<(&'a [u8], usize)> {
        let first = parts.iter().find(|part| !part.is_empty()).map_or(&[][..], |part| part);
        if self.is_under_way() {
            return match first.as_ptr().addr() == self.start && first.len() >= self.posted_bytes {
                true => Ok((first, 0)),
                false => Err(io::Error::other("bytes on their way were not offered again")),
            };
        }
        let mut copied = 0;
        for part in parts {
            if let Some(memory) =
                (part.len() >= LEAST_BYTES).then(|| memories.holding(part)).flatten()
            {
                self.memory = (copied == 0).then_some(memory);
                break;
            }
            copied += part.len();
        }
        Ok((first, copied))
    }

    /// Posts as much of `part` as there is room for, and returns how much has been delivered.
    pub fn send(&mut self, part: &[u8], rails: &mut [Rail], turn: &mut usize) -> usize {
        let Some(memory) = &self.memory else { return 0 };
        rails.iter_mut().for_each(Rail::pump);
        (self.start, self.offered_bytes) = (part.as_ptr().addr(), part.len());
        while let bytes @ 1.. = rails[*turn].room().min(part.len() - self.posted_bytes) {
            let rail = &mut rails[*turn];
            let (region, offset) = memory.locate(rail.device, self.start + self.posted_bytes);
            self.writes.push_back((*turn, rail.send_direct(region, offset, bytes), bytes));
            self.posted_bytes += bytes;
            *turn = (*turn + 1) % rails.len();
        }
        let mut delivered = 0;
        while let Some((.., bytes)) =
            self.writes.pop_front_if(|&mut (rail, number, _)| rails[rail].written >= number)
        {
            delivered += bytes;
        }
        self.start += delivered;
        self.posted_bytes -= delivered;
        self.offered_bytes -= delivered;
        if self.writes.is_empty() {
            self.memory = None;
        }
        delivered
    }

    pub fn is_under_way(&self) -> bool {
        !self.writes.is_empty()
    }

    /// Whether another call of the link's `send` would get anywhere.
    pub fn can_move(&self, rails: &[Rail], turn: usize) -> bool {
        let has_room = rails[turn].room() > 0;
        self.writes.front().map_or(has_room, |&(rail, number, _)| {
            rails[rail].written >= number || has_room && self.posted_bytes < self.offered_bytes
        })
    }
}
