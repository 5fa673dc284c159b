//! One rank's executor, with times in place of data.
//!
//! It keeps the rules of the real one's window. Two transfers are ordered only if they use the same
//! direction of a link, or the same data with one writing it, and on the very same data the later
//! trails the earlier. A transfer is *settled* once its times are known, which may be long before
//! they come.
//!
//! Thousands of runners take turns, so each keeps what it looks at most in few cache lines.

use std::collections::VecDeque;
use std::rc::Rc;

use halay_schedule::{Blocks, Cursor};

use crate::network::Span;
use crate::planner::{Chunks, SimulatedSum};

const WIDTH: usize = 16;

/// One bit for each place in the window.
type Places = u16;

pub struct Runner {
    rank: usize,
    call: Option<Rc<SimulatedSum>>,
    cursor: Cursor,
    /// Places are filled in rotation.
    next: usize,
    unsettled: Places,
    /// Those of them that wait for no other transfer, less the sends that have been launched.
    ready: Places,
    admitted_us: f64,
    finished_us: f64,
    /// What has been sent to this rank and not yet taken, and by whom.
    inbox: VecDeque<(usize, Span)>,
    /// For each transfer, the unsettled ones that must end before it starts, and those it trails.
    follows: [Places; WIDTH],
    trails: [Places; WIDTH],
    transfers: [Transfer; WIDTH],
    /// The earliest that each can run, given what is settled.
    spans: [Span; WIDTH],
}

/// The limits on ranks and on bytes keep its numbers small.
#[derive(Clone, Copy, Default)]
struct Transfer {
    first_block: u32,
    block_count: u32,
    chunk: u32,
    peer: u16,
    is_send: bool,
    is_empty: bool,
}

impl Runner {
    pub fn new(rank: usize) -> Self {
        Runner {
            rank,
            call: None,
            cursor: Cursor::new(0),
            next: 0,
            unsettled: 0,
            ready: 0,
            admitted_us: 0.0,
            finished_us: 0.0,
            inbox: VecDeque::new(),
            follows: [0; WIDTH],
            trails: [0; WIDTH],
            transfers: Default::default(),
            spans: Default::default(),
        }
    }

    pub fn start(&mut self, call: Rc<SimulatedSum>, now_us: f64) {
        self.cursor = Cursor::new(call.chunks.count());
        (self.call, self.admitted_us, self.finished_us) = (Some(call), now_us, now_us);
    }

    /// The peer and the bytes of the send at `place`, and when those come to hand.
    pub fn send(&self, place: usize) -> (usize, usize, Span) {
        let transfer = self.transfers[place];
        let ends = [self.rank, transfer.peer.into()];
        let bytes = |call: &Rc<SimulatedSum>| {
            call.chunks.bytes(ends, transfer.blocks(), transfer.chunk as usize)
        };
        (transfer.peer.into(), self.call.as_ref().map_or(0, bytes), self.spans[place])
    }

    pub fn deliver(&mut self, from: usize, arrival: Span) {
        self.inbox.push_back((from, arrival));
    }

    /// Goes as far as is known, and has each send launched at its time. Returns when the call ends,
    /// the first time that that is known.
    pub fn advance(&mut self, mut launch: impl FnMut(usize, f64)) -> Option<f64> {
        let call = self.call.take()?;
        loop {
            let is_exhausted = self.fill_window(&call);
            let before = self.unsettled;
            for place in places(self.ready) {
                let Transfer { peer, is_send, .. } = self.transfers[place];
                if is_send {
                    self.ready &= !(1 << place);
                    launch(place, self.spans[place].first_us);
                } else if let Some(arrival) = self.take_arrival(peer.into()) {
                    self.settle(place, self.spans[place].max(arrival));
                }
            }
            if is_exhausted && self.unsettled == 0 {
                return Some(self.finished_us);
            }
            if self.unsettled == before {
                self.call = Some(call);
                return None;
            }
        }
    }

    pub fn settle(&mut self, place: usize, span: Span) {
        let bit = 1 << place;
        self.spans[place] = span;
        self.finished_us = self.finished_us.max(span.last_us);
        self.unsettled &= !bit;
        self.ready &= !bit;
        for other in places(self.unsettled) {
            if (self.follows[other] | self.trails[other]) & bit != 0 {
                self.heed(other, bit);
            }
        }
    }

    fn take_arrival(&mut self, peer: usize) -> Option<Span> {
        if peer == self.rank {
            return Some(Span::default());
        }
        let oldest = self.inbox.iter().position(|&(from, _)| from == peer)?;
        self.inbox.remove(oldest).map(|(_, arrival)| arrival)
    }

    /// Admits steps while both halves of one fit. Returns whether none is left.
    fn fill_window(&mut self, call: &SimulatedSum) -> bool {
        while self.unsettled.rotate_right(self.next as u32) & 0b11 == 0 {
            let schedule = &call.plan.schedules[self.rank];
            let mut cursor = self.cursor;
            let Some((step, chunk)) = cursor.next(schedule) else { return true };
            if matches!(call.chunks, Chunks::Rounds { .. }) && *step == schedule.steps[0] {
                if self.unsettled != 0 {
                    return false;
                }
                self.admitted_us = self.finished_us;
            }
            self.cursor = cursor;
            for place in [self.next, (self.next + 1) % WIDTH] {
                self.admitted_us = self.admitted_us.max(self.spans[place].last_us);
            }
            let send = step.send.map(|send| (true, send.peer, send.blocks));
            let receive = step.receive.map(|receive| (false, receive.peer, receive.blocks));
            for (is_send, peer, blocks) in send.into_iter().chain(receive) {
                let new = Transfer {
                    first_block: blocks.first as u32,
                    block_count: blocks.count as u32,
                    chunk: chunk as u32,
                    peer: peer as u16,
                    is_send,
                    is_empty: call.chunks.bytes([self.rank, peer], blocks, chunk) == 0,
                };
                self.admit(new, schedule.blocks);
            }
        }
        false
    }

    /// Transfers that have ended by now are compared too, and hold nothing up.
    fn admit(&mut self, new: Transfer, total_blocks: usize) {
        let (place, mut follows, mut trails) = (self.next, 0, 0);
        for (other, old) in self.transfers.iter().enumerate().filter(|&(other, _)| other != place) {
            let same_data = old.chunk == new.chunk
                && !old.is_empty
                && !(old.is_send && new.is_send)
                && old.blocks().overlaps(new.blocks(), total_blocks);
            let same_stream = (old.peer, old.is_send) == (new.peer, new.is_send);
            if same_stream || same_data && old.blocks() != new.blocks() {
                follows |= 1 << other;
            } else if same_data {
                trails |= 1 << other;
            }
        }
        (self.follows[place], self.trails[place]) = (follows, trails);
        (self.transfers[place], self.spans[place]) = (new, Span::at(self.admitted_us));
        self.unsettled |= 1 << place;
        self.next = (place + 1) % WIDTH;
        self.heed(place, !self.unsettled);
    }

    /// Has the transfer at `place` take account of some that are `settled`.
    fn heed(&mut self, place: usize, settled: Places) {
        let followed = places(self.follows[place] & settled);
        let ends = followed.map(|other| Span::at(self.spans[other].last_us));
        let trailed = places(self.trails[place] & settled).map(|other| self.spans[other]);
        self.spans[place] = ends.chain(trailed).fold(self.spans[place], Span::max);
        self.follows[place] &= !settled;
        self.trails[place] &= !settled;
        self.ready |= Places::from(self.follows[place] | self.trails[place] == 0) << place;
    }
}

impl Transfer {
    fn blocks(&self) -> Blocks {
        Blocks { first: self.first_block as usize, count: self.block_count as usize }
    }
}

fn places(mut set: Places) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (set != 0).then(|| set.trailing_zeros() as usize % WIDTH)?;
        set &= set - 1;
        Some(place)
    })
}
