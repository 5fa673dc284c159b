//! Cutting a stream into slices, and sending them.
//!
//! All of a stripe's slices go at once, so a later one may be sent while an earlier one has no room.
//! Only the bytes before the first gap count as taken. The caller offers the others again, and those
//! that have gone already are skipped.

use std::io::{self, IoSlice};
use std::ops::Range;

use arrayvec::ArrayVec;

use super::shares::Splitter;
use super::stripe::{self, Encoded, MAX_LANES, Slice, Stripe};
use super::{Lanes, Place, WORTH_A_THREAD_BYTES};
use crate::link::Lane;

/// A smaller send gains less from a second network card than its further system calls cost.
const LARGE_BYTES: usize = 128 << 10;
/// A large transfer that is passed on as it arrives comes in pieces this small. So a large send earns
/// a credit of some times its size, for which they are striped too.
pub const SMALL_BYTES: usize = 16 << 10;
const CREDIT_FACTOR: usize = 16;
const MOST_CREDIT_BYTES: usize = 32 << 20;
/// The most pieces in one system call.
const PARTS: usize = 129;

pub struct Outgoing {
    splitter: Splitter,
    credit_bytes: usize,
    /// What has yet to be sent of the current stripe, and of each of its slices. Ranges count from
    /// the stripe's first byte.
    header: Encoded,
    unsent: ArrayVec<(Place, Range<usize>), MAX_LANES>,
    /// The stripe's bytes that were reported as taken, and all of them.
    taken: usize,
    length: usize,
}

/// One write to one lane.
struct Write<'a> {
    lane: &'a mut dyn Lane,
    unsent: &'a mut Range<usize>,
    outcome: io::Result<usize>,
}

impl Outgoing {
    pub fn new(lanes: usize) -> Self {
        Outgoing {
            splitter: Splitter::new(lanes),
            credit_bytes: 0,
            header: Encoded::new(),
            unsent: ArrayVec::new(),
            taken: 0,
            length: 0,
        }
    }

    /// The connection that must have room for the stream to go on.
    pub fn awaited(&self) -> Place {
        self.first_gap()
            .filter(|_| self.header.is_empty())
            .map_or(Place::Spine, |&(place, _)| place)
    }

    #[inline]
    pub fn send(&mut self, lanes: &mut Lanes, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        if offered == 0 {
            return Ok(0);
        }
        let is_new = self.taken == self.length;
        if is_new {
            self.begin_stripe(lanes, offered);
        }
        self.send_on_spine(&mut *lanes.spine, parts)?;
        if self.header.is_empty() && self.unsent[0].0 != Place::Spine {
            // Lanes that were full once are held up by the network, which no thread can help.
            self.send_on_lanes(lanes, parts, is_new)?;
        }
        let sent = self.first_gap().map_or(self.length, |(_, unsent)| unsent.start);
        let taken = offered.min(sent - self.taken);
        self.taken += taken;
        Ok(taken)
    }

    fn first_gap(&self) -> Option<&(Place, Range<usize>)> {
        self.unsent.iter().find(|(_, unsent)| !unsent.is_empty())
    }

    fn begin_stripe(&mut self, lanes: &mut Lanes, offered: usize) {
        let mut stripe = Stripe::new();
        if offered >= LARGE_BYTES {
            self.credit_bytes =
                MOST_CREDIT_BYTES.min(offered.saturating_mul(CREDIT_FACTOR)).max(self.credit_bytes);
        }
        if offered < SMALL_BYTES || self.credit_bytes == 0 {
            stripe.push(Slice { place: Place::Spine, bytes: offered });
        } else {
            self.splitter.listen(&mut *lanes.reports);
            stripe = self.splitter.cut(offered);
        }
        stripe::encode(&stripe, &mut self.header);
        self.unsent.clear();
        (self.taken, self.length) = (0, 0);
        for Slice { place, bytes } in stripe {
            self.unsent.push((place, self.length..self.length + bytes));
            self.length += bytes;
        }
        self.credit_bytes = self.credit_bytes.saturating_sub(self.length.max(SMALL_BYTES));
    }

    fn send_on_spine(&mut self, spine: &mut dyn Lane, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let (place, unsent) = &mut self.unsent[0];
        let data = if *place == Place::Spine { unsent.len() } else { 0 };
        if self.header.len() + data > 0 {
            let sent = write(spine, &self.header, parts, 0..data)?;
            let of_header = sent.min(self.header.len());
            self.header.drain(..of_header);
            unsent.start += sent - of_header;
        }
        Ok(())
    }

    fn send_on_lanes(
        &mut self,
        lanes: &mut Lanes,
        parts: &[IoSlice],
        is_new: bool,
    ) -> io::Result<()> {
        let (taken, is_large) =
            (self.taken, self.length >= self.unsent.len() * WORTH_A_THREAD_BYTES);
        let mut free: ArrayVec<_, MAX_LANES> = lanes.data.iter_mut().map(Some).collect();
        let mut writes: ArrayVec<_, MAX_LANES> = (self.unsent.iter_mut())
            .filter(|(_, unsent)| unsent.start < unsent.end)
            .filter_map(|(place, unsent)| {
                let Place::Lane(lane) = *place else { return None };
                Some(Write { lane: &mut **free[lane].take()?, unsent, outcome: Ok(0) })
            })
            .collect();
        lanes.workers.each(&mut writes, is_new && is_large, |Write { lane, unsent, outcome }| {
            *outcome = write(*lane, &[], parts, unsent.start - taken..unsent.end - taken);
        });
        for Write { unsent, outcome, .. } in writes {
            unsent.start += outcome?;
        }
        Ok(())
    }
}

/// Writes `header`, and then whatever `parts` holds of the bytes in `range`.
fn write(
    to: &mut dyn Lane,
    header: &[u8],
    parts: &[IoSlice],
    range: Range<usize>,
) -> io::Result<usize> {
    let mut chosen = ArrayVec::<IoSlice, PARTS>::new();
    chosen.push(IoSlice::new(header));
    let mut start = 0;
    for part in parts {
        if start >= range.end || chosen.is_full() {
            break;
        }
        let within = range.start.saturating_sub(start)..part.len().min(range.end - start);
        if !within.is_empty() {
            chosen.push(IoSlice::new(&part[within]));
        }
        start += part.len();
    }
    to.send(&chosen)
}
