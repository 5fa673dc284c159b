//! Reading a link's stream, parts of which the peer may have put straight where they belong.
//!
//! A receiver *advertises* where a stretch of the stream will go. The sender never waits for that:
//! what it sends before it has heard, or from memory that is not registered, goes through the ring.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Rail;
use super::flow::{Advertisement, UnreadMessage};
use crate::memory::Registration;
use crate::rdma::SharedResources;

#[derive(Default)]
pub struct Incoming {
    /// The rail of the next message.
    turn: usize,
    /// How much of the stream has been read.
    position: u64,
    /// In the stream's order, until they are read.
    advertised: VecDeque<Stretch>,
}

struct Stretch {
    positions: Range<u64>,
    address: usize,
    _registrations: Vec<Arc<Registration>>,
}

impl Incoming {
    /// As [`Link::advertise`](halay_transport::Link::advertise).
    pub fn advertise(
        &mut self,
        ahead: usize,
        mut into: &[u8],
        rails: &mut [Rail],
        resources: &SharedResources,
    ) -> bool {
        let (mut start, before) = (self.position + ahead as u64, self.advertised.len());
        if self.advertised.back().is_some_and(|last| last.positions.end > start) {
            return false;
        }
        while !into.is_empty() {
            let on_rail = |rail: &Rail| resources.registry.register_to_receive(into, rail.device());
            let Some(found) = rails.iter().map(on_rail).collect::<Option<Vec<_>>>() else { break };
            let bytes = found.iter().map(|(_, part)| part.len()).min().unwrap_or(into.len());
            let (address, end) = (into.as_ptr().addr(), start + bytes as u64);
            for (rail, (registration, _)) in rails.iter_mut().zip(&found) {
                let key = registration.region.remote_key;
                rail.advertise(Advertisement { start, end, address: address as u64, key });
            }
            let _registrations = found.into_iter().map(|(registration, _)| registration).collect();
            self.advertised.push_back(Stretch { positions: start..end, address, _registrations });
            (start, into) = (end, &into[bytes..]);
        }
        self.advertised.len() > before
    }

    /// Whether there is anything to read, as of the last [`pump`](Self::pump).
    pub fn has_bytes(&self, rails: &[Rail]) -> bool {
        rails[self.turn].unread().is_some()
    }

    pub fn pump(&self, rails: &mut [Rail]) {
        rails[self.turn].pump();
    }

    /// The oldest bytes, or nothing. Messages follow each other in a ring only on a lone rail.
    pub fn lend<'a>(&self, rails: &'a [Rail]) -> io::Result<&'a [u8]> {
        let rail = &rails[self.turn];
        match rail.unread() {
            Some(UnreadMessage::InRing(place)) => {
                Ok(rail.landed(if rails.len() == 1 { rail.extend(place) } else { place }))
            }
            Some(UnreadMessage::Placed(_)) => Err(misplaced()),
            None => Ok(&[]),
        }
    }

    /// As [`Link::receive`](halay_transport::Link::receive).
    pub fn receive(
        &mut self,
        into: &mut [u8],
        rails: &mut [Rail],
        resources: &SharedResources,
    ) -> io::Result<usize> {
        let bytes = match rails[self.turn].unread() {
            Some(UnreadMessage::InRing(place)) => {
                let bytes = place.len().min(into.len());
                into[..bytes].copy_from_slice(&rails[self.turn].landed(place)[..bytes]);
                bytes
            }
            Some(UnreadMessage::Placed(bytes)) if self.was_advertised(bytes, into) => {
                resources.traffic.note_placed(bytes.min(into.len()));
                bytes.min(into.len())
            }
            Some(UnreadMessage::Placed(_)) => return Err(misplaced()),
            None => return Ok(0),
        };
        self.release(bytes, rails);
        Ok(bytes)
    }

    pub fn release(&mut self, bytes: usize, rails: &mut [Rail]) {
        self.position += bytes as u64;
        while self.advertised.pop_front_if(|it| it.positions.end <= self.position).is_some() {
            rails.iter_mut().for_each(|rail| rail.withdraw_advertisements(self.position));
        }
        if rails[self.turn].release(bytes) {
            self.turn = (self.turn + 1) % rails.len();
        }
    }

    /// Whether the next `bytes` were to go to the start of `into`.
    fn was_advertised(&self, bytes: usize, into: &[u8]) -> bool {
        self.advertised.front().is_some_and(|Stretch { positions, address, .. }| {
            positions.start <= self.position
                && self.position + bytes as u64 <= positions.end
                && address + (self.position - positions.start) as usize == into.as_ptr().addr()
        })
    }
}

fn misplaced() -> io::Error {
    io::Error::other("bytes were written to a place where they were not expected")
}
