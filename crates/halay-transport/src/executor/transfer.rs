//! Half of a step, on its way: the bytes that go to one link, or come from one.

use std::borrow::BorrowMut;
use std::io::{self, IoSlice};

use arrayvec::ArrayVec;
use halay_core::{DType, Op, Region};
use halay_kernels::{Kernels, Weights, uncached};
use halay_schedule::{Blocks, Operands, Source};

use super::layout::Piece;
use crate::Metered;

/// The most pieces in one send.
const PARTS: usize = 128;
/// From this length, a piece that is only copied is worth a call of its own to the link.
const DIRECT_BYTES: usize = 16 << 10;
/// The most that a local copy takes in one turn, so that the links stay busy.
const KEEP_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Action {
    Send(Source),
    Reduce(Reduction),
    Copy,
    /// From this rank's own input.
    Keep,
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub dtype: DType,
    pub op: Op,
    pub weights: Weights,
}

pub struct Transfer {
    pub action: Action,
    pub peer: usize,
    pub blocks: Blocks,
    pub chunk: usize,
    pub pieces: Vec<Piece>,
    pub bytes: usize,
    /// Bytes sent, or written to the output.
    pub done: usize,
    /// Whether the link may put some of a copy in place by itself, once it has been asked.
    pub is_advertised: Option<bool>,
    /// Whether a copy writes past the cache.
    pub is_uncached: bool,
    /// The first unfinished piece. It shrinks from the front as it is worked on.
    next_piece: usize,
    /// The first bytes of an element that the link cut in two.
    partial: ArrayVec<u8, 8>,
}

impl Transfer {
    pub fn idle() -> Self {
        Transfer {
            action: Action::Copy,
            peer: 0,
            blocks: Blocks::one(0),
            chunk: 0,
            pieces: Vec::new(),
            bytes: 0,
            done: 0,
            is_advertised: None,
            is_uncached: false,
            next_piece: 0,
            partial: ArrayVec::new(),
        }
    }

    #[inline]
    pub fn rewind(&mut self) {
        (self.done, self.next_piece, self.is_advertised) = (0, 0, None);
        self.partial.clear();
    }

    #[inline]
    pub fn is_send(&self) -> bool {
        matches!(self.action, Action::Send(_))
    }

    /// Where a send reads.
    #[inline]
    pub fn source(&self) -> Option<Source> {
        if let Action::Send(source) = self.action { Some(source) } else { None }
    }

    /// What is left of the first unfinished piece, up to `most` bytes.
    #[inline]
    pub fn next_piece(&self, most: usize) -> Piece {
        self.pieces[self.next_piece].slice(0, most)
    }

    pub fn unfinished_pieces(&self) -> &[Piece] {
        &self.pieces[self.next_piece..]
    }

    /// What a receive has yet to take from its link.
    pub fn unread_bytes(&self) -> usize {
        self.bytes - self.done - self.partial.len()
    }

    /// Whether the next `bytes` to arrive would be cut in no element that has to be reduced.
    #[inline]
    pub fn takes_whole(&self, bytes: usize) -> bool {
        let Action::Reduce(reduction) = self.action else { return true };
        self.partial.is_empty() && bytes & (reduction.dtype.size() - 1) == 0
    }

    /// How much to ask of a link along with a signature that comes first.
    #[inline]
    pub fn worth_staging(&self) -> usize {
        let left = self.bytes - self.done;
        if matches!(self.action, Action::Copy) { left.min(DIRECT_BYTES) } else { left }
    }

    /// Offers `header` and then the data up to byte `limit`. Returns how much of both was taken.
    #[inline]
    pub fn send<'a>(
        &mut self,
        link: &mut Metered,
        header: &[u8],
        source: Source,
        regions: &[impl BorrowMut<Region<'a>>],
        limit: usize,
    ) -> io::Result<usize> {
        let mut parts = ArrayVec::<IoSlice, PARTS>::new();
        if !header.is_empty() {
            parts.push(IoSlice::new(header));
        }
        let mut allowed = limit - self.done;
        for piece in self.unfinished_pieces() {
            if allowed == 0 || parts.is_full() {
                break;
            }
            let (piece, region) = (piece.slice(0, allowed), regions[piece.tensor].borrow());
            allowed -= piece.bytes;
            parts.push(IoSlice::new(piece.within(region, source)));
        }
        let taken = link.send(&parts)?;
        let mut data = taken.saturating_sub(header.len());
        while data > 0 {
            let bytes = data.min(self.pieces[self.next_piece].bytes);
            self.pass(bytes);
            data -= bytes;
        }
        Ok(taken)
    }

    /// Takes in what has arrived, up to byte `limit`, and returns whether anything had.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        link: &mut Metered,
        kernels: &Kernels,
        regions: &mut [impl BorrowMut<Region<'a>>],
        limit: usize,
    ) -> io::Result<bool> {
        let allowed = limit - self.done;
        let piece = self.next_piece(allowed);
        if matches!(self.action, Action::Copy)
            && (piece.bytes >= DIRECT_BYTES || self.is_advertised == Some(true))
        {
            let (output, _) = regions[piece.tensor].borrow_mut().split();
            let into = &mut output[piece.outputs()];
            let bytes =
                if self.is_uncached { link.receive_uncached(into) } else { link.receive(into) }?;
            self.pass(bytes);
            return Ok(bytes > 0);
        }

        let allowed = allowed - self.partial.len();
        let lent = link.lend(allowed)?;
        let bytes = lent.len().min(allowed);
        if bytes == 0 {
            return Ok(false);
        }
        let mut arrived = &lent[..bytes];
        while !arrived.is_empty() {
            arrived = &arrived[self.absorb(arrived, kernels, regions)..];
        }
        link.release(bytes);
        Ok(true)
    }

    /// Copies some of the input to the output, up to byte `limit`.
    #[inline]
    pub fn keep<'a>(
        &mut self,
        kernels: &Kernels,
        regions: &mut [impl BorrowMut<Region<'a>>],
        limit: usize,
        alone: bool,
    ) {
        let limit = if alone { limit } else { limit.min(self.done + KEEP_BYTES) };
        while self.done < limit {
            let piece = self.next_piece(limit - self.done);
            if let (output, Some(input)) = regions[piece.tensor].borrow_mut().split() {
                let (out, from) = (&mut output[piece.outputs()], &input[piece.inputs()]);
                if self.is_uncached && !alone {
                    uncached::copy(out, from)
                } else {
                    kernels.copy(out, from)
                }
            }
            self.pass(piece.bytes);
        }
    }

    /// Applies some leading bytes of `arrived` to the next piece, and returns how many.
    #[inline]
    pub fn absorb<'a>(
        &mut self,
        arrived: &[u8],
        kernels: &Kernels,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> usize {
        let piece = self.next_piece(arrived.len());
        let (region, bytes) = (regions[piece.tensor].borrow_mut(), piece.bytes);
        let Action::Reduce(reduction) = self.action else {
            kernels.copy(&mut region.split().0[piece.outputs()], &arrived[..bytes]);
            self.pass(bytes);
            return bytes;
        };

        let element_bytes = reduction.dtype.size();
        let whole = bytes & !(element_bytes - 1);
        if whole > 0 && self.partial.is_empty() {
            reduction.apply(kernels, region, piece, &arrived[..whole]);
            self.pass(whole);
            return whole;
        }
        let taken = bytes.min(element_bytes - self.partial.len());
        self.partial.extend(arrived[..taken].iter().copied());
        if self.partial.len() == element_bytes {
            reduction.apply(kernels, region, piece, &self.partial.take());
            self.pass(element_bytes);
        }
        taken
    }

    /// Moves on by `bytes` within the next piece.
    #[inline]
    pub fn pass(&mut self, bytes: usize) {
        let piece = &mut self.pieces[self.next_piece];
        *piece = piece.slice(bytes, piece.bytes);
        self.next_piece += usize::from(piece.bytes == 0);
        self.done += bytes;
    }
}

impl Reduction {
    /// What a receive does on one of `size` ranks.
    #[inline]
    pub fn new((dtype, op): (DType, Op), operands: Operands, size: usize) -> Self {
        let (own, incoming) = (operands.own as u32, operands.incoming as u32);
        Reduction { dtype, op, weights: Weights { own, incoming, total: size as u32 } }
    }

    /// Folds `incoming` into the start of `from`.
    #[inline]
    pub fn apply(self, kernels: &Kernels, region: &mut Region, from: Piece, incoming: &[u8]) {
        let (output, own) = self.operands(region, Piece { bytes: incoming.len(), ..from });
        kernels.reduce(self.dtype, self.op, self.weights, output, own, incoming);
    }

    /// The output of `piece`, and this rank's operand if that lies elsewhere.
    #[inline]
    pub fn operands<'r>(
        self,
        region: &'r mut Region,
        piece: Piece,
    ) -> (&'r mut [u8], Option<&'r [u8]>) {
        let (output, input) = region.split();
        let own = input.filter(|_| Source::holding(self.weights.own as usize) == Source::Input);
        (&mut output[piece.outputs()], own.map(|own| &own[piece.inputs()]))
    }
}
