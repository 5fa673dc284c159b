//! One rank's executor, with times in place of data.
//!
//! It keeps the rules of the real one's window. Two transfers are ordered only if they use the same
//! direction of a link, or the same data with one writing it, and on the very same data the later
//! trails the earlier. A transfer is *settled* once its times are known, which may be long before
//! they come.

use std::collections::VecDeque;
use std::rc::Rc;

use halay_schedule::{Blocks, Cursor};

use crate::network::Span;
use crate::planner::Call;

const WIDTH: usize = 16;

/// One bit for each place in the window.
type Places = u16;

pub struct Runner {
    rank: usize,
    call: Option<Rc<Call>>,
    cursor: Cursor,
    window: [Transfer; WIDTH],
    /// Places are filled in rotation.
    next: usize,
    unsettled: Places,
    /// Those of them that are sends, and have been handed out.
    launched: Places,
    admitted_us: f64,
    finished_us: f64,
    /// What has been sent to this rank and not yet taken, and by whom.
    inbox: VecDeque<(usize, Span)>,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub peer: usize,
    pub bytes: usize,
    /// The earliest that it can run, given what is settled.
    pub span: Span,
    is_send: bool,
    blocks: Blocks,
    chunk: usize,
    /// The unsettled transfers that must end before it starts, and those that it trails.
    follows: Places,
    trails: Places,
}

const IDLE: Transfer = Transfer {
    peer: usize::MAX,
    bytes: 0,
    span: Span { first_us: 0.0, last_us: 0.0 },
    is_send: false,
    blocks: Blocks::one(0),
    chunk: 0,
    follows: 0,
    trails: 0,
};

impl Runner {
    pub fn new(rank: usize) -> Self {
        Runner {
            rank,
            call: None,
            cursor: Cursor::new(0),
            window: [IDLE; WIDTH],
            next: 0,
            unsettled: 0,
            launched: 0,
            admitted_us: 0.0,
            finished_us: 0.0,
            inbox: VecDeque::new(),
        }
    }

    pub fn start(&mut self, call: Rc<Call>, now_us: f64) {
        self.cursor = Cursor::new(call.chunks.len());
        (self.call, self.admitted_us, self.finished_us) = (Some(call), now_us, now_us);
    }

    pub fn transfer(&self, place: usize) -> &Transfer {
        &self.window[place]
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
            for place in places(self.unsettled & !self.launched) {
                let Transfer { peer, span, is_send, follows, trails, .. } = self.window[place];
                if follows | trails != 0 {
                    continue;
                }
                if is_send {
                    self.launched |= 1 << place;
                    launch(place, span.first_us);
                } else if let Some(arrival) = self.take_arrival(peer) {
                    self.settle(place, span.max(arrival));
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
        self.window[place].span = span;
        self.finished_us = self.finished_us.max(span.last_us);
        self.unsettled &= !bit;
        self.launched &= !bit;
        for other in places(self.unsettled) {
            self.window[other].heed(bit, span);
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
    fn fill_window(&mut self, call: &Call) -> bool {
        let schedule = &call.plan.schedules[self.rank];
        while self.unsettled.rotate_right(self.next as u32) & 0b11 == 0 {
            let Some((step, chunk)) = self.cursor.next(schedule) else { return true };
            for place in [self.next, (self.next + 1) % WIDTH] {
                self.admitted_us = self.admitted_us.max(self.window[place].span.last_us);
            }
            let send = step.send.map(|send| (true, send.peer, send.blocks));
            let receive = step.receive.map(|receive| (false, receive.peer, receive.blocks));
            for (is_send, peer, blocks) in send.into_iter().chain(receive) {
                let (bytes, span) = (call.bytes(blocks, chunk), Span::at(self.admitted_us));
                let new = Transfer { peer, bytes, span, is_send, blocks, chunk, ..IDLE };
                self.admit(new, schedule.blocks);
            }
        }
        false
    }

    fn admit(&mut self, mut new: Transfer, total_blocks: usize) {
        for (place, old) in self.window.iter().enumerate() {
            let (bit, is_settled) = (1 << place, self.unsettled >> place & 1 == 0);
            if is_settled && old.span.last_us <= self.admitted_us {
                continue;
            }
            let same_data = old.chunk == new.chunk
                && old.bytes > 0
                && !(old.is_send && new.is_send)
                && old.blocks.overlaps(new.blocks, total_blocks);
            let same_stream = (old.peer, old.is_send) == (new.peer, new.is_send);
            if same_stream || same_data && old.blocks != new.blocks {
                new.follows |= bit;
            } else if same_data {
                new.trails |= bit;
            }
            if is_settled {
                new.heed(bit, old.span);
            }
        }
        self.window[self.next] = new;
        self.unsettled |= 1 << self.next;
        self.next = (self.next + 1) % WIDTH;
    }
}

impl Transfer {
    /// Notes that the transfer at `bit` runs over `span`.
    fn heed(&mut self, bit: Places, span: Span) {
        if self.follows & bit != 0 {
            self.span = self.span.max(Span::at(span.last_us));
        } else if self.trails & bit != 0 {
            self.span = self.span.max(span);
        }
        self.follows &= !bit;
        self.trails &= !bit;
    }
}

fn places(mut set: Places) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(place)
    })
}
