//! Reductions that cannot run on the caller's memory as it is: scaled, compressed, widened, short
//! of a tensor, or in need of room for partial results.
//!
//! A *window* is the same stretch of every block, so an element keeps its block, and with that its
//! order of summation. While one window travels, the time spent waiting for links goes to storing
//! the one before and loading the one after.

use std::ops::Range;

use halay_core::Region;
use halay_schedule::Blocks;
use halay_schedule::LEAST_CHUNK_BYTES;
use halay_transport::{Fault, Layout, Piece, Progress};

use super::codec::Codec;
use super::rounds::Rounds;
use super::scratch::Scratch;
use crate::call::Tensor;
use crate::context::Context;

#[derive(Default)]
pub struct Staging {
    codec: Option<Codec>,
    /// Over the caller's tensors, with a chunk for each window.
    layout: Layout,
    blocks: usize,
    /// The blocks in which this rank has a result.
    results: Range<usize>,
    /// Windows in all, and how many have been loaded, have travelled, and have been stored.
    count: usize,
    loaded: usize,
    travelled: usize,
    stored: usize,
    windows: [StagedWindow; 2],
    pieces: Vec<Piece>,
}

/// Blocks of elements in their wire type, one after another.
#[derive(Default)]
pub struct StagedWindow {
    pub memory: Scratch,
    /// Where each block starts, and where the last one ends.
    starts: Vec<usize>,
}

impl Staging {
    /// Prepares for a call with windows of about `window_bytes`.
    pub fn cut(
        &mut self,
        codec: Codec,
        window_bytes: usize,
        blocks: usize,
        results: Range<usize>,
        tensors: usize,
        place: impl Fn(usize, usize) -> Piece,
    ) {
        let chunk_bytes = codec.tensor_bytes(LEAST_CHUNK_BYTES.max(window_bytes / blocks));
        self.count = self.layout.cut(tensors, blocks, chunk_bytes, place);
        (self.codec, self.blocks, self.results) = (Some(codec), blocks, results);
        (self.loaded, self.travelled, self.stored) = (0, 0, 0);
    }

    /// Sends the next window on its way. The one two before it must have been stored.
    pub fn start_round(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        if self.loaded == self.travelled {
            self.load(context, tensors)?;
        }
        let (window, codec) = (&self.windows[self.travelled % 2], self.codec());
        rounds.start(codec.wire, codec.op, 1, |_, block| Piece::at(0, window.block(block)));
        Ok(())
    }

    pub fn advance(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let window = &mut self.windows[self.travelled % 2];
        match rounds.advance(&mut [Region::in_place(window.memory.bytes_mut())])? {
            Progress::Done => {
                self.travelled += 1;
                let is_last = self.travelled == self.count;
                while self.stored + usize::from(!is_last) < self.travelled {
                    self.store(context, tensors);
                }
                if is_last {
                    return Ok(Progress::Done);
                }
                self.start_round(context, rounds, tensors)?;
            }
            Progress::Moved => {}
            Progress::Blocked if self.stored < self.travelled => self.store(context, tensors),
            Progress::Blocked if self.loaded < self.count.min(self.travelled + 2) => {
                self.load(context, tensors)?;
            }
            Progress::Blocked => return Ok(Progress::Blocked),
        }
        Ok(Progress::Moved)
    }

    pub fn codec(&self) -> Codec {
        self.codec.expect("a call is cut before it runs")
    }

    pub fn first_window(&mut self) -> &mut StagedWindow {
        &mut self.windows[0]
    }

    /// Encodes the next window.
    pub fn load(&mut self, context: &Context, tensors: &[Tensor]) -> Result<(), Fault> {
        let (codec, kernels) = (self.codec(), &context.job.kernels);
        let StagedWindow { memory, starts } = &mut self.windows[self.loaded % 2];
        let mut end = 0;
        starts.clear();
        for block in 0..self.blocks {
            starts.push(end);
            let bytes = self.layout.locate(Blocks::one(block), self.loaded, &mut self.pieces);
            memory.grow_to(end + codec.wire_bytes(bytes))?;
            for piece in &self.pieces {
                let wire = &mut memory.bytes_mut()[end..][..codec.wire_bytes(piece.bytes)];
                match &tensors[piece.tensor] {
                    tensor if tensor.is_absent() => codec.encode_nothing(kernels, wire),
                    tensor => codec.encode(kernels, wire, tensor.region.input(piece.inputs())),
                }
                end += wire.len();
            }
        }
        starts.push(end);
        self.loaded += 1;
        Ok(())
    }

    /// Decodes the results in the oldest window.
    pub fn store(&mut self, context: &Context, tensors: &mut [Tensor]) {
        let (codec, window) = (self.codec(), &self.windows[self.stored % 2]);
        for block in self.results.clone() {
            self.layout.locate(Blocks::one(block), self.stored, &mut self.pieces);
            let mut rest = &window.memory.bytes()[window.block(block)];
            for piece in &self.pieces {
                let (wire, tensor);
                (wire, rest) = rest.split_at(codec.wire_bytes(piece.bytes));
                tensor = &mut tensors[piece.tensor];
                if !tensor.is_absent() {
                    let output = &mut tensor.region.split().0[piece.outputs()];
                    codec.decode(&context.job.kernels, context.size(), output, wire);
                }
            }
        }
        self.stored += 1;
    }
}

impl StagedWindow {
    pub fn block(&self, block: usize) -> Range<usize> {
        self.starts[block]..self.starts[block + 1]
    }
}
