//! A small call on one tensor, whose sends go one at a time, as do its receives.
//!
//! Keeping a window would take longer than the data does. The bytes on each link are the same
//! either way.

use std::io::{self, IoSlice};

use halay_core::{DType, Op, Region};
use halay_kernels::Kernels;
use halay_schedule::{Receive, Schedule, Send, Source, Step};

use super::Piece;
use super::greeting::Greetings;
use super::transfer::Reduction;
use crate::{Channel, Fault, Interest, Metered};

const MOST_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct SmallCall {
    /// One for each block.
    pieces: Vec<Piece>,
    /// The steps whose send and whose receive are next.
    sending: usize,
    receiving: usize,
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
    /// Starts on the piece that `place` gives for each block, and returns whether those suit it.
    #[inline(always)]
    pub fn start(&mut self, schedule: &Schedule, place: impl Fn(usize) -> Piece) -> bool {
        (self.sending, self.receiving, self.sent) = (0, 0, 0);
        self.inbox.clear();
        self.pieces.clear();
        schedule.is_plain
            && (0..schedule.blocks).map(place).all(|piece| {
                self.pieces.push(piece);
                (1..=MOST_BYTES).contains(&piece.bytes) && piece.tensor == self.pieces[0].tensor
            })
    }

    #[inline]
    pub fn tensor(&self) -> usize {
        self.pieces[0].tensor
    }

    #[inline]
    pub fn is_done(&self, schedule: &Schedule) -> bool {
        self.receiving == schedule.steps.len()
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
        while let Some(step) = schedule.steps.get(self.receiving) {
            while let Some(ready) = self.ready_to_send(schedule) {
                if let Some(send) = &ready.send {
                    moved |= self.send(send, &mut track, region)?;
                    if self.sent < self.pieces[send.blocks.first].bytes {
                        break;
                    }
                }
                (self.sending, self.sent) = (self.sending + 1, 0);
            }
            let has_left = self.sending > self.receiving;
            let is_through = match &step.receive {
                None => has_left,
                Some(receive) if receive.peer == track.channel.rank() => {
                    if let (true, (output, Some(input))) = (has_left, region.split()) {
                        let piece = self.pieces[receive.blocks.first];
                        output[piece.outputs()].copy_from_slice(&input[piece.inputs()]);
                    }
                    has_left
                }
                Some(receive) => self.receive(receive, has_left, &mut track, region, &mut moved)?,
            };
            if !is_through {
                break;
            }
            (self.receiving, moved) = (self.receiving + 1, true);
        }
        Ok(moved)
    }

    /// Has `channel` watch the links that hold up this call.
    pub fn watch(&self, schedule: &Schedule, channel: &mut Channel) {
        if let Some(send) = self.ready_to_send(schedule).and_then(|step| step.send) {
            channel.watch(send.peer, Interest::ROOM);
        }
        if let Some(receive) = schedule.steps.get(self.receiving).and_then(|step| step.receive)
            && receive.peer != channel.rank()
            && self.inbox.len() < self.pieces[receive.blocks.first].bytes
        {
            channel.watch(receive.peer, Interest::BYTES);
        }
    }

    /// The step whose send is next, unless that must wait. No receive changes the input.
    #[inline(always)]
    fn ready_to_send<'s>(&self, schedule: &'s Schedule) -> Option<&'s Step> {
        schedule.steps.get(self.sending).filter(|step| {
            self.sending == self.receiving || step.send.is_none_or(|it| it.source == Source::Input)
        })
    }

    #[inline(always)]
    fn send(
        &mut self,
        &Send { peer, source, blocks }: &Send,
        track: &mut Track,
        region: &Region,
    ) -> Result<bool, Fault> {
        let Some(link) = track.channel.link(peer)? else { return Ok(false) };
        track.greetings.involve(peer);
        let header = track.greetings.unsent(peer);
        let data = self.pieces[blocks.first].within(region, source);
        let parts = [header, &data[self.sent..]].map(IoSlice::new);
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
        &Receive { peer, reduce, blocks }: &Receive,
        is_free: bool,
        track: &mut Track,
        region: &mut Region,
        moved: &mut bool,
    ) -> Result<bool, Fault> {
        let (piece, size) = (self.pieces[blocks.first], track.channel.size());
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
            && self.collect(link, piece.bytes, is_free, apply, moved).map_err(broken)?)
    }

    fn collect(
        &mut self,
        link: &mut Metered,
        whole: usize,
        is_free: bool,
        mut apply: impl FnMut(&[u8]),
        moved: &mut bool,
    ) -> io::Result<bool> {
        let wanted = whole - self.inbox.len();
        if wanted > 0 {
            let lent = link.lend(wanted)?;
            let arrived = &lent[..lent.len().min(wanted)];
            let bytes = arrived.len();
            if is_free && bytes == whole {
                apply(arrived);
                link.release(bytes);
                return Ok(true);
            } else if bytes > 0 {
                self.inbox.extend_from_slice(arrived);
                link.release(bytes);
                *moved = true;
            }
        }
        let is_whole = is_free && self.inbox.len() == whole;
        if is_whole {
            apply(&self.inbox);
            self.inbox.clear();
        }
        Ok(is_whole)
    }
}
