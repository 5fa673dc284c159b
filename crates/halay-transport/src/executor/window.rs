//! The transfers in flight, and the order that they must keep.
//!
//! A schedule is written as if its steps ran one at a time. Here several run at once, and two are
//! ordered only if they use the same direction of a link, or the same data with one writing it.
//! When the data is the very same, the later one need not wait for the earlier to end: it trails
//! it byte by byte, which is what pipelines a chunk from link to link.

use std::ops::{Index, IndexMut};

use halay_schedule::Source;

use super::layout::GRAIN_BYTES;
use super::refill::Refill;
use super::transfer::{Action, Transfer};

const WIDTH: usize = 16;
/// A send that trails a receive waits for this much, so that it does not dribble.
const FORWARD_BYTES: usize = 16 << 10;

/// One bit for each place in the window.
pub type Places = u16;

pub struct TransferWindow {
    transfers: [Transfer; WIDTH],
    /// For each transfer, those that must end before it starts, and those that it trails.
    follows: [Places; WIDTH],
    trails: [Places; WIDTH],
    live: Places,
    /// Places are filled in rotation, so this is also where the oldest transfer may be.
    next: usize,
}

impl TransferWindow {
    pub fn new() -> Self {
        let transfers = std::array::from_fn(|_| Transfer::idle());
        TransferWindow { transfers, follows: [0; WIDTH], trails: [0; WIDTH], live: 0, next: 0 }
    }

    #[inline]
    pub fn clear(&mut self) {
        (self.live, self.next) = (0, 0);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    /// Whether both halves of one more step fit.
    #[inline]
    pub fn fits_step(&self) -> bool {
        self.live.rotate_right(self.next as u32) & 0b11 == 0
    }

    /// Adds the transfer that `describe` fills in, of a schedule with `blocks` blocks.
    #[inline]
    pub fn admit(&mut self, blocks: usize, describe: impl FnOnce(&mut Transfer)) {
        let place = self.next % WIDTH;
        self.transfers[place].rewind();
        describe(&mut self.transfers[place]);

        let new = &self.transfers[place];
        let (mut follows, mut trails) = (0, 0);
        for other in places(self.live) {
            let old = &self.transfers[other];
            let same_data = old.chunk == new.chunk
                && old.bytes > 0
                && !(old.is_send() && new.is_send())
                && old.blocks.overlaps(new.blocks, blocks);
            let same_stream = old.peer == new.peer && old.is_send() == new.is_send();
            if same_stream || same_data && old.blocks != new.blocks {
                follows |= 1 << other;
            } else if same_data {
                trails |= 1 << other;
            }
        }
        (self.follows[place], self.trails[place]) = (follows, trails);
        self.live |= 1 << place;
        self.next = (place + 1) % WIDTH;
    }

    /// The places of the transfers in flight, oldest first.
    #[inline]
    pub fn in_flight(&self) -> impl Iterator<Item = usize> + use<> {
        let oldest = self.next;
        places(self.live.rotate_right(oldest as u32)).map(move |age| (oldest + age) % WIDTH)
    }

    /// The byte up to which the transfer at `place` may go now, or `None` if it may not even use
    /// its link.
    #[inline]
    pub fn limit(&self, place: usize) -> Option<usize> {
        if self.follows[place] != 0 {
            return None;
        }
        let transfer = &self.transfers[place];
        let Some(ahead) = places(self.trails[place]).map(|other| self.transfers[other].done).min()
        else {
            return Some(transfer.bytes);
        };
        let limit = ahead - ahead % GRAIN_BYTES;
        let dribble = transfer.is_send() && limit < transfer.done + FORWARD_BYTES;
        Some(if dribble { transfer.done } else { limit })
    }

    /// The receive at `place`, which may go up to `limit`, with the place of a send that can share
    /// its pass. That send returns just what the receive reduces, or is any beside a plain copy.
    pub fn refill(&mut self, place: usize, limit: usize) -> Option<(Refill<'_>, usize)> {
        let receive = &self.transfers[place];
        let other = self.in_flight().find(|&other| {
            self.transfers[other].is_send() && self.transfers[other].peer == receive.peer
        })?;
        let send = &self.transfers[other];
        let send_limit = match receive.action {
            Action::Copy => self.limit(other)?,
            _ if self.follows[other] == 0
                && self.trails[other] == 1 << place
                && send.done == receive.done
                && send.source() == Some(Source::Output) =>
            {
                limit
            }
            _ => return None,
        };
        let (receivable, sendable) = (limit - receive.done, send_limit.saturating_sub(send.done));
        let [receive, send] = self.transfers.get_disjoint_mut([place, other]).ok()?;
        (sendable > 0).then_some((Refill { receive, send, receivable, sendable }, other))
    }

    #[inline]
    pub fn retire(&mut self, place: usize) {
        let keep = !(1 << place);
        self.live &= keep;
        for other in places(self.live) {
            self.follows[other] &= keep;
            self.trails[other] &= keep;
        }
    }
}

impl Index<usize> for TransferWindow {
    type Output = Transfer;

    #[inline]
    fn index(&self, place: usize) -> &Transfer {
        &self.transfers[place]
    }
}

impl IndexMut<usize> for TransferWindow {
    #[inline]
    fn index_mut(&mut self, place: usize) -> &mut Transfer {
        &mut self.transfers[place]
    }
}

#[inline]
fn places(mut set: Places) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (set != 0).then(|| set.trailing_zeros() as usize % WIDTH)?;
        set &= set - 1;
        Some(place)
    })
}
