//! A small call on one tensor, whose steps simply run one at a time.
//!
//! There is nothing in it to overlap, and keeping a window would take longer than the data does.
//! The bytes on each link are the same either way.

use std::io::{self, IoSlice};

use halay_core::{DType, Op, Region};
use halay_kernels::Kernels;
use halay_schedule::{Receive, Schedule, Send};

use super::Piece;
use super::greeting::Greetings;
use super::transfer::Reduction;
use crate::{Channel, Fault, Interest, Metered};

const MOST_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct SmallCall {
    piece: Piece,
    step: usize,
    sent: usize,
    /// Holds what came in parts, or before this step's own data had left.
    inbox: Vec<u8>,
}

/// What a small call borrows from its executor.
pub struct Track<'t> {
    pub arithmetic: (DType, Op),
    pub channel: &'t mut Channel,
    pub greetings: &'t mut Greetings,
    pub kernels: &'t Kernels,
}

impl SmallCall {
    /// Starts on the one `piece` of a schedule with one block, and returns whether that suits it.
    #[inline]
    pub fn start(&mut self, piece: Piece) -> bool {
        (self.piece, self.step, self.sent) = (piece, 0, 0);
        self.inbox.clear();
        (1..=MOST_BYTES).contains(&piece.bytes)
    }

    #[inline]
    pub fn tensor(&self) -> usize {
        self.piece.tensor
    }

    #[inline]
    pub fn is_done(&self, schedule: &Schedule) -> bool {
        self.step == schedule.steps.len()
    }

    /// Goes as far as the links allow, and returns whether anything moved.
    #[inline(always)]
    pub fn advance(
        &mut self,
        schedule: &Schedule,
        mut track: Track,
        region: &mut Region,
    ) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some(step) = schedule.steps.get(self.step) {
            if let Some(send) = step.send.as_ref().filter(|_| self.sent < self.piece.bytes) {
                moved |= self.send(send, &mut track, region)?;
            }
            let has_left = step.send.is_none() || self.sent == self.piece.bytes;
            let is_through = match &step.receive {
                None => has_left,
                Some(receive) => self.receive(receive, has_left, &mut track, region, &mut moved)?,
            };
            if !is_through {
                break;
            }
            (self.step, self.sent, moved) = (self.step + 1, 0, true);
        }
        Ok(moved)
    }

    /// Has `channel` watch the links that hold up this step.
    pub fn watch(&self, schedule: &Schedule, channel: &mut Channel) {
        let Some(step) = schedule.steps.get(self.step) else { return };
        if let Some(send) = step.send.filter(|_| self.sent < self.piece.bytes) {
            channel.watch(send.peer, Interest::ROOM);
        }
        if let Some(receive) = step.receive.filter(|_| self.inbox.len() < self.piece.bytes) {
            channel.watch(receive.peer, Interest::BYTES);
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        &Send { peer, source, .. }: &Send,
        track: &mut Track,
        region: &Region,
    ) -> Result<bool, Fault> {
        let Some(link) = track.channel.link(peer)? else { return Ok(false) };
        track.greetings.involve(peer);
        let header = track.greetings.unsent(peer);
        let parts = [header, &self.piece.within(region, source)[self.sent..]].map(IoSlice::new);
        let taken = link.send(&parts[usize::from(header.is_empty())..]);
        let taken = taken.map_err(|cause| Fault::Broken { peer, cause })?;
        self.sent += taken.saturating_sub(header.len());
        track.greetings.note_sent(peer, taken);
        Ok(taken > 0)
    }

    /// Returns whether all has come and is in the output, which must wait until that `is_free`.
    #[inline(always)]
    fn receive(
        &mut self,
        &Receive { peer, reduce, .. }: &Receive,
        is_free: bool,
        track: &mut Track,
        region: &mut Region,
        moved: &mut bool,
    ) -> Result<bool, Fault> {
        let (piece, size) = (self.piece, track.channel.size());
        let Some(link) = track.channel.link(peer)? else { return Ok(false) };
        track.greetings.involve(peer);
        let mut apply = |arrived: &[u8]| match reduce {
            Some(operands) => Reduction::new(track.arithmetic, operands, size).apply(
                track.kernels,
                region,
                piece,
                arrived,
            ),
            None => region.split().0[piece.outputs()].copy_from_slice(arrived),
        };
        let broken = |cause| Fault::Broken { peer, cause };
        if is_free && let Some(signature) = track.greetings.wholly_unheard(peer) {
            let whole = signature.len() + piece.bytes;
            let lent = link.lend(whole).map_err(broken)?;
            if lent.is_empty() {
                return Ok(false);
            } else if lent.len() >= whole && lent.first_chunk() == Some(signature) {
                apply(&lent[signature.len()..whole]);
                link.release(whole);
                track.greetings.note_heard(peer);
                return Ok(true);
            }
        }
        Ok(track.greetings.hear(peer, link, piece.bytes, moved)?
            && self.collect(link, is_free, apply, moved).map_err(broken)?)
    }

    fn collect(
        &mut self,
        link: &mut Metered,
        is_free: bool,
        mut apply: impl FnMut(&[u8]),
        moved: &mut bool,
    ) -> io::Result<bool> {
        let wanted = self.piece.bytes - self.inbox.len();
        if wanted > 0 {
            let lent = link.lend(wanted)?;
            let arrived = &lent[..lent.len().min(wanted)];
            let bytes = arrived.len();
            if is_free && bytes == self.piece.bytes {
                apply(arrived);
                link.release(bytes);
                return Ok(true);
            } else if bytes > 0 {
                self.inbox.extend_from_slice(arrived);
                link.release(bytes);
                *moved = true;
            }
        }
        let is_whole = is_free && self.inbox.len() == self.piece.bytes;
        if is_whole {
            apply(&self.inbox);
            self.inbox.clear();
        }
        Ok(is_whole)
    }
}
