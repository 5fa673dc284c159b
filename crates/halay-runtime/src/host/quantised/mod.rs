//! Reductions that are quantised between hosts, by the stages of [`halay_schedule::quantised`].
//!
//! A round's transfers only copy bytes. The time spent waiting for them goes to its arithmetic.

mod arithmetic;
mod window;

use halay_core::quantisation::{BLOCK, Format};
use halay_core::{DType, Op, Region};
use halay_engine::{Kind, Operation};
use halay_kernels::Staleness;
use halay_schedule::quantised::{Collectors, Pipeline, Stage};
use halay_schedule::{Blocks, Pattern};
use halay_transport::{Fault, GRAIN_BYTES, Layout, Piece, Progress};

use self::window::{Roles, Window};
use super::rounds::Rounds;
use crate::call::{Tensor, out_of_memory, share_of_rows};
use crate::context::Context;
use crate::residuals::Purpose;

// A layout cuts at multiples of its grain, which here counts elements.
const _: () = assert!(GRAIN_BYTES == BLOCK);

pub struct Quantised {
    roles: Roles,
    operation: Operation,
    /// In elements, not bytes, with each piece rounded up to whole blocks of the quantisation.
    layout: Layout,
    pipeline: Pipeline,
    round: usize,
    is_travelling: bool,
    /// The round's arithmetic that is left, last first: a stage, a window and a block.
    jobs: Vec<(Stage, usize, usize)>,
    /// Window `w` is at `w % pipeline.depth()`.
    windows: [Window; Pipeline::MOST_DEPTH],
    pieces: Vec<Piece>,
}

impl Quantised {
    pub fn new(context: &Context) -> Self {
        Quantised {
            roles: Roles::new(Collectors::new(&context.hosts), context.rank),
            operation: Operation::new(Kind::Allreduce, DType::F32),
            layout: Layout::default(),
            pipeline: Pipeline::default(),
            round: 0,
            is_travelling: false,
            jobs: Vec::new(),
            windows: Default::default(),
            pieces: Vec::new(),
        }
    }

    pub fn start(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        &operation: &Operation,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        (self.operation, self.round) = (operation, 0);
        let (collectors, size) = (&self.roles.collectors, context.size());
        let elements = tensors.iter().map(|tensor| tensor.bytes() / operation.dtype.size());
        let piece =
            collectors.piece_elements(&context.model, elements.fold(0, usize::saturating_add));
        let windows = self.layout.cut(tensors.len(), size, piece, |index, block| {
            let share = share(&operation, &tensors[index], block, size);
            Piece { tensor: index, bytes: share.bytes.next_multiple_of(BLOCK), ..share }
        });
        self.pipeline = collectors.pipeline(operation.kind == Kind::Allreduce, windows);
        tensors.iter().try_for_each(|tensor| self.prepare_residual(context, tensor))?;
        rounds.plan(context, Pattern::Quantised);
        self.start_round(rounds, tensors)
    }

    pub fn advance(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        if self.is_travelling {
            let mut regions =
                self.windows.each_mut().map(|it| Region::in_place(it.memory.bytes_mut()));
            match rounds.advance(&mut regions)? {
                Progress::Done => self.is_travelling = false,
                Progress::Blocked if !self.jobs.is_empty() => {}
                progress => return Ok(progress),
            }
        }
        if let Some((stage, window, block)) = self.jobs.pop() {
            self.compute(context, tensors, stage, window, block);
            return Ok(Progress::Moved);
        }
        self.round += 1;
        if !self.pipeline.rounds().contains(&self.round) {
            return Ok(Progress::Done);
        }
        self.start_round(rounds, tensors).map(|()| Progress::Moved)
    }

    fn start_round(&mut self, rounds: &mut Rounds, tensors: &[Tensor]) -> Result<(), Fault> {
        let (depth, size) = (self.pipeline.depth(), self.roles.blocks.len());
        if let Some((stage, window)) = self.pipeline.work(self.round).next()
            && window == self.round
        {
            let sizes = self.roles.blocks.iter().map(|&block| {
                let elements = self.layout.locate(Blocks::one(block), window, &mut self.pieces);
                let coded = |piece: &Piece| {
                    format(&self.operation, &tensors[piece.tensor]).bytes(piece.bytes)
                };
                let raw =
                    if stage == Stage::Load { elements * self.operation.dtype.size() } else { 0 };
                (raw, self.pieces.iter().map(coded).sum())
            });
            self.windows[window % depth].lay_out(&self.roles, sizes)?;
        }
        let mut transfers = smallvec::SmallVec::<[_; 4]>::new();
        self.jobs.clear();
        for (stage, window) in self.pipeline.work(self.round) {
            match stage.travels() {
                true => transfers.push((stage, window % depth)),
                false => self
                    .jobs
                    .extend(self.roles.blocks_of(stage).map(|block| (stage, window, block))),
            }
        }
        self.is_travelling = !transfers.is_empty();
        if self.is_travelling {
            rounds.start(DType::U8, Op::Max, transfers.len(), |index, block| {
                let (stage, slot) = transfers[index];
                let (peer, is_sent) = (block % size, block < size);
                Piece::at(slot, self.windows[slot].transfer(&self.roles, stage, peer, is_sent))
            });
        }
        Ok(())
    }

    /// Empties one that is of another call, or mostly of far greater values, as after a steep drop
    /// of the loss scale.
    fn prepare_residual(&self, context: &Context, tensor: &Tensor) -> Result<(), Fault> {
        let is_quantised = format(&self.operation, tensor) != Format::Exact;
        let Some(residual) = tensor.residual.as_ref().filter(|_| is_quantised) else {
            return Ok(());
        };
        let (Operation { kind, dtype, .. }, set) = (self.operation, context.residuals.lock().set);
        let rows = (kind == Kind::ReduceScatter).then_some(tensor.rows);
        let purpose = Some(Purpose { set, kind, dtype, bytes: tensor.bytes(), rows });
        let mut dropped = residual.lock();
        let Staleness { blocks, stale } = std::mem::take(&mut dropped.staleness);
        if dropped.of == purpose && 2 * stale <= blocks {
            return Ok(());
        }
        (dropped.of, dropped.starts, dropped.values) = Default::default();
        let mut end = 0;
        for &block in self.roles.collected() {
            dropped.starts.push(end);
            // A reduce-scatter's own block is never quantised.
            if block != context.rank || kind == Kind::Allreduce {
                end += share(&self.operation, tensor, block, context.size()).bytes.div_ceil(BLOCK);
            }
        }
        let bytes = Format::Exact.bytes(end * BLOCK);
        dropped.values.try_reserve_exact(end).map_err(|_| Fault::Own(out_of_memory(bytes)))?;
        dropped.values.resize(end, [0.0; BLOCK]);
        dropped.of = purpose;
        Ok(())
    }
}

fn format(operation: &Operation, tensor: &Tensor) -> Format {
    Format::of(operation.reduction.compression, tensor.bytes() / operation.dtype.size())
}

/// A tensor's part of a `block`, in elements.
fn share(operation: &Operation, tensor: &Tensor, block: usize, blocks: usize) -> Piece {
    let element = operation.dtype.size();
    if operation.kind == Kind::Allreduce {
        return Piece::share(0, tensor.bytes() / element, block, blocks);
    }
    let (rows, row) = (share_of_rows(tensor.rows, block, blocks), tensor.row_bytes / element);
    Piece { tensor: 0, input: rows.start * row, output: 0, bytes: rows.len() * row }
}
