//! Adasum, for any number of ranks: it moves the bytes of an allreduce, and needs twice the
//! tensors' size in scratch memory.
//!
//! 1. An alltoall gives rank `j` slice `j` of every rank's tensors.
//! 2. At each distance, it takes the products of its slices of each pair, a small allreduce adds
//!    those of all slices, and it combines the pair.
//! 3. An allgather spreads the one slice that is left.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use halay_core::{Algorithm, DType, Op, Region};
use halay_kernels::Products;
use halay_schedule::Pattern;
use halay_transport::{Fault, Piece, Progress};

use super::codec::Codec;
use super::exchange::{self, nth_of};
use super::rounds::{Rounds, UNLIMITED_BYTES};
use super::scratch::Scratch;
use super::staging::Staging;
use crate::call::Tensor;
use crate::context::Context;

#[derive(Default)]
pub struct Adasum {
    stage: Stage,
    /// This rank's slice of each rank's tensors, in rank order.
    slices: Scratch,
    slice_bytes: usize,
    /// Where each tensor lies in a slice.
    parts: Vec<Range<usize>>,
    /// By pair, and then by tensor.
    products: Vec<Products>,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Dealing,
    /// For the pairs at this distance.
    Summing(usize),
    Gathering,
}

impl Adasum {
    pub fn start(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        staging: &mut Staging,
        codec: Codec,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        let size = context.size();
        let share =
            |tensor: usize, block| Piece::share(tensor, tensors[tensor].bytes(), block, size);
        staging.cut(codec, UNLIMITED_BYTES / 8, size, 0..size, tensors.len(), share);
        staging.load(context, tensors)?;

        (self.stage, self.slice_bytes) = (Stage::Dealing, 0);
        self.parts.clear();
        for tensor in 0..tensors.len() {
            let start = self.slice_bytes;
            self.slice_bytes += codec.wire_bytes(share(tensor, context.rank).bytes);
            self.parts.push(start..self.slice_bytes);
        }
        self.slices.grow_to(size * self.slice_bytes)?;
        let window = &*staging.first_window();
        let (sent, received) = (|_, to| window.block(to), |_, from| nth_of(self.slice_bytes, from));
        exchange::start(context, rounds, Pattern::Alltoall, 1, sent, received);
        Ok(())
    }

    pub fn advance(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        staging: &mut Staging,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let (dtype, window) = (staging.codec().wire, staging.first_window());
        let progress = rounds.advance(&mut [match self.stage {
            Stage::Dealing => Region::apart(window.memory.bytes(), self.slices.bytes_mut()),
            Stage::Summing(_) => Region::in_place::<f64>(cast_slice_mut(&mut self.products)),
            Stage::Gathering => Region::apart(self.slices.bytes(), window.memory.bytes_mut()),
        }])?;
        let distance = match (progress, self.stage) {
            (Progress::Moved | Progress::Blocked, _) => return Ok(progress),
            (Progress::Done, Stage::Dealing) => 1,
            (Progress::Done, Stage::Summing(distance)) => {
                self.combine(context, dtype, distance);
                2 * distance
            }
            (Progress::Done, Stage::Gathering) => {
                staging.store(context, tensors);
                return Ok(Progress::Done);
            }
        };
        if distance < context.size() {
            self.start_summing(context, rounds, dtype, distance);
        } else {
            self.stage = Stage::Gathering;
            let (sent, received) = (|_, _| 0..self.slice_bytes, |_, from| window.block(from));
            exchange::start(context, rounds, Pattern::Allgather, 1, sent, received);
        }
        Ok(Progress::Moved)
    }

    fn start_summing(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        dtype: DType,
        distance: usize,
    ) {
        let slice = |rank| &self.slices.bytes()[nth_of(self.slice_bytes, rank)];
        self.products.clear();
        for first in pairs(context.size(), distance) {
            let (a, b) = (slice(first), slice(first + distance));
            let of = |part: &Range<_>| {
                context.job.kernels.products(dtype, &a[part.clone()], &b[part.clone()])
            };
            self.products.extend(self.parts.iter().map(of));
        }
        self.stage = Stage::Summing(distance);
        // This algorithm sums every element alike, so a tensor's place in its batch changes no bit.
        let pattern = Pattern::Allreduce(Algorithm::Exchange);
        rounds.start_whole(context, pattern, DType::F64, Op::Sum, size_of_val(&self.products[..]));
    }

    fn combine(&mut self, context: &Context, dtype: DType, distance: usize) {
        let mut products = self.products.iter();
        for first in pairs(context.size(), distance) {
            let slices = &mut self.slices.bytes_mut()[first * self.slice_bytes..];
            let (a, b) = slices.split_at_mut(distance * self.slice_bytes);
            for (part, &products) in self.parts.iter().zip(&mut products) {
                context.job.kernels.adasum(dtype, products, &mut a[part.clone()], &b[part.clone()]);
            }
        }
    }
}

/// The lower rank of each pair.
fn pairs(size: usize, distance: usize) -> impl Iterator<Item = usize> {
    (0..size - distance).step_by(2 * distance)
}
