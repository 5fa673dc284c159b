//! Where a schedule's blocks and chunks lie in the tensors of a call.
//!
//! Every tensor is cut into the schedule's number of blocks by itself, and block `b` of the call
//! is block `b` of each tensor in turn. So an element's block, which decides its order of
//! summation, does not depend on what it was fused with. Nothing is copied to fuse.

use std::ops::Range;

use halay_core::Region;
use halay_schedule::{Blocks, Source};

/// Blocks and chunks start at multiples of a cache line from the start of their tensor, or else of
/// their block, so that no cut splits an element.
pub const GRAIN_BYTES: usize = 64;

/// A contiguous part of one tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// The tensor's place in its call.
    pub tensor: usize,
    /// Where the piece starts in the input, if it is read there.
    pub input: usize,
    /// Where it starts in the output, if it is written.
    pub output: usize,
    /// Its length.
    pub bytes: usize,
}

/// The pieces of a call.
#[derive(Default)]
pub struct Layout {
    /// Every piece that is not empty, block by block, with its offset in its block.
    pieces: Vec<(usize, Piece)>,
    /// Each block's share of `pieces`.
    blocks: Vec<Range<usize>>,
    chunk_bytes: usize,
    /// The length of all blocks.
    pub(super) bytes: usize,
}

impl Piece {
    /// The same `range` of a tensor's input and output.
    #[inline]
    pub fn at(tensor: usize, range: Range<usize>) -> Self {
        Piece { tensor, input: range.start, output: range.start, bytes: range.len() }
    }

    /// What belongs to `block` when a tensor of `bytes` is cut evenly.
    #[inline]
    pub fn share(tensor: usize, bytes: usize, block: usize, blocks: usize) -> Self {
        if blocks == 1 {
            return Piece::at(tensor, 0..bytes);
        }
        let block_bytes = bytes.div_ceil(blocks).next_multiple_of(GRAIN_BYTES);
        Piece::at(tensor, (block * block_bytes).min(bytes)..((block + 1) * block_bytes).min(bytes))
    }

    /// The part from byte `start` to byte `end`, or to its own end if that comes first.
    #[inline]
    pub(super) fn slice(self, start: usize, end: usize) -> Self {
        let bytes = end.min(self.bytes) - start;
        Piece { input: self.input + start, output: self.output + start, bytes, ..self }
    }

    /// What there is to send of it.
    #[inline]
    pub(super) fn within<'r>(&self, region: &'r Region, source: Source) -> &'r [u8] {
        match source {
            Source::Input => region.input(self.inputs()),
            Source::Output => region.output(self.outputs()),
        }
    }

    /// Its bytes in the input.
    #[inline]
    pub fn inputs(&self) -> Range<usize> {
        self.input..self.input + self.bytes
    }

    /// Its bytes in the output.
    #[inline]
    pub fn outputs(&self) -> Range<usize> {
        self.output..self.output + self.bytes
    }
}

impl Layout {
    /// Lays out what `place` gives for each tensor and block, and returns how many chunks the
    /// longest block has.
    #[inline(never)]
    pub fn cut(
        &mut self,
        tensors: usize,
        blocks: usize,
        chunk_bytes: usize,
        place: impl Fn(usize, usize) -> Piece,
    ) -> usize {
        self.pieces.clear();
        self.blocks.clear();
        self.bytes = 0;
        self.chunk_bytes = chunk_bytes.max(1).next_multiple_of(GRAIN_BYTES);
        let mut longest = 0;
        for block in 0..blocks {
            let (first, mut offset) = (self.pieces.len(), 0);
            for piece in (0..tensors).map(|tensor| place(tensor, block)) {
                if piece.bytes > 0 {
                    self.pieces.push((offset, piece));
                    offset += piece.bytes;
                }
            }
            self.blocks.push(first..self.pieces.len());
            longest = longest.max(offset);
            self.bytes += offset;
        }
        if longest <= self.chunk_bytes { 1 } else { longest.div_ceil(self.chunk_bytes) }
    }

    /// Lists the pieces of one chunk of `blocks` in `found`, and returns their total length.
    #[inline]
    pub fn locate(&self, blocks: Blocks, chunk: usize, found: &mut Vec<Piece>) -> usize {
        let (start, end) = (chunk * self.chunk_bytes, (chunk + 1) * self.chunk_bytes);
        let mut bytes = 0;
        found.clear();
        for index in 0..blocks.count {
            let pieces = &self.pieces[self.blocks[blocks.nth(index, self.blocks.len())].clone()];
            let first = pieces.partition_point(|(offset, piece)| offset + piece.bytes <= start);
            for (offset, piece) in pieces[first..].iter().take_while(|(offset, _)| *offset < end) {
                let piece = piece.slice(start.saturating_sub(*offset), end - offset);
                bytes += piece.bytes;
                match found.last_mut() {
                    Some(last)
                        if (last.tensor, last.inputs().end, last.outputs().end)
                            == (piece.tensor, piece.input, piece.output) =>
                    {
                        last.bytes += piece.bytes;
                    }
                    _ => found.push(piece),
                }
            }
        }
        bytes
    }
}
