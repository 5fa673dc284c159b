//! The stages that compute, a tile at a time. All sums are in `f32`, in an order that depends only
//! on the ranks' hosts.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice, try_cast_slice_mut};
use halay_core::quantisation::{BLOCK, Format};
use halay_core::{DType, Op, Reduction};
use halay_engine::Kind;
use halay_kernels::{Block, Kernels, Weights};
use halay_schedule::Blocks;
use halay_schedule::quantised::Stage;

use super::window::{Roles, Window};
use super::{Quantised, format, share};
use crate::call::Tensor;
use crate::context::Context;

/// Two tiles stay in the nearest cache.
const TILE_BLOCKS: usize = 32;

/// A stretch of one tensor.
struct Tile<'a, 't> {
    kernels: &'a Kernels,
    roles: &'a Roles,
    window: &'a mut Window,
    tensor: &'a mut Tensor<'t>,
    dtype: DType,
    encoder: Encoder<'a>,
    block: usize,
    /// Its bytes in the tensor's input and output. `values` has zeros beyond them.
    input: Range<usize>,
    output: Range<usize>,
    /// The bytes of the window's block that are before it, raw and coded.
    raw: usize,
    coded: usize,
    values: &'a mut [Block],
    spare: &'a mut [Block],
}

/// A tile's format, and its place in a residual.
struct Encoder<'a> {
    kernels: &'a Kernels,
    format: Format,
    /// That of its block among those that this rank collects.
    position: usize,
    /// The elements of the tensor's share of that block which are before it.
    skipped: usize,
}

impl Quantised {
    pub(super) fn compute(
        &mut self,
        context: &Context,
        tensors: &mut [Tensor],
        stage: Stage,
        window: usize,
        block: usize,
    ) {
        let (operation, size) = (self.operation, context.size());
        let Reduction { op, prescale, postscale, .. } = operation.reduction;
        let postscale = if op == Op::Average { postscale / size as f64 } else { postscale };
        let (element, mut raw, mut coded) = (operation.dtype.size(), 0, 0);
        let position = self.roles.position_among_collected(block);
        let [values, spare] = &mut [[[0.0; BLOCK]; TILE_BLOCKS]; 2];
        self.layout.locate(Blocks::one(block), window, &mut self.pieces);
        for piece in &self.pieces {
            let tensor = &mut tensors[piece.tensor];
            let (share, format) =
                (share(&operation, tensor, block, size), format(&operation, tensor));
            for start in piece.inputs().step_by(TILE_BLOCKS * BLOCK) {
                let blocks = TILE_BLOCKS.min((piece.inputs().end - start) / BLOCK);
                let (skipped, length) = (start - share.input, share.inputs().end - start);
                let bytes =
                    |first: usize| first * element..(first + length.min(blocks * BLOCK)) * element;
                let mut tile = Tile {
                    kernels: &context.job.kernels,
                    roles: &self.roles,
                    window: &mut self.windows[window % self.pipeline.depth()],
                    tensor,
                    dtype: operation.dtype,
                    encoder: Encoder { kernels: &context.job.kernels, format, position, skipped },
                    block,
                    input: bytes(start),
                    output: bytes(share.output + skipped),
                    raw,
                    coded,
                    values: &mut values[..blocks],
                    spare: &mut spare[..blocks],
                };
                match stage {
                    Stage::Load => tile.load(),
                    Stage::Encode => tile.encode(prescale),
                    Stage::Sum => tile.sum(prescale, postscale, operation.kind),
                    _ => tile.store(),
                }
                raw += blocks * BLOCK * element;
                coded += format.bytes(blocks * BLOCK);
            }
        }
    }
}

impl Tile<'_, '_> {
    fn load(&mut self) {
        let start = self.window.raw_out(self.roles, self.block) + self.raw;
        let raw = &mut self.window.memory.bytes_mut()[start..][..self.input.len()];
        match self.tensor.is_absent() {
            true => raw.fill(0),
            false => raw.copy_from_slice(self.tensor.region.input(self.input.clone())),
        }
    }

    fn encode(&mut self, prescale: f64) {
        let area = self.within(self.window.dealt_out(self.roles, self.block));
        let is_alone = self.roles.collectors.hosts[self.roles.host].len() == 1;
        let is_as_it_lies = is_alone && prescale == 1.0 && self.is_plain();
        let input = is_as_it_lies.then(|| self.tensor.region.input(self.input.clone()));
        if let Some(Ok(blocks)) = input.map(try_cast_slice) {
            return self.encoder.quantise(
                &mut self.window.memory.bytes_mut()[area],
                blocks,
                self.tensor,
            );
        }
        self.sum_within_host(prescale);
        self.quantise(area);
    }

    fn sum(&mut self, prescale: f64, postscale: f64, kind: Kind) {
        self.sum_within_host(prescale);
        for host in (0..self.roles.collectors.hosts.len()).filter(|&host| host != self.roles.host) {
            self.dequantise(self.window.dealt_in(self.roles, host), true);
        }
        self.scale(postscale);
        match kind {
            Kind::Allreduce => {
                self.quantise(self.within(self.window.result(self.roles, self.block)))
            }
            _ => self.write_output(),
        }
    }

    /// The owner too takes the quantised result, so that all ranks have the same.
    fn store(&mut self) {
        let area = self.window.result(self.roles, self.block);
        let wire = &self.window.memory.bytes()[self.within(area.clone())];
        if self.is_plain()
            && let Ok(blocks) =
                try_cast_slice_mut(&mut self.tensor.region.split().0[self.output.clone()])
        {
            return self.kernels.dequantise(self.encoder.format, blocks, wire, false);
        }
        self.dequantise(area, false);
        self.write_output();
    }

    /// Whether the kernels can work on the tensor's own memory, if that holds whole blocks.
    fn is_plain(&self) -> bool {
        self.dtype == DType::F32 && self.encoder.format != Format::Exact && !self.tensor.is_absent()
    }

    fn sum_within_host(&mut self, prescale: f64) {
        let (kernels, roles, dtype) = (self.kernels, self.roles, self.dtype);
        let bytes = self.input.len() / dtype.size() * size_of::<f32>();
        let (sum, padding) = cast_slice_mut::<_, u8>(self.values).split_at_mut(bytes);
        padding.fill(0);
        match self.tensor.is_absent() {
            true => sum.fill(0),
            false => {
                kernels.cast(DType::F32, sum, dtype, self.tensor.region.input(self.input.clone()))
            }
        }
        for place in (0..roles.collectors.hosts[roles.host].len()).filter(|&it| it != roles.place) {
            let start = self.window.raw_in(roles, place, self.block) + self.raw;
            let mut theirs = &self.window.memory.bytes()[start..][..self.input.len()];
            if dtype != DType::F32 {
                let widened = &mut cast_slice_mut(self.spare)[..bytes];
                kernels.cast(DType::F32, widened, dtype, theirs);
                theirs = widened;
            }
            add(kernels, sum, theirs);
        }
        self.scale(prescale);
    }

    fn scale(&mut self, factor: f64) {
        if factor != 1.0 {
            self.kernels.scale(DType::F32, factor, cast_slice_mut(self.values));
        }
    }

    fn quantise(&mut self, area: Range<usize>) {
        self.encoder.quantise(&mut self.window.memory.bytes_mut()[area], self.values, self.tensor);
    }

    fn dequantise(&mut self, area: Range<usize>, adds: bool) {
        let wire = &self.window.memory.bytes()[self.within(area)];
        match self.encoder.format {
            Format::Exact if adds => add(self.kernels, cast_slice_mut(self.values), wire),
            Format::Exact => cast_slice_mut(self.values).copy_from_slice(wire),
            format => self.kernels.dequantise(format, self.values, wire, adds),
        }
    }

    fn write_output(&mut self) {
        if !self.tensor.is_absent() {
            let bytes = self.output.len() / self.dtype.size() * size_of::<f32>();
            let output = &mut self.tensor.region.split().0[self.output.clone()];
            self.kernels.cast(self.dtype, output, DType::F32, &cast_slice(self.values)[..bytes]);
        }
    }

    /// Its part of a block's coded bytes.
    fn within(&self, area: Range<usize>) -> Range<usize> {
        let start = area.start + self.coded;
        start..start + self.encoder.format.bytes(self.values.len() * BLOCK)
    }
}

impl Encoder<'_> {
    fn quantise(&self, wire: &mut [u8], blocks: &[Block], tensor: &Tensor) {
        if self.format == Format::Exact {
            return wire.copy_from_slice(cast_slice(blocks));
        }
        let Some(residual) = &tensor.residual else {
            self.kernels.quantise(self.format, wire, blocks, None);
            return;
        };
        let dropped = &mut *residual.lock();
        // Another call in flight may have taken it over.
        let start = dropped.starts.get(self.position).map(|start| start + self.skipped / BLOCK);
        let values = start.and_then(|start| dropped.values.get_mut(start..start + blocks.len()));
        let found = self.kernels.quantise(self.format, wire, blocks, values);
        dropped.staleness.blocks += found.blocks;
        dropped.staleness.stale += found.stale;
    }
}

fn add(kernels: &Kernels, sum: &mut [u8], more: &[u8]) {
    kernels.reduce(DType::F32, Op::Sum, Weights { own: 1, incoming: 1, total: 2 }, sum, None, more);
}
