//! The ordered collectives on a GPU.

use std::sync::Arc;

use halay_core::{DType, Op, Reduction, Result};
use halay_engine::{Kind, Operation};

use super::form::{Form, Intent};
use super::voyage::takes_nccl;
use super::{Buffer, BufferMut, Output};
use crate::call::{Call, invalid};
use crate::ordered::Ordered;
use crate::{ProcessSet, Route};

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
        self.run(Intent::new(Kind::Allreduce).by(how), Form::in_place(buffer))
    }

    /// Combines all ranks' inputs into each one's `output`.
    pub fn allreduce_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        how: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(Intent::new(Kind::Allreduce).by(how), Form::apart(input, output))
    }

    /// Combines all ranks' buffers into that of `root`.
    pub fn reduce(
        self,
        buffer: &mut impl BufferMut,
        how: impl Into<Reduction>,
        root: usize,
    ) -> Result<()> {
        self.run(Intent::new(Kind::Reduce).by(how).at(root), Form::in_place(buffer))
    }

    /// Combines all ranks' inputs, and gives each rank its share of the rows.
    pub fn reduce_scatter<B: Buffer>(
        self,
        input: &B,
        how: impl Into<Reduction>,
    ) -> Result<B::Owned> {
        Ok(self.produce(Intent::new(Kind::ReduceScatter).by(how), input, None)?.buffer)
    }

    /// The same, into an `output` that fits this rank's share.
    pub fn reduce_scatter_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        how: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(Intent::new(Kind::ReduceScatter).by(how), Form::apart(input, output))
    }

    /// Copies the buffer of `root` over every other rank's.
    pub fn broadcast(self, buffer: &mut impl BufferMut, root: usize) -> Result<()> {
        self.run(Intent::new(Kind::Broadcast).at(root), Form::in_place(buffer))
    }

    /// Gives every rank the rows of all, however many each has.
    pub fn allgather<B: Buffer>(self, input: &B) -> Result<Output<B::Owned>> {
        self.produce(Intent::new(Kind::Allgather), input, None)
    }

    /// Fills `output` with every rank's `input`. All inputs have one length.
    pub fn allgather_into(self, input: &impl Buffer, output: &mut impl BufferMut) -> Result<()> {
        self.run(Intent::new(Kind::Allgather), Form::apart(input, output))
    }

    /// The same, with this rank's piece already at its place in `buffer`.
    pub fn allgather_in_place(self, buffer: &mut impl BufferMut) -> Result<()> {
        self.run(Intent::new(Kind::Allgather), Form::in_place(buffer))
    }

    /// Deals out the rows of `input`, `splits[j]` of them to rank `j`, or as many to each.
    pub fn alltoall<B: Buffer>(
        self,
        input: &B,
        splits: Option<&[usize]>,
    ) -> Result<Output<B::Owned>> {
        self.produce(Intent::new(Kind::Alltoall), input, splits)
    }

    /// Piece `j` of `input` goes to rank `j`, and piece `j` of `output` comes from it.
    pub fn alltoall_into(self, input: &impl Buffer, output: &mut impl BufferMut) -> Result<()> {
        self.run(Intent::new(Kind::Alltoall), Form::apart(input, output))
    }

    /// Gives `root` the rows of all ranks, however many each has.
    pub fn gather<B: Buffer>(self, input: &B, root: usize) -> Result<Option<Output<B::Owned>>> {
        let mut output = None;
        self.run(Intent::new(Kind::Gather).at(root), Form::allocating(input, None, &mut output))?;
        Ok(output)
    }

    /// Fills the `output` of `root` with every rank's `input`. The others' may be empty.
    pub fn gather_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        root: usize,
    ) -> Result<()> {
        self.run(Intent::new(Kind::Gather).at(root), Form::apart(input, output))
    }

    /// As [`alltoall`](Self::alltoall), but only `root` deals.
    pub fn scatter<B: Buffer>(
        self,
        input: &B,
        splits: Option<&[usize]>,
        root: usize,
    ) -> Result<B::Owned> {
        Ok(self.produce(Intent::new(Kind::Scatter).at(root), input, splits)?.buffer)
    }

    /// Fills the `output` of rank `j` with piece `j` of the `input` of `root`.
    pub fn scatter_into(
        self,
        input: &impl Buffer,
        output: &mut impl BufferMut,
        root: usize,
    ) -> Result<()> {
        self.run(Intent::new(Kind::Scatter).at(root), Form::apart(input, output))
    }

    /// Sends `buffer` to rank `to`. It waits until that rank has called [`receive`](Self::receive).
    pub fn send(self, buffer: &impl Buffer, to: usize) -> Result<()> {
        let (stream, mut call) = self.message(self.0.rank(), to, Form::read(buffer))?;
        hand_back(stream.run(&mut call), &call)
    }

    /// Fills `buffer` with the next message from rank `from`.
    pub fn receive(self, buffer: &mut impl BufferMut, from: usize) -> Result<()> {
        let (stream, mut call) = self.message(from, self.0.rank(), Form::in_place(buffer))?;
        hand_back(stream.run(&mut call), &call)
    }

    /// A send and a receive that cannot block each other.
    pub fn send_receive(
        self,
        input: &impl Buffer,
        to: usize,
        output: &mut impl BufferMut,
        from: usize,
    ) -> Result<()> {
        let mut sending = self.message(self.0.rank(), to, Form::read(input))?;
        let mut receiving = self.message(from, self.0.rank(), Form::in_place(output))?;
        let ran =
            Ordered::run_both([(&sending.0, &mut sending.1), (&receiving.0, &mut receiving.1)]);
        hand_back(hand_back(ran, &sending.1), &receiving.1)
    }

    /// Waits until the GPU has finished the set's calls that have returned, and says whether any
    /// failed there. Call it before trusting a result for good, as in saving a checkpoint.
    pub fn synchronize(self) -> Result<()> {
        self.0.context().job.gpu.synchronize(&self.0.streams.identifiers())
    }

    /// How allreduces of this type and operation travel. That is known once the set has run a
    /// collective on a GPU; until then, this gives the way through host memory.
    pub fn route(self, dtype: DType, op: Op) -> Route {
        let operation =
            Operation { reduction: op.into(), ..Operation::new(Kind::Allreduce, dtype) };
        Route::on_gpu(self.0.context(), dtype, op, takes_nccl(self.0.context(), &operation))
    }

    fn run(self, intent: Intent, form: Result<Form>) -> Result<()> {
        let call = form.and_then(|form| intent.describe(self.0.context(), vec![form]));
        let call = call.inspect_err(|_| self.0.note_refusal(intent.kind));
        let mut call = call.map_err(|error| error.during(intent.kind))?;
        hand_back(self.0.streams.ordered.run(&mut call), &call)
    }

    fn produce<B: Buffer>(
        self,
        intent: Intent,
        input: &B,
        splits: Option<&[usize]>,
    ) -> Result<Output<B::Owned>> {
        let mut output = None;
        self.run(intent, Form::allocating(input, splits, &mut output))?;
        output.ok_or_else(|| invalid("the call gave no output"))
    }

    fn message<'a>(
        self,
        from: usize,
        to: usize,
        form: Result<Form<'a>>,
    ) -> Result<(Arc<Ordered>, Call<'a>)> {
        let stream = self.0.stream_between(from, to, || Ok(()))?;
        let intent = Intent::new(Kind::Send).at((from > to).into());
        let call = form.and_then(|form| intent.describe(&stream.context, vec![form]));
        Ok((stream, call.map_err(|error| error.during(Kind::Send))?))
    }
}

/// A failed call may have work on the GPU too.
fn hand_back(outcome: Result<()>, call: &Call) -> Result<()> {
    outcome.and(call.handover().map_or(Ok(()), |handover| handover.complete()))
}
