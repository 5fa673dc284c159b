//! The lanes' weights on their way from receiver to sender, and the cutting of sends by them.
//!
//! They have a connection of their own, on which byte `n` is the weight of lane `n` modulo the number
//! of lanes. On the spine, a report that arrived after its end had closed would reset the connection
//! and could lose the last stripes. Reports are only advice, so failures here are passed over.

use std::io::IoSlice;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::Place;
use super::balance::Balance;
use super::stripe::{MAX_LANES, Slice, Stripe};
use crate::link::Lane;

/// Until its turn comes, a slice waits in the receiver's socket, which holds this much.
const LARGEST_SLICE_BYTES: usize = 128 << 10;
/// A send with less than this for each lane takes only some of them.
const SMALLEST_SLICE_BYTES: usize = 8 << 10;
/// Between two looks for a report, each of which is a system call.
const LOOK_EVERY_BYTES: usize = 256 << 10;

/// The receiver's side.
pub struct Reporter {
    balance: Balance,
    /// The lane whose weight is the next byte.
    place: usize,
    waiting_since: Option<Instant>,
}

/// The sender's side.
pub struct Splitter {
    weights: Vec<u8>,
    place: usize,
    unlooked_bytes: usize,
    /// The first slice is waited for longest, so the lanes take turns at it.
    turn: usize,
}

impl Reporter {
    pub fn new(lanes: usize) -> Self {
        Reporter { balance: Balance::new(lanes), place: 0, waiting_since: None }
    }

    /// Notes that a read of `lane`, on which the stream's next bytes come, gave `bytes`.
    pub fn note_read(&mut self, reports: &mut dyn Lane, lane: usize, bytes: usize) {
        if bytes == 0 {
            self.waiting_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.waiting_since.take()
            && self.balance.note_wait(lane, since.elapsed())
        {
            let weights: ArrayVec<_, MAX_LANES> = self.balance.weights().collect();
            let sent = reports.send(&[IoSlice::new(&weights[self.place..])]).unwrap_or(0);
            self.place = (self.place + sent) % weights.len();
        }
    }
}

impl Splitter {
    pub fn new(lanes: usize) -> Self {
        Splitter { weights: vec![u8::MAX; lanes], place: 0, unlooked_bytes: 0, turn: 0 }
    }

    /// Takes in new reports, if enough was sent since the last time.
    pub fn listen(&mut self, reports: &mut dyn Lane) {
        if self.unlooked_bytes < LOOK_EVERY_BYTES {
            return;
        }
        self.unlooked_bytes = 0;
        let mut heard = [0; 256];
        let bytes = reports.receive(&mut heard).unwrap_or(0);
        for &weight in &heard[..bytes] {
            self.weights[self.place] = weight;
            self.place = (self.place + 1) % self.weights.len();
        }
        if self.weights.iter().all(|&weight| weight == 0) {
            self.weights.fill(u8::MAX);
        }
    }

    /// Slices of the first bytes of `offered`, or of all. It is at least the smallest slice.
    pub fn cut(&mut self, offered: usize) -> Stripe {
        let count = self.weights.len();
        let chosen = (self.turn..self.turn + count)
            .map(|lane| (lane % count, usize::from(self.weights[lane % count])))
            .filter(|&(_, weight)| weight > 0)
            .take(offered / SMALLEST_SLICE_BYTES);
        let weights: usize = chosen.clone().map(|(_, weight)| weight).sum();
        // Stripes of equal length leave no scrap at the end of a large send.
        let usual = LARGEST_SLICE_BYTES * weights.max(255) / 255;
        let length = offered.div_ceil(((offered + usual / 2) / usual).max(1));
        self.turn = chosen.clone().next().map_or(0, |(lane, _)| lane + 1);
        self.unlooked_bytes += length;

        let slice =
            |(lane, weight)| Slice { place: Place::Lane(lane), bytes: length * weight / weights };
        let mut stripe: Stripe = chosen.map(slice).collect();
        stripe[0].bytes += length - stripe.iter().map(|slice| slice.bytes).sum::<usize>();
        stripe
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_is_cut_by_weight_and_the_lanes_take_turns_to_lead() {
        let mut splitter = Splitter { weights: vec![255, 0, 85, 255], ..Splitter::new(4) };
        let mut cut = |offered| -> Vec<_> {
            splitter.cut(offered).iter().map(|slice| (slice.place, slice.bytes)).collect()
        };
        let [a, c, d] = [0, 2, 3].map(Place::Lane);
        assert_eq!(cut(20_001), [(a, 15_001), (c, 5_000)]);
        assert_eq!(cut(70_000), [(c, 10_000), (d, 30_000), (a, 30_000)]);
        assert_eq!(cut(7_000_000)[0], (d, 130_436));
    }
}
