//! A receive and a send in one pass over a link's own memory.
//!
//! Bytes that arrive come from another core's cache, and bytes to send from main memory. One loop
//! that handles both waits for the two at once, which takes a fifth off a large allreduce.

use std::borrow::BorrowMut;
use std::io;

use halay_core::Region;
use halay_kernels::{Kernels, Weights, uncached};
use halay_schedule::Source;

use super::layout::Piece;
use super::transfer::{Action, Reduction, Transfer};
use crate::Metered;

/// A receive, and the send that is next on the same link. Their signatures have passed.
pub struct Refill<'t> {
    pub receive: &'t mut Transfer,
    pub send: &'t mut Transfer,
    /// How much each may take on. A send may count on what this receive is about to write.
    pub receivable: usize,
    pub sendable: usize,
}

impl Refill<'_> {
    /// Returns whether the link had anything that could go this way.
    pub fn run<'a>(
        mut self,
        link: &mut Metered,
        kernels: &Kernels,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> io::Result<bool> {
        let Some(slot) = link.lend_to_refill()? else { return Ok(false) };
        let (lent, sent) = (slot.len(), slot.len().min(self.sendable));
        if lent > self.receivable || !self.receive.takes_whole(sent) {
            return Ok(false);
        }
        let (mut refilled, mut rest) = slot.split_at_mut(sent);
        while !refilled.is_empty() {
            let bytes = self.pour(refilled, kernels, regions);
            refilled = &mut refilled[bytes..];
        }
        while !rest.is_empty() {
            let bytes = self.receive.absorb(rest, kernels, regions);
            rest = &mut rest[bytes..];
        }
        link.send_refilled(lent, sent);
        Ok(true)
    }

    /// Replaces some leading bytes of `slot`, and returns how many.
    #[inline]
    fn pour<'a>(
        &mut self,
        slot: &mut [u8],
        kernels: &Kernels,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> usize {
        let into = self.receive.next_piece(self.send.next_piece(slot.len()).bytes);
        let (from, slot) = (self.send.next_piece(into.bytes), &mut slot[..into.bytes]);
        if let Action::Reduce(reduction) = self.receive.action {
            let (output, own) = reduction.operands(regions[into.tensor].borrow_mut(), into);
            let Reduction { dtype, op, weights } = reduction;
            match own.filter(|_| self.receive.is_uncached) {
                Some(own) => {
                    let swapped =
                        Weights { own: weights.incoming, incoming: weights.own, ..weights };
                    kernels.reduce(dtype, op, swapped, slot, None, own);
                    uncached::copy(output, slot);
                }
                None => kernels.reduce_and_echo(dtype, op, weights, output, own, slot),
            }
        } else {
            let source = self.send.source().unwrap_or(Source::Output);
            let (output, next) = apart(regions, into, from, source);
            if self.receive.is_uncached {
                uncached::copy_and_refill(output, slot, next);
            } else {
                kernels.copy_and_refill(output, slot, next);
            }
        }
        self.receive.pass(into.bytes);
        self.send.pass(into.bytes);
        into.bytes
    }
}

/// The output of `written`, and the `source` of `read`.
fn apart<'r, 'a: 'r>(
    regions: &'r mut [impl BorrowMut<Region<'a>>],
    written: Piece,
    read: Piece,
    source: Source,
) -> (&'r mut [u8], &'r [u8]) {
    const REASON: &str = "the window lets no send and receive reach the same bytes at once";
    if written.tensor != read.tensor {
        let [into, from] = regions.get_disjoint_mut([written.tensor, read.tensor]).expect(REASON);
        let (output, _) = (*into).borrow_mut().split();
        return (&mut output[written.outputs()], read.within((*from).borrow(), source));
    }
    let next = match source {
        Source::Input => read.inputs(),
        Source::Output => read.outputs(),
    };
    match regions[written.tensor].borrow_mut().split() {
        (output, Some(input)) if source == Source::Input => {
            (&mut output[written.outputs()], &input[next])
        }
        (both, _) => {
            let [output, next] = both.get_disjoint_mut([written.outputs(), next]).expect(REASON);
            (output, next)
        }
    }
}
