//! Cutting a batch into windows of host memory, each of which is one call on the CPU.

use std::ops::Range;

use halay_core::{Op, Region};

use super::batch_buffers::{ALIGNMENT, BatchBuffers, Item, Load, Slice, Span, extent};
use halay_runtime::Residual;
use halay_runtime::call::Tensor;

/// Large enough to hide the cost of a copy and a call, and small enough to overlap them soon.
const WINDOW_BYTES: usize = 2 << 20;
const LEAST_PIECE_BYTES: usize = 16 << 10;

pub struct HostWindow {
    pub bytes: usize,
    /// What comes from the GPU before the call, and goes there after it, with offsets in the window.
    pub loads: Vec<(Span, usize)>,
    pub stores: Vec<(Span, usize)>,
    pub work: Work,
}

pub enum Work {
    /// Each slice has its lanes side by side, and then room for a result if they are several.
    Slices {
        slices: Vec<Slice>,
        lanes: usize,
        /// One for each slice.
        residuals: Vec<Option<Residual>>,
        /// What a short lane lacks. It must be zero, or it would set the step of a quantised block.
        gaps: Vec<Range<usize>>,
    },
    /// By rank. The bytes received start at `split`, and count from there.
    Exchange { sent: Vec<Range<usize>>, received: Vec<Range<usize>>, split: usize },
}

impl BatchBuffers {
    /// All members get as many. `longest` is the most that any rank sends another in an exchange.
    pub fn windows(&self, longest: usize) -> Vec<HostWindow> {
        let piece =
            |pieces: usize| LEAST_PIECE_BYTES.max(WINDOW_BYTES / pieces / ALIGNMENT * ALIGNMENT);
        match &self.load {
            Load::Sliced(items) => {
                // Adasum weighs whole tensors, and a residual is of one.
                let reduction = self.operation.reduction;
                let is_whole = reduction.op == Op::Adasum || reduction.quantises();
                let lane = |item: &Item| item.rows.div_ceil(self.lanes) * item.row_bytes;
                let sizes = items.iter().map(lane).filter(|_| is_whole);
                let limit = sizes.fold(piece(self.lanes), usize::max).next_multiple_of(ALIGNMENT);
                let groups = self.slices(items, limit);
                groups.into_iter().map(|slices| self.window_of(slices)).collect()
            }
            Load::Exchanged { sent, received } => {
                let piece = piece(sent.len());
                let window = |start| self.window_between(sent, received, start..start + piece);
                (0..longest).step_by(piece).map(window).collect()
            }
        }
    }

    fn window_of(&self, slices: Vec<Slice>) -> HostWindow {
        let (lanes, (mut loads, mut stores, mut gaps)) =
            (self.lanes, <(Vec<_>, Vec<_>, Vec<_>)>::default());
        for (slice, lane) in slices.iter().flat_map(|one| (0..lanes).map(move |lane| (one, lane))) {
            let (stretch, end) = (
                self.stretch(slice, lane),
                slice.offset * places(lanes) + (lane + 1) * slice.bytes,
            );
            let lacking = slice.bytes - stretch.as_ref().map_or(0, |stretch| stretch.bytes);
            gaps.extend((lacking > 0).then_some(end - lacking..end));
            let Some(stretch) = stretch else { continue };
            let at = |address, place| {
                let offset = slice.offset * places(lanes) + place * slice.bytes;
                (address != 0).then_some((Span { address, bytes: stretch.bytes }, offset))
            };
            loads.extend(at(stretch.input, lane));
            stores.extend(at(stretch.output, places(lanes) - 1));
        }
        let bytes = extent(&slices) * places(lanes);
        let residual = |slice: &Slice| self.residuals.get(slice.item.index).cloned().flatten();
        let residuals = slices.iter().map(residual).collect();
        HostWindow { bytes, loads, stores, work: Work::Slices { slices, lanes, residuals, gaps } }
    }

    /// Takes the same `range` of what each pair of ranks exchanges.
    fn window_between(
        &self,
        sent: &[Vec<Span>],
        received: &[Vec<Span>],
        range: Range<usize>,
    ) -> HostWindow {
        let (loads, outgoing, split) = self.lay_out(sent, &range);
        let (mut stores, incoming, bytes) = self.lay_out(received, &range);
        stores.iter_mut().for_each(|(_, offset)| *offset += split);
        let work = Work::Exchange { sent: outgoing, received: incoming, split };
        HostWindow { bytes: split + bytes, loads, stores, work }
    }

    /// The copies, where each rank's bytes lie, and their end. Bytes for several ranks lie once.
    fn lay_out(
        &self,
        by_rank: &[Vec<Span>],
        range: &Range<usize>,
    ) -> (Vec<(Span, usize)>, Vec<Range<usize>>, usize) {
        let (mut copies, mut places, mut end) = (Vec::new(), vec![0..0; by_rank.len()], 0);
        let mut previous = None::<usize>;
        for (rank, spans) in by_rank.iter().enumerate().filter(|&(rank, _)| rank != self.rank) {
            if let Some(alike) = previous.replace(rank).filter(|&other| by_rank[other] == *spans) {
                places[rank] = places[alike].clone();
                continue;
            }
            let (start, mut passed) = (end, 0);
            for span in spans {
                let (from, to) = (range.start.max(passed), range.end.min(passed + span.bytes));
                if from < to {
                    let address = span.address + (from - passed) as u64;
                    copies.push((Span { address, bytes: to - from }, end));
                    end += to - from;
                }
                passed += span.bytes;
            }
            places[rank] = start..end;
        }
        (copies, places, end)
    }
}

impl HostWindow {
    /// The tensors of its call, in its `memory`.
    pub fn tensors<'a>(&self, mut memory: &'a mut [u8]) -> Vec<Tensor<'a>> {
        let (slices, lanes, residuals) = match &self.work {
            Work::Slices { slices, lanes, residuals, .. } => (slices, *lanes, residuals),
            &Work::Exchange { split, .. } => {
                let (sent, received) = memory[..self.bytes].split_at_mut(split);
                return vec![Tensor::new(Region::apart(sent, received), 0, 0)];
            }
        };
        let tensor = |&Slice { item, bytes, .. }: &Slice| {
            let own = memory.split_off_mut(..bytes.next_multiple_of(ALIGNMENT) * places(lanes));
            match own.filter(|_| !item.is_absent).map(|own| own.split_at_mut(lanes * bytes)) {
                None => Tensor::absent(bytes),
                Some((input, _)) if lanes == 1 => Tensor::new(Region::in_place(input), 1, bytes),
                Some((input, rest)) => {
                    Tensor::new(Region::apart(input, &mut rest[..bytes]), lanes, bytes)
                }
            }
        };
        let tensors = slices.iter().map(tensor).zip(residuals.iter().cloned());
        tensors.map(|(tensor, residual)| Tensor { residual, ..tensor }).collect()
    }
}

fn places(lanes: usize) -> usize {
    lanes + usize::from(lanes > 1)
}
