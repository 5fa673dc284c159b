//! One member's part of a shared allreduce: its block, in everyone's buffers.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering;

use halay_core::{Algorithm, Error, ErrorKind};
use halay_kernels::Weights;
use halay_schedule::Pattern;
use halay_transport::shm::View;
use halay_transport::{Fault, Piece, Progress};
use smallvec::SmallVec;

use super::Codec;
use super::sharing::is_shared;
use crate::call::Tensor;
use crate::context::Context;

/// A result is copied out while it is still in the nearest cache.
const TILE_BYTES: usize = 8 << 10;
/// The most that one pass takes on, so that a wait can end between two.
const PASS_BYTES: usize = 1 << 20;

pub struct InPlace {
    /// One for each other member.
    views: Vec<Option<View>>,
    folds: Vec<Fold>,
    tensor: usize,
    /// How much of this member's block of that tensor is done.
    done: usize,
}

/// Adds one member's buffer to another's.
struct Fold {
    into: usize,
    from: usize,
    weights: Weights,
}

impl InPlace {
    /// The folds are those that the circulant schedule makes of this member's block, so the bits are
    /// the same. Every member makes the same steps, each on the blocks counted from its own.
    pub fn new(context: &Context, views: Vec<Option<View>>) -> Self {
        let (rank, size) = (context.rank, context.size());
        let schedule = Pattern::Allreduce(Algorithm::Circulant).schedule(rank, &context.hosts);
        let mut folds = Vec::new();
        for receive in schedule.steps.iter().filter_map(|step| step.receive) {
            let Some(operands) = receive.reduce else { continue };
            let (own, incoming) = (operands.own as u32, operands.incoming as u32);
            for index in 0..receive.blocks.count {
                let turn =
                    |member: usize| (member + rank + size - receive.blocks.nth(index, size)) % size;
                let weights = Weights { own, incoming, total: size as u32 };
                folds.push(Fold { into: turn(rank), from: turn(receive.peer), weights });
            }
        }
        InPlace { views, folds, tensor: 0, done: 0 }
    }

    pub fn rewind(&mut self) {
        (self.tensor, self.done) = (0, 0);
    }

    pub fn advance(
        &mut self,
        context: &Context,
        codec: &Codec,
        places: &[u64],
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let (count, mut allowed) = (tensors.len(), PASS_BYTES);
        while let Some(tensor) = tensors.get_mut(self.tensor) {
            if is_shared(places, self.tensor, count) {
                let block = Piece::share(0, tensor.bytes(), context.rank, context.size()).outputs();
                let start = block.start + self.done;
                let range = start..block.end.min(start + allowed);
                (self.done, allowed) = (self.done + range.len(), allowed - range.len());
                let offsets =
                    places[self.tensor..].iter().step_by(count).map(|place| (place - 1) as usize);
                self.reduce(context, codec, tensor.region.split().0, offsets, range.clone())?;
                if range.end < block.end {
                    return Ok(Progress::Moved);
                }
                context.shared_bytes.fetch_add(tensor.bytes() as u64, Ordering::Relaxed);
            }
            (self.tensor, self.done) = (self.tensor + 1, 0);
        }
        Ok(Progress::Done)
    }

    fn reduce(
        &mut self,
        context: &Context,
        codec: &Codec,
        own: &mut [u8],
        offsets: impl Iterator<Item = usize>,
        range: Range<usize>,
    ) -> Result<(), Fault> {
        let mut own = Some(&mut own[range.clone()]);
        let mut buffers = SmallVec::<[&mut [u8]; 8]>::new();
        for (member, (view, offset)) in self.views.iter_mut().zip(offsets).enumerate() {
            let there = offset.saturating_add(range.start)..offset.saturating_add(range.end);
            buffers.push(match view {
                None => own.take().unwrap_or_default(),
                Some(view) => {
                    // SAFETY: that member has lent the tensor until the closing round, and every
                    // other works only on its own block of it.
                    unsafe { view.bytes(there) }
                        .map_err(|cause| unmapped(context, member, cause))?
                }
            });
        }
        let Some((last, earlier)) = self.folds.split_last() else { return Ok(()) };
        let kernels = &context.job.kernels;
        for start in (0..range.len()).step_by(TILE_BYTES) {
            let tile = start..range.len().min(start + TILE_BYTES);
            for &Fold { into, from, weights } in earlier {
                let [into, from] = buffers.get_disjoint_mut([into, from]).expect("two members");
                let (into, from) = (&mut into[tile.clone()], &from[tile.clone()]);
                kernels.reduce(codec.wire, codec.op, weights, into, None, from);
            }
            let [own, from] =
                buffers.get_disjoint_mut([last.into, last.from]).expect("two members");
            let (own, from) = (&mut own[tile.clone()], &mut from[tile.clone()]);
            kernels.reduce_and_echo(codec.wire, codec.op, last.weights, own, None, from);
            for other in (0..buffers.len()).filter(|other| ![last.into, last.from].contains(other))
            {
                let [own, other] =
                    buffers.get_disjoint_mut([last.into, other]).expect("two members");
                other[tile.clone()].copy_from_slice(&own[tile.clone()]);
            }
        }
        Ok(())
    }
}

#[cold]
fn unmapped(context: &Context, member: usize, cause: std::io::Error) -> Fault {
    let other = context.label(context.global(member));
    let message = format!("cannot map the buffers of {other}: {cause}; check `ulimit -v`");
    Fault::Own(Error::new(ErrorKind::System, message))
}
