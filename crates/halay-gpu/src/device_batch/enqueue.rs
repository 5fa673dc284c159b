//! Putting a batch on NCCL's stream.
//!
//! A lone tensor that travels as it is goes from where it lies. Otherwise one kernel packs the
//! fusion buffer, NCCL works on that in place, and one kernel unpacks it.
//!
//! The `unsafe` here rests on the batch's `Enqueued`, which keeps its buffers until the stream is
//! done with them, and on the buffers' addresses, which lie within those.
#![allow(unsafe_code)]

use halay_core::{DType, Result};
use halay_cuda::nccl::Transfer;
use halay_cuda::packing::{Pass, Segment, number_tiles};
use halay_engine::{Kind, Operation};

use super::batch_buffers::{ALIGNMENT, BatchBuffers, Item, Load, Slice, Span, extent};
use crate::device_queue::{StreamAccess, Workspace};
use halay_runtime::host::Codec;

impl BatchBuffers {
    /// `capacity` is how much of the fusion buffer all members have.
    pub fn enqueue(&self, issue: &mut StreamAccess, capacity: Option<usize>) -> Result<()> {
        let items = match &self.load {
            Load::Sliced(items) => items,
            Load::Exchanged { sent, received } => return self.exchange(issue, sent, received),
        };
        let is_plain = Codec::new(&self.operation).is_identity();
        // An integer average is no identity on the wire, but alone it changes nothing.
        if !issue.has_peers() && (is_plain || !self.operation.dtype.is_float()) {
            let copy = |item: &Item| {
                let bytes = item.rows * item.row_bytes;
                // SAFETY: see the module.
                unsafe { issue.device_queue.main.copy(item.output, item.input, bytes) }
            };
            return items.iter().filter(|item| item.output != 0).try_for_each(copy);
        }
        match items[..] {
            [item] if is_plain && !self.has_absentees && item.rows.is_multiple_of(self.lanes) => {
                self.send_direct(issue, item)
            }
            _ => self.fuse(issue, items, capacity),
        }
    }

    fn send_direct(
        &self,
        issue: &StreamAccess,
        Item { input, output, rows, row_bytes, .. }: Item,
    ) -> Result<()> {
        let bytes = rows * row_bytes / self.lanes;
        // NCCL ignores the address that this rank has no use for, but may check it.
        let or = |address, other| if address == 0 { other } else { address };
        let transfer =
            self.transfer(or(input, output), or(output, input), bytes, self.operation.dtype);
        // SAFETY: see the module.
        if bytes == 0 { Ok(()) } else { unsafe { issue.transfer(&[transfer]) } }
    }

    fn fuse(
        &self,
        issue: &mut StreamAccess,
        items: &[Item],
        capacity: Option<usize>,
    ) -> Result<()> {
        let (workspace, codec) =
            (issue.device_queue.workspace(issue.context)?, Codec::new(&self.operation));
        let lane_bytes = capacity.unwrap_or(workspace.fusion.bytes()) / self.lanes;
        let limit = codec.tensor_bytes(lane_bytes) / ALIGNMENT * ALIGNMENT;
        let groups = self.slices(items, limit, workspace.segments() / self.lanes);
        groups.iter().try_for_each(|group| self.send_fused(issue, &workspace, codec, group))
    }

    fn send_fused(
        &self,
        issue: &mut StreamAccess,
        workspace: &Workspace,
        codec: Codec,
        group: &[Slice],
    ) -> Result<()> {
        let (Operation { kind, dtype, reduction, root, .. }, device_queue) =
            (self.operation, issue.device_queue);
        let (start, lane_bytes) = (workspace.fusion.address(), codec.wire_bytes(extent(group)));
        let lane_start = |lane| start + (lane * lane_bytes) as u64;
        let mut segments = Vec::new();
        for (lane, slice) in
            (0..self.lanes).flat_map(|lane| group.iter().map(move |one| (lane, one)))
        {
            segments.extend(self.stretch(slice, lane).map(|stretch| Segment {
                input: stretch.input,
                output: stretch.output,
                fused: lane_start(lane) + codec.wire_bytes(slice.offset) as u64,
                bytes: stretch.bytes as u64,
                first_tile: 0,
            }));
        }
        let tiles = number_tiles(&mut segments);
        let table = workspace.table.address();
        let mut pass = Pass::packing(table, segments.len(), dtype, codec.wire, reduction.prescale);
        codec.encode_nothing(&issue.context.job.kernels, bytemuck::bytes_of_mut(&mut pass.neutral));
        let transfer = self.transfer(start, lane_start(self.own_lane()), lane_bytes, codec.wire);

        // SAFETY: see the module. The table and the fusion buffer are this stream's alone, and the
        // group was cut to fit them.
        unsafe {
            issue.upload(table, bytemuck::cast_slice(&segments))?;
            if kind != Kind::Broadcast || self.rank == usize::from(root) {
                workspace.packer.launch(&device_queue.main, pass, tiles)?;
            }
            issue.transfer(&[transfer])?;
            if segments.iter().any(|segment| segment.output != 0) {
                workspace.packer.launch(
                    &device_queue.main,
                    pass.unpacking(reduction.postscale),
                    tiles,
                )?;
            }
        }
        Ok(())
    }

    fn transfer(&self, from: u64, to: u64, bytes: usize, dtype: DType) -> Transfer {
        let (count, op, root) =
            (bytes / dtype.size(), self.operation.reduction.op, self.operation.root.into());
        match self.operation.kind {
            Kind::Broadcast => Transfer::Broadcast { from, to, bytes, root },
            Kind::Reduce => Transfer::Reduce { from, to, count, dtype, op, root },
            Kind::ReduceScatter => Transfer::ReduceScatter { from, to, count, dtype, op },
            _ => Transfer::Allreduce { from, to, count, dtype, op },
        }
    }

    /// Nothing is packed: one group of NCCL's moves every span from where it lies.
    fn exchange(
        &self,
        issue: &StreamAccess,
        sent: &[Vec<Span>],
        received: &[Vec<Span>],
    ) -> Result<()> {
        let mut transfers = Vec::new();
        for (tensor, (own, back)) in sent[self.rank].iter().zip(&received[self.rank]).enumerate() {
            let incoming = || received.iter().map(|spans| spans[tensor]).enumerate();
            if self.operation.kind == Kind::Allgather && issue.has_peers() {
                transfers.extend(self.allgather(*own, incoming()));
                continue;
            }
            // SAFETY: see the module.
            unsafe { issue.device_queue.main.copy(back.address, own.address, own.bytes) }?;
            for (peer, back) in incoming().filter(|&(peer, _)| peer != self.rank) {
                let Span { address: from, bytes } = sent[peer][tensor];
                transfers.extend((bytes > 0).then_some(Transfer::Send { from, bytes, peer }));
                let Span { address: to, bytes } = back;
                transfers.extend((bytes > 0).then_some(Transfer::Receive { to, bytes, peer }));
            }
        }
        // SAFETY: see the module.
        unsafe { issue.transfer(&transfers) }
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
