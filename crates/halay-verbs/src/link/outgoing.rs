//! Cutting a link's stream into messages, each of which is copied or sent from where it lies.
//!
//! The device reads the latter after `send` has returned, so they count as taken only once they are
//! delivered. Until then the caller goes on offering them, as it does any that were not taken.
//!
//! Small messages are copied into the sender's ring. Pieces of 64 KiB or more go straight from the
//! caller's memory, if that is registered.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;

use halay_transport::LEAST_DIRECT_BYTES;

use super::Rail;
use crate::memory::Registration;
use crate::rdma::SharedResources;

#[derive(Default)]
pub struct Outgoing {
    /// The rail of the next message.
    turn: usize,
    /// The length of all messages so far.
    position: u64,
    /// Those that do not count as taken yet. The first is not a copy.
    untaken: VecDeque<Message>,
    /// The address of their first byte, and their length.
    start: usize,
    untaken_bytes: usize,
    /// Whether the last offer had more than that.
    has_more: bool,
    /// Where the last message that was not a copy ended.
    direct_end: usize,
}

struct Message {
    rail: usize,
    bytes: usize,
    /// The number of its write, and what the device reads until that is done. A copy has neither.
    direct: Option<(u64, Arc<Registration>)>,
}

impl Outgoing {
    /// As [`Link::send`](halay_transport::Link::send).
    pub fn send(
        &mut self,
        parts: &[IoSlice<'_>],
        rails: &mut [Rail],
        resources: &SharedResources,
    ) -> io::Result<usize> {
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let address = |skipped| after(parts, skipped).next().map(|part| part.as_ptr().addr());
        if self.is_under_way() && (address(0) != Some(self.start) || offered < self.untaken_bytes) {
            return Err(io::Error::other("bytes on their way were not offered again"));
        }
        if self.is_under_way() || offered > rails[self.turn].room().min(LEAST_DIRECT_BYTES - 1) {
            rails.iter_mut().for_each(Rail::pump);
        }
        let mut taken = 0;
        while let Some((message, is_last)) =
            self.post(after(parts, taken + self.untaken_bytes), &mut rails[self.turn], resources)
        {
            self.position += message.bytes as u64;
            self.turn = (self.turn + 1) % rails.len();
            if message.direct.is_none() && !self.is_under_way() {
                taken += message.bytes;
            } else {
                self.untaken_bytes += message.bytes;
                self.untaken.push_back(message);
            }
            if is_last {
                break;
            }
        }
        self.has_more = taken + self.untaken_bytes < offered;
        while let Some(message) = self.untaken.pop_front_if(|message| message.is_delivered(rails)) {
            self.untaken_bytes -= message.bytes;
            taken += message.bytes;
        }
        if self.is_under_way() {
            self.start = address(taken).unwrap_or_default();
        }
        Ok(taken)
    }

    pub fn is_under_way(&self) -> bool {
        !self.untaken.is_empty()
    }

    /// Whether another [`send`](Self::send) would get anywhere.
    pub fn can_move(&self, rails: &[Rail]) -> bool {
        let has_room = rails[self.turn].room() > 0;
        let can_move = |first: &Message| first.is_delivered(rails) || has_room && self.has_more;
        self.untaken.front().map_or(has_room, can_move)
    }

    /// Sends one message of the leading bytes of `parts`, if there is room. Also returns whether to
    /// stop there, since copying more would keep the caller from its receives.
    fn post<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]> + Clone,
        rail: &mut Rail,
        resources: &SharedResources,
    ) -> Option<(Message, bool)> {
        let mut later = parts.clone();
        let first = later.next()?;
        let is_worthwhile = rail.has_target(self.position)
            || first.len() >= LEAST_DIRECT_BYTES
            || first.as_ptr().addr() == self.direct_end;
        if let Some((registration, source)) =
            is_worthwhile.then(|| resources.registry.register(first, rail.device())).flatten()
        {
            let sent = rail.send_direct(&registration.region, source, self.position)?;
            self.direct_end = source.as_ptr().addr() + sent.bytes;
            resources.traffic.note_sent(sent.bytes, true);
            let direct = Some((sent.number, registration));
            return Some((Message { rail: self.turn, bytes: sent.bytes, direct }, false));
        }
        let is_direct =
            |part: &&[u8]| part.len() >= LEAST_DIRECT_BYTES && resources.registry.has(part);
        let (room, mut bytes, mut is_last) = (rail.room(), first.len(), true);
        while let Some(part) = later.next().filter(|_| bytes < room) {
            if is_direct(&part) {
                is_last = false;
                break;
            }
            bytes += part.len();
        }
        let bytes = Some(bytes.min(room)).filter(|&bytes| bytes > 0)?;
        rail.send_copy(parts, bytes);
        resources.traffic.note_sent(bytes, false);
        self.direct_end = 0;
        Some((Message { rail: self.turn, bytes, direct: None }, is_last))
    }
}

impl Message {
    fn is_delivered(&self, rails: &[Rail]) -> bool {
        self.direct.as_ref().is_none_or(|(number, _)| rails[self.rail].written >= *number)
    }
}

/// What is not empty of `parts`, past their first `skipped` bytes.
fn after<'a>(parts: &'a [IoSlice<'_>], skipped: usize) -> impl Iterator<Item = &'a [u8]> + Clone {
    let rest = parts.iter().scan(skipped, |skipped, part| {
        let (passed, rest) = part.split_at(part.len().min(*skipped));
        *skipped -= passed.len();
        Some(rest)
    });
    rest.filter(|part| !part.is_empty())
}
