//! Putting a striped stream together again.

use std::io;

use arrayvec::ArrayVec;

use super::outgoing::SMALL_BYTES;
use super::shares::Reporter;
use super::stripe::{self, MAX_LANES, Slice, Stripe, WORD_BYTES};
use super::{Lanes, Place, WORTH_A_THREAD_BYTES};
use crate::link::Lane;

pub struct Incoming {
    lanes: usize,
    reporter: Reporter,
    /// What is left of the current stripe's slices, or the first slices of the next stripe.
    stripe: Stripe,
    is_whole: bool,
    /// Whether the lanes of the current stripe have been read side by side.
    is_fetched: bool,
    /// The first bytes of a word that the spine cut in two.
    word: ArrayVec<u8, WORD_BYTES>,
}

impl Incoming {
    pub fn new(lanes: usize) -> Self {
        Incoming {
            lanes,
            reporter: Reporter::new(lanes),
            stripe: Stripe::new(),
            is_whole: false,
            is_fetched: false,
            word: ArrayVec::new(),
        }
    }

    /// The connection on which the next bytes will come.
    pub fn awaited(&self) -> Place {
        if self.is_whole { self.stripe[0].place } else { Place::Spine }
    }

    #[inline]
    pub fn lend<'a>(&mut self, lanes: &'a mut Lanes, wanted: usize) -> io::Result<&'a [u8]> {
        let Some(Slice { place, bytes: left }) = self.next_slice(lanes)? else { return Ok(&[]) };
        let Place::Lane(lane) = place else {
            return lanes.spine.lend(left).map(|lent| &lent[..lent.len().min(left)]);
        };
        let lent = lanes.data[lane].lend(left.min(wanted.max(SMALL_BYTES)))?;
        self.reporter.note_read(&mut *lanes.reports, lane, lent.len());
        Ok(&lent[..lent.len().min(left)])
    }

    #[inline]
    pub fn receive(&mut self, lanes: &mut Lanes, into: &mut [u8]) -> io::Result<usize> {
        let Some(Slice { place, bytes: left }) = self.next_slice(lanes)? else { return Ok(0) };
        let room = left.min(into.len());
        let bytes = lanes.at(place).receive(&mut into[..room])?;
        if let Place::Lane(lane) = place {
            self.reporter.note_read(&mut *lanes.reports, lane, bytes);
        }
        self.pass(bytes);
        Ok(bytes)
    }

    /// What is left of the current slice, or `None` until its header has come.
    #[inline]
    fn next_slice(&mut self, lanes: &mut Lanes) -> io::Result<Option<Slice>> {
        let spine = &mut lanes.spine;
        while !self.is_whole {
            // A small send comes in the same system call as its header.
            let lent = spine.lend(WORD_BYTES + SMALL_BYTES)?;
            let taken = lent.len().min(self.word.remaining_capacity());
            if taken == 0 {
                return Ok(None);
            }
            self.word.extend(lent[..taken].iter().copied());
            spine.release(taken);
            if let Ok(word) = self.word.as_slice().try_into() {
                self.word.clear();
                self.is_fetched = false;
                self.is_whole = stripe::decode(word, self.lanes, &mut self.stripe)?;
            }
        }
        if self.stripe.len() > 1 && !std::mem::replace(&mut self.is_fetched, true) {
            self.fetch(lanes);
        }
        Ok(Some(self.stripe[0]))
    }

    /// Moves on by `bytes` within the first slice.
    pub fn pass(&mut self, bytes: usize) {
        self.stripe[0].bytes -= bytes;
        if self.stripe[0].bytes == 0 {
            self.stripe.remove(0);
            self.is_whole = !self.stripe.is_empty();
        }
    }

    /// Has the workers read and decrypt a stripe's slices side by side, as far as they have come.
    /// Each lane keeps its bytes, and any error, until their turn.
    fn fetch(&self, Lanes { data, workers, .. }: &mut Lanes) {
        if workers.cores() == 1 || self.stripe[0].bytes < WORTH_A_THREAD_BYTES {
            return;
        }
        let slice_on = |lane| self.stripe.iter().find(|slice| slice.place == Place::Lane(lane));
        let mut reads: ArrayVec<(&mut dyn Lane, usize), MAX_LANES> = (data.iter_mut().enumerate())
            .filter_map(|(index, lane)| Some((&mut **lane as _, slice_on(index)?.bytes)))
            .collect();
        workers.each(&mut reads, true, |(lane, bytes)| _ = lane.lend(*bytes));
    }
}
