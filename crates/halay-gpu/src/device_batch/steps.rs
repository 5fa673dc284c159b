//! What NCCL's stream must do for a batch.
//!
//! A lone tensor that travels as it is goes from where it lies, and is scaled there afterwards.
//! Otherwise a kernel packs the fusion buffer, NCCL works on that in place, and a kernel unpacks it.
//!
//! The kernel gets its table of tensors as parameters, and events are pooled, so a batch allocates
//! and uploads nothing.

use halay_core::{DType, Result};
use halay_cuda::nccl::Transfer;
use halay_cuda::packing::Segment;
use halay_engine::Kind;

use super::batch_buffers::{ALIGNMENT, BatchBuffers, Item, Load, Slice, Span, extent};
use super::encoding::Encoding;
use super::path::Terms;
use crate::device_queue::{DeviceQueue, Step};
use halay_runtime::context::Context;

/// A batch's steps, and whether they use the fusion buffer.
#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub is_fused: bool,
}

impl BatchBuffers {
    /// With no `terms`, this rank is alone, and makes no transfer.
    pub fn plan(
        &self,
        context: &Context,
        device_queue: &DeviceQueue,
        terms: Option<Terms>,
    ) -> Result<Plan> {
        let items = match &self.load {
            Load::Sliced(items) => items,
            Load::Exchanged { sent, received } => {
                return Ok(Plan { steps: self.exchange(sent, received, terms), is_fused: false });
            }
        };
        let encoding = Encoding::new(context, &self.operation);
        let is_whole = |item: Item| !self.has_absentees && item.rows.is_multiple_of(self.lanes);
        let steps = match items[..] {
            _ if terms.is_none() && encoding.is_identity() => {
                let copy = |&Item { input: from, output: to, rows, row_bytes, .. }: &Item| {
                    (to != 0).then_some(Step::Copy { to, from, bytes: rows * row_bytes })
                };
                items.iter().filter_map(copy).collect()
            }
            [item] if terms.is_some() && encoding.sends_input() && is_whole(item) => {
                self.send_direct(item, encoding)
            }
            _ => {
                let fusion = &device_queue.workspace(context)?.fusion;
                let lane_bytes = terms.map_or(fusion.bytes(), |terms| terms.capacity) / self.lanes;
                let limit = encoding.tensor_bytes(lane_bytes) / ALIGNMENT * ALIGNMENT;
                let send = |group: Vec<_>| self.send_fused(fusion.address(), encoding, &group);
                let steps = self.slices(items, limit).into_iter().flat_map(send).collect();
                return Ok(Plan { steps, is_fused: true });
            }
        };
        Ok(Plan { steps, is_fused: false })
    }

    fn send_direct(&self, item: Item, encoding: Encoding) -> Vec<Step> {
        let Item { input, output, rows, row_bytes, .. } = item;
        let bytes = rows * row_bytes / self.lanes;
        if bytes == 0 {
            return Vec::new();
        }
        // NCCL ignores the address that this rank has no use for, but may check it.
        let or = |address, other| if address == 0 { other } else { address };
        let mut steps = vec![self.transfer(or(input, output), or(output, input), bytes, encoding)];
        if output != 0 && !encoding.is_identity() {
            let in_place = Segment { tensor: output, fused: output, bytes: bytes as u64 };
            steps.push(Step::Kernel(encoding.unpacking, vec![in_place]));
        }
        steps
    }

    fn send_fused(&self, start: u64, encoding: Encoding, group: &[Slice]) -> [Step; 3] {
        let lane_bytes = encoding.wire_bytes(extent(group));
        let lane_start = |lane| start + (lane * lane_bytes) as u64;
        let is_sending =
            self.operation.kind != Kind::Broadcast || self.rank == usize::from(self.operation.root);
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (lane, slice) in
            (0..self.lanes).flat_map(|lane| group.iter().map(move |one| (lane, one)))
        {
            let Some(stretch) = self.stretch(slice, lane) else { continue };
            let fused = lane_start(lane) + encoding.wire_bytes(slice.offset) as u64;
            let segment = |tensor| Segment { tensor, fused, bytes: stretch.bytes as u64 };
            inputs.extend(is_sending.then(|| segment(stretch.input)));
            outputs.extend((stretch.output != 0).then(|| segment(stretch.output)));
        }
        [
            Step::Kernel(encoding.packing, inputs),
            self.transfer(start, lane_start(self.own_lane()), lane_bytes, encoding),
            Step::Kernel(encoding.unpacking, outputs),
        ]
    }

    fn transfer(&self, from: u64, to: u64, bytes: usize, encoding: Encoding) -> Step {
        let (dtype, op): (DType, _) = (encoding.packing.wire, encoding.op);
        let (count, root) = (bytes / dtype.size(), self.operation.root.into());
        Step::Transfers(vec![match self.operation.kind {
            Kind::Broadcast => Transfer::Broadcast { from, to, bytes, root },
            Kind::Reduce => Transfer::Reduce { from, to, count, dtype, op, root },
            Kind::ReduceScatter => Transfer::ReduceScatter { from, to, count, dtype, op },
            _ => Transfer::Allreduce { from, to, count, dtype, op },
        }])
    }

    /// Nothing is packed: one group of NCCL's moves every span from where it lies.
    fn exchange(
        &self,
        sent: &[Vec<Span>],
        received: &[Vec<Span>],
        terms: Option<Terms>,
    ) -> Vec<Step> {
        let (mut steps, mut transfers) = (Vec::new(), Vec::new());
        for (tensor, (own, back)) in sent[self.rank].iter().zip(&received[self.rank]).enumerate() {
            let incoming = || received.iter().map(|spans| spans[tensor]).enumerate();
            if self.operation.kind == Kind::Allgather && terms.is_some() {
                transfers.extend(self.allgather(*own, incoming()));
                continue;
            }
            steps.push(Step::Copy { to: back.address, from: own.address, bytes: own.bytes });
            for (peer, back) in incoming().filter(|&(peer, _)| peer != self.rank) {
                let Span { address: from, bytes } = sent[peer][tensor];
                transfers.extend((bytes > 0).then_some(Transfer::Send { from, bytes, peer }));
                let Span { address: to, bytes } = back;
                transfers.extend((bytes > 0).then_some(Transfer::Receive { to, bytes, peer }));
            }
        }
        steps.extend((!transfers.is_empty()).then_some(Step::Transfers(transfers)));
        steps
    }

    /// NCCL's own takes only equal pieces, so unequal ones are a broadcast from each rank.
    fn allgather(&self, own: Span, pieces: impl Iterator<Item = (usize, Span)>) -> Vec<Transfer> {
        let pieces: Vec<_> = pieces.collect();
        if own.bytes > 0 && pieces.iter().all(|(_, piece)| piece.bytes == own.bytes) {
            let (from, to, bytes) = (own.address, pieces[0].1.address, own.bytes);
            return vec![Transfer::Allgather { from, to, bytes }];
        }
        let broadcast = |(root, Span { address: to, bytes })| {
            let from = if root == self.rank { own.address } else { to };
            (bytes > 0).then_some(Transfer::Broadcast { from, to, bytes, root })
        };
        pieces.into_iter().filter_map(broadcast).collect()
    }
}
