//! The ordered collectives on a GPU.

use halay_core::{DType, Op, Reduction, Result};
use halay_engine::Kind;

use super::{Buffer, BufferMut, Output};
use crate::{ProcessSet, Route};
use halay_gpu::operands::{allocating, apart, in_place, read};
use halay_runtime::call::{Collective, invalid};

/// A set's ordered calls on GPU buffers. Each means what the [`ProcessSet`] method of the same name
/// does, and takes its turn among those. The [module](super) has an example.
#[derive(Clone, Copy, Debug)]
pub struct Calls<'a>(&'a ProcessSet);

impl ProcessSet {
    /// The ordered calls on GPU buffers.
    pub fn gpu(&self) -> Calls<'_> {
        Calls(self)
    }
}

impl Calls<'_> {
    /// Combines all ranks' buffers, and leaves the result in each.
    pub fn allreduce(self, buffer: &mut impl BufferMut, how: impl Into<Reduction>) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Allreduce).by(how), in_place(buffer))
    }

    /// Combines all ranks' inputs into each one's `output`.
    pub fn allreduce_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        how: impl Into<Reduction>,
    ) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Allreduce).by(how), apart(input, output))
    }

    /// Combines all ranks' buffers into that of `root`.
    pub fn reduce(
        self,
        buffer: &mut impl BufferMut,
        how: impl Into<Reduction>,
        root: usize,
    ) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Reduce).by(how).at(root), in_place(buffer))
    }

    /// Combines all ranks' inputs, and gives each rank its share of the rows.
    pub fn reduce_scatter<B: Buffer>(
        self,
        input: &B,
        how: impl Into<Reduction>,
    ) -> Result<B::Owned> {
        Ok(self.produce(Collective::new(Kind::ReduceScatter).by(how), input, None)?.buffer)
    }

    /// The same, into an `output` that fits this rank's share.
    pub fn reduce_scatter_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        how: impl Into<Reduction>,
    ) -> Result<()> {
        self.0.0.run(Collective::new(Kind::ReduceScatter).by(how), apart(input, output))
    }

    /// Copies the buffer of `root` over every other rank's.
    pub fn broadcast(self, buffer: &mut impl BufferMut, root: usize) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Broadcast).at(root), in_place(buffer))
    }

    /// Gives every rank the rows of all, however many each has.
    pub fn allgather<B: Buffer>(self, input: &B) -> Result<Output<B::Owned>> {
        self.produce(Collective::new(Kind::Allgather), input, None)
    }

    /// Fills `output` with every rank's `input`. All inputs have one length.
    pub fn allgather_into(self, input: &impl Buffer, output: &mut impl BufferMut) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Allgather), apart(input, output))
    }

    /// The same, with this rank's piece already at its place in `buffer`.
    pub fn allgather_in_place(self, buffer: &mut impl BufferMut) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Allgather), in_place(buffer))
    }

    /// Deals out the rows of `input`, `splits[j]` of them to rank `j`, or as many to each.
    pub fn alltoall<B: Buffer>(
        self,
        input: &B,
        splits: Option<&[usize]>,
    ) -> Result<Output<B::Owned>> {
        self.produce(Collective::new(Kind::Alltoall), input, splits)
    }

    /// Piece `j` of `input` goes to rank `j`, and piece `j` of `output` comes from it.
    pub fn alltoall_into(self, input: &impl Buffer, output: &mut impl BufferMut) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Alltoall), apart(input, output))
    }

    /// Gives `root` the rows of all ranks, however many each has.
    pub fn gather<B: Buffer>(self, input: &B, root: usize) -> Result<Option<Output<B::Owned>>> {
        let mut output = None;
        self.0
            .0
            .run(Collective::new(Kind::Gather).at(root), allocating(input, None, &mut output))?;
        Ok(output)
    }

    /// Fills the `output` of `root` with every rank's `input`. The others' may be empty.
    pub fn gather_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        root: usize,
    ) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Gather).at(root), apart(input, output))
    }

    /// As [`alltoall`](Self::alltoall), but only `root` deals.
    pub fn scatter<B: Buffer>(
        self,
        input: &B,
        splits: Option<&[usize]>,
        root: usize,
    ) -> Result<B::Owned> {
        Ok(self.produce(Collective::new(Kind::Scatter).at(root), input, splits)?.buffer)
    }

    /// Fills the `output` of rank `j` with piece `j` of the `input` of `root`.
    pub fn scatter_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        root: usize,
    ) -> Result<()> {
        self.0.0.run(Collective::new(Kind::Scatter).at(root), apart(input, output))
    }

    /// Sends `buffer` to rank `to`. It waits until that rank has called [`receive`](Self::receive).
    pub fn send(self, buffer: &impl Buffer, to: usize) -> Result<()> {
        self.0.0.run_messages(Some((read(buffer), to)), None)
    }

    /// Fills `buffer` with the next message from rank `from`.
    pub fn receive(self, buffer: &mut impl BufferMut, from: usize) -> Result<()> {
        self.0.0.run_messages(None, Some((in_place(buffer), from)))
    }

    /// A send and a receive that cannot block each other.
    pub fn send_receive(
        self,
        input: &impl Buffer,
        to: usize,
        output: &mut impl BufferMut,
        from: usize,
    ) -> Result<()> {
        self.0.0.run_messages(Some((read(input), to)), Some((in_place(output), from)))
    }

    /// Waits until the GPU has finished the set's calls that have returned, and says whether any
    /// failed there. Call it before trusting a result for good, as in saving a checkpoint.
    pub fn synchronize(self) -> Result<()> {
        self.0.synchronize_device()
    }

    /// How allreduces of this type and operation travel. That is known once the set has run a
    /// collective on a GPU; until then, this gives the way through host memory.
    pub fn route(self, dtype: DType, op: Op) -> Route {
        halay_gpu::route(&self.0.0, dtype, op)
    }

    fn produce<B: Buffer>(
        self,
        collective: Collective,
        input: &B,
        splits: Option<&[usize]>,
    ) -> Result<Output<B::Owned>> {
        let mut output = None;
        self.0.0.run(collective, allocating(input, splits, &mut output))?;
        output.ok_or_else(|| invalid("the call gave no output"))
    }
}
