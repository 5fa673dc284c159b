//! Where a schedule's blocks and chunks lie in the tensors of a call.
//!
//! Every tensor is cut into the schedule's number of blocks by itself, and block `b` of the call
//! is block `b` of each tensor in turn. So an element's block, which decides its order of
//! summation, does not depend on what it was fused with. Nothing is copied to fuse.

use std::ops::Range;

use halay_core::Region;
use halay_schedule::Blocks;

/// Blocks and chunks start at multiples of a cache line from the start of their tensor, or else of
/// their block, so that no cut splits an element.
pub const GRAIN_BYTES: usize = 64;

/// A contiguous part of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub tensor: usize,
    pub range: Range<usize>,
}

#[derive(Default)]
pub struct Layout {
    /// Every piece that is not empty, block by block, with its offset in its block.
    pieces: Vec<(usize, Piece)>,
    /// Each block's share of `pieces`.
    blocks: Vec<Range<usize>>,
    chunk_bytes: usize,
}

impl Layout {
    /// Cuts `regions` into `blocks`, and returns how many chunks the longest block has.
    #[inline]
    pub fn cut(&mut self, regions: &[Region], blocks: usize, chunk_bytes: usize) -> usize {
        self.pieces.clear();
        self.blocks.clear();
        self.chunk_bytes = chunk_bytes.max(1).next_multiple_of(GRAIN_BYTES);
        let mut longest = 0;
        for block in 0..blocks {
            let (first, mut offset) = (self.pieces.len(), 0);
            for (tensor, region) in regions.iter().enumerate() {
                let range = share(region.bytes(), block, blocks);
                if !range.is_empty() {
                    let bytes = range.len();
                    self.pieces.push((offset, Piece { tensor, range }));
                    offset += bytes;
                }
            }
            self.blocks.push(first..self.pieces.len());
            longest = longest.max(offset);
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
            let first =
                pieces.partition_point(|(offset, piece)| offset + piece.range.len() <= start);
            for (offset, piece) in pieces[first..].iter().take_while(|(offset, _)| *offset < end) {
                let from = piece.range.start + start.saturating_sub(*offset);
                let to = piece.range.end.min(piece.range.start + (end - offset));
                bytes += to - from;
                match found.last_mut() {
                    Some(last) if (last.tensor, last.range.end) == (piece.tensor, from) => {
                        last.range.end = to;
                    }
                    _ => found.push(Piece { tensor: piece.tensor, range: from..to }),
                }
            }
        }
        bytes
    }
}

/// The part of a tensor of `bytes` that belongs to `block`.
#[inline]
fn share(bytes: usize, block: usize, blocks: usize) -> Range<usize> {
    if blocks == 1 {
        return 0..bytes;
    }
    let block_bytes = bytes.div_ceil(blocks).next_multiple_of(GRAIN_BYTES);
    (block * block_bytes).min(bytes)..((block + 1) * block_bytes).min(bytes)
}
