//! What a batch moves, by address, whichever path it takes.
//!
//! A reduction or broadcast treats the same stretch of a tensor alike on all ranks, so it is cut
//! into *slices*. The other collectives are *exchanges*: a list of spans to and from each rank.

use halay_core::Result;
use halay_engine::{Kind, Operation};

use halay_runtime::Residual;
use halay_runtime::call::{Tensor, out_of_memory, share_of_rows};
use halay_runtime::context::Context;

/// Slices start at multiples of this, which even at a quarter of the size suits vector loads.
pub const ALIGNMENT: usize = 64;

pub struct BatchBuffers {
    pub operation: Operation,
    pub has_absentees: bool,
    pub rank: usize,
    /// The pieces that a tensor is in: one for each rank in a reduce-scatter, and otherwise one.
    pub lanes: usize,
    pub load: Load,
    /// One for each tensor, if the call is quantised.
    pub residuals: Vec<Option<Residual>>,
}

pub enum Load {
    Sliced(Vec<Item>),
    /// By rank, and then by tensor.
    Exchanged {
        sent: Vec<Vec<Span>>,
        received: Vec<Vec<Span>>,
    },
}

/// A tensor. An address is 0 if this rank reads or writes nothing there.
#[derive(Clone, Copy)]
pub struct Item {
    /// Its place in the batch.
    pub index: usize,
    pub input: u64,
    pub output: u64,
    pub rows: usize,
    pub row_bytes: usize,
    pub is_absent: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Span {
    pub address: u64,
    pub bytes: usize,
}

/// The same stretch of each lane of an item, and where it lies among those that travel with it.
#[derive(Clone, Copy)]
pub struct Slice {
    pub item: Item,
    start: usize,
    pub bytes: usize,
    pub offset: usize,
}

/// The part of a slice that one lane really has.
pub struct Stretch {
    pub input: u64,
    pub output: u64,
    pub bytes: usize,
}

impl BatchBuffers {
    /// Allocates the outputs of an uneven call, from the rows that [`counts`] gathered.
    pub fn load(
        context: &Context,
        operation: Operation,
        has_absentees: bool,
        tensors: &mut [Tensor],
        counts: &[u64],
    ) -> Result<BatchBuffers> {
        let (kind, rank) = (operation.kind, context.rank);
        let lanes = if kind == Kind::ReduceScatter { context.size() } else { 1 };
        let is_root = rank == usize::from(operation.root);
        let item = |(index, tensor): (usize, &Tensor)| {
            let (input, output) =
                tensor.device.as_ref().map_or((0, 0), |part| (part.input, part.output));
            let (input, output) = match (kind, is_root) {
                (Kind::Broadcast, true) | (Kind::Reduce, false) => (input, 0),
                (Kind::Broadcast, false) => (0, output),
                _ => (input, output),
            };
            let Tensor { rows, row_bytes, .. } = *tensor;
            Item { index, input, output, rows, row_bytes, is_absent: tensor.device.is_none() }
        };
        let load = match is_sliced(kind) {
            true => Load::Sliced(tensors.iter().enumerate().map(item).collect()),
            false => exchange(context, &operation, tensors, counts)?,
        };
        let quantised = tensors.iter().filter(|_| operation.reduction.quantises());
        let residuals = quantised.map(|tensor| tensor.residual.clone()).collect();
        Ok(BatchBuffers { operation, has_absentees, rank, lanes, load, residuals })
    }

    /// Groups of slices with at most `limit` bytes in each lane, a multiple of
    /// [`ALIGNMENT`]. Where a tensor is cut depends on no other, so fusion changes no bit.
    pub fn slices(&self, items: &[Item], limit: usize) -> Vec<Vec<Slice>> {
        let (mut groups, mut end) = (Vec::<Vec<Slice>>::new(), 0);
        for &item in items {
            let longest = share_of_rows(item.rows, 0, self.lanes).len() * item.row_bytes;
            for start in (0..longest).step_by(limit) {
                let bytes = limit.min(longest - start);
                match groups.last_mut().filter(|_| end + bytes <= limit) {
                    Some(group) => group.push(Slice { item, start, bytes, offset: end }),
                    None => {
                        groups.push(vec![Slice { item, start, bytes, offset: 0 }]);
                        end = 0;
                    }
                }
                end += bytes.next_multiple_of(ALIGNMENT);
            }
        }
        groups
    }

    /// The lane of which this rank gets the result.
    pub fn own_lane(&self) -> usize {
        self.rank % self.lanes
    }

    /// `None` if the lane ends before the slice starts.
    pub fn stretch(
        &self,
        &Slice { item, start, bytes, .. }: &Slice,
        lane: usize,
    ) -> Option<Stretch> {
        let rows = share_of_rows(item.rows, lane, self.lanes);
        let bytes = bytes.min((rows.len() * item.row_bytes).saturating_sub(start));
        let at = |address, offset| if address == 0 { 0 } else { address + offset as u64 };
        let output = if lane == self.own_lane() { at(item.output, start) } else { 0 };
        let input = at(item.input, rows.start * item.row_bytes + start);
        (bytes > 0).then_some(Stretch { input, output, bytes })
    }
}

/// The bytes that a `group` takes in each lane.
pub fn extent(group: &[Slice]) -> usize {
    group.last().map_or(0, |last| last.offset + last.bytes.next_multiple_of(ALIGNMENT))
}

/// The collective and the words by which each rank learns the rows that the others have for it.
pub fn counts(context: &Context, operation: &Operation, tensors: &[Tensor]) -> (Kind, Vec<u64>) {
    if !deals(operation.kind) {
        return (Kind::Allgather, tensors.iter().map(|tensor| tensor.rows as u64).collect());
    }
    let to =
        |peer| tensors.iter().map(move |tensor| rows_to(context, operation, tensor, peer) as u64);
    (Kind::Alltoall, (0..context.size()).flat_map(to).collect())
}

/// The most bytes that this rank sends to another in an exchange.
pub fn longest(context: &Context, operation: &Operation, tensors: &[Tensor]) -> usize {
    let bytes = |tensor, peer| rows_to(context, operation, tensor, peer) * tensor.row_bytes;
    let peers =
        (0..context.size()).filter(|&peer| peer != context.rank && !is_sliced(operation.kind));
    peers.map(|peer| tensors.iter().map(|tensor| bytes(tensor, peer)).sum()).max().unwrap_or(0)
}

fn exchange(
    context: &Context,
    operation: &Operation,
    tensors: &mut [Tensor],
    counts: &[u64],
) -> Result<Load> {
    let (rank, ranks, count) = (context.rank, 0..context.size(), tensors.len());
    let (mut sent, mut received) = (vec![Vec::new(); ranks.end], vec![Vec::new(); ranks.end]);
    for (index, tensor) in tensors.iter_mut().enumerate() {
        let rows_from = |peer| match sends(operation, peer, rank) {
            true if operation.uneven => counts[peer * count + index] as usize,
            true => tensor.rows,
            false => 0,
        };
        let incoming: Vec<_> = ranks.clone().map(rows_from).collect();
        let outgoing: Vec<_> =
            ranks.clone().map(|peer| rows_to(context, operation, tensor, peer)).collect();
        if ranks.clone().any(|peer| sends(operation, peer, rank)) {
            let rows = incoming.iter().copied().try_fold(0, usize::checked_add);
            tensor.allocate(rows.ok_or_else(|| out_of_memory("over 2^64"))?, incoming.clone())?;
        }
        let Some(part) = &tensor.device else { continue };
        let (mut input, mut output) = (part.input, part.output);
        for peer in ranks.clone() {
            let [out, back] = [outgoing[peer], incoming[peer]].map(|rows| rows * tensor.row_bytes);
            sent[peer].push(Span { address: input, bytes: out });
            received[peer].push(Span { address: output, bytes: back });
            input += if deals(operation.kind) { out as u64 } else { 0 };
            output += back as u64;
        }
    }
    Ok(Load::Exchanged { sent, received })
}

fn is_sliced(kind: Kind) -> bool {
    kind.reduces() || kind == Kind::Broadcast
}

/// Whether each rank gets different rows.
fn deals(kind: Kind) -> bool {
    matches!(kind, Kind::Alltoall | Kind::Scatter)
}

fn sends(operation: &Operation, from: usize, to: usize) -> bool {
    let root = usize::from(operation.root);
    match operation.kind {
        Kind::Gather => to == root,
        Kind::Scatter => from == root,
        Kind::Send => from == root && to != root,
        _ => true,
    }
}

fn rows_to(context: &Context, operation: &Operation, tensor: &Tensor, peer: usize) -> usize {
    let split = tensor.split(peer);
    if sends(operation, context.rank, peer) { split.unwrap_or(tensor.rows) } else { 0 }
}
