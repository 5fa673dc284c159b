//! Filling the window with a schedule's transfers, and giving each its turn.

use std::borrow::BorrowMut;

use halay_core::Region;
use halay_schedule::{Blocks, Schedule, Step};

use super::Executor;
use super::transfer::{Action, Reduction};
use super::window::Places;
use crate::Fault;

/// Less is not worth the search for a send to share a pass with.
const LEAST_REFILL_BYTES: usize = 1 << 10;

impl Executor {
    /// Admits the steps that fit, and returns whether none is left.
    pub(super) fn fill(&mut self, schedule: &Schedule) -> bool {
        while self.window.fits_step() {
            let Some((step, chunk)) = self.cursor.next(schedule) else { return true };
            self.admit(step, chunk, schedule.blocks);
        }
        false
    }

    #[inline]
    fn admit(&mut self, step: &Step, chunk: usize, total_blocks: usize) {
        if let Some(send) = &step.send {
            self.admit_half(
                send.peer,
                &send.blocks,
                chunk,
                total_blocks,
                Action::Send(send.source),
            );
        }
        if let Some(receive) = &step.receive {
            let copy =
                if receive.peer == self.channel.rank() { Action::Keep } else { Action::Copy };
            let action = receive.reduce.map_or(copy, |operands| {
                Action::Reduce(Reduction::new(self.arithmetic, operands, self.channel.size()))
            });
            self.admit_half(receive.peer, &receive.blocks, chunk, total_blocks, action);
        }
    }

    #[inline(always)]
    fn admit_half(
        &mut self,
        peer: usize,
        blocks: &Blocks,
        chunk: usize,
        total_blocks: usize,
        action: Action,
    ) {
        self.greetings.involve(peer);
        self.window.admit(total_blocks, |transfer| {
            (transfer.peer, transfer.action) = (peer, action);
            (transfer.blocks, transfer.chunk) = (*blocks, chunk);
            transfer.is_uncached = self.is_uncached == Some(true);
            transfer.bytes = self.layout.locate(*blocks, chunk, &mut transfer.pieces);
        });
    }

    /// The limit of the transfer at `place`, unless other transfers hold it up.
    #[inline]
    pub(super) fn runnable(&self, place: usize) -> Option<usize> {
        let (transfer, limit) = (&self.window[place], self.window.limit(place)?);
        // A signature goes with its data, but is read as soon as it comes.
        let listening = matches!(transfer.action, Action::Copy | Action::Reduce(_))
            && self.greetings.is_due(transfer.peer, false);
        (limit > transfer.done || transfer.bytes == 0 || listening).then_some(limit)
    }

    /// Returns whether any transfer moved.
    #[inline(never)]
    pub(super) fn take_turns<'a>(
        &mut self,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<bool, Fault> {
        let (mut moved, mut served) = (false, 0);
        for place in self.window.in_flight() {
            if served & 1 << place == 0 {
                moved |= self.take_turn(place, regions, &mut served)?;
            }
        }
        Ok(moved)
    }

    /// Returns whether the transfer at `place` moved. A send that shared its turn is `served`.
    #[inline]
    fn take_turn<'a>(
        &mut self,
        place: usize,
        regions: &mut [impl BorrowMut<Region<'a>>],
        served: &mut Places,
    ) -> Result<bool, Fault> {
        let Some(limit) = self.runnable(place) else { return Ok(false) };
        let transfer = &mut self.window[place];
        if matches!(transfer.action, Action::Keep) {
            transfer.keep(&self.kernels, regions, limit, self.channel.size() == 1);
            if transfer.done == transfer.bytes {
                self.window.retire(place);
            }
            return Ok(true);
        }
        let peer = transfer.peer;
        let Some(link) = self.channel.link(peer)? else { return Ok(false) };
        let broken = |cause| Fault::Broken { peer, cause };

        let mut moved = false;
        if let Action::Send(source) = transfer.action {
            let header = self.greetings.unsent(peer);
            if !header.is_empty() || limit > transfer.done {
                let taken = transfer.send(link, header, source, regions, limit).map_err(broken)?;
                self.greetings.note_sent(peer, taken);
                moved = taken > 0;
            }
        } else {
            if !self.greetings.hear(peer, link, transfer.worth_staging(), &mut moved)? {
                return Ok(moved);
            }
            if limit >= transfer.done + LEAST_REFILL_BYTES
                && !self.greetings.is_due(peer, true)
                && let Some((refill, send)) = self.window.refill(place, limit)
                && refill.run(link, &self.kernels, regions).map_err(broken)?
            {
                (moved, *served) = (true, *served | 1 << send);
                if self.window[send].done == self.window[send].bytes {
                    self.window.retire(send);
                }
            } else if limit > self.window[place].done {
                let received = self.window[place].receive(link, &self.kernels, regions, limit);
                moved |= received.map_err(broken)?;
            }
        }

        let transfer = &self.window[place];
        let finished =
            transfer.done == transfer.bytes && !self.greetings.is_due(peer, transfer.is_send());
        if finished {
            self.window.retire(place);
        }
        Ok(moved || finished)
    }
}
