//! The named collectives on a GPU.

use halay_core::{Reduction, Result};
use halay_engine::Kind;

use super::{Buffer, BufferMut, Output};
use crate::{Failed, Pending};
use halay_gpu::operands::{allocating, apart, in_place};
use halay_runtime::call::Collective;

/// A name that waits for its collective on GPU buffers. Each means what the method of the same
/// name on [`crate::Submission`] does. The [module](super) has an example.
///
/// An [`Output`] is absent only from a call that has failed.
#[derive(Debug)]
#[must_use = "nothing is submitted until a collective is chosen"]
pub struct Submission<'a, 'b>(crate::Submission<'a, 'b>);

type Submitted<B> = Result<Pending<B>, Failed<B>>;
type WithOutput<B> = (B, Option<Output<<B as Buffer>::Owned>>);

impl<'a, 'b> crate::Submission<'a, 'b> {
    /// The collectives on GPU buffers.
    pub fn gpu(self) -> Submission<'a, 'b> {
        Submission(self)
    }
}

impl<'b> Submission<'_, 'b> {
    /// Combines the buffers that all ranks submit under this name, in place.
    pub fn allreduce<B>(self, buffer: B, how: impl Into<Reduction>) -> Submitted<B>
    where
        B: BufferMut + Send + 'b,
    {
        let collective = Collective::new(Kind::Allreduce).by(how);
        self.0.0.call_one(collective, buffer, |buffer| in_place(buffer))
    }

    /// The same, but leaves `input` as it is and writes `output`.
    pub fn allreduce_into<I, O>(
        self,
        input: I,
        output: O,
        how: impl Into<Reduction>,
    ) -> Submitted<(I, O)>
    where
        I: Buffer + Send + 'b,
        O: BufferMut + Send + 'b,
    {
        let collective = Collective::new(Kind::Allreduce).by(how);
        self.0.0.call_one(collective, (input, output), |(input, output)| apart(input, output))
    }

    /// Copies the buffer of `root` over every other rank's.
    pub fn broadcast<B: BufferMut + Send + 'b>(self, buffer: B, root: usize) -> Submitted<B> {
        let collective = Collective::new(Kind::Broadcast).at(root);
        self.0.0.call_one(collective, buffer, |buffer| in_place(buffer))
    }

    /// Gives every rank the rows of all, however many each has.
    pub fn allgather<B: Buffer + Send + 'b>(self, input: B) -> Submitted<WithOutput<B>> {
        self.produce(Collective::new(Kind::Allgather), input, None)
    }

    /// Deals out the rows of `input`, `splits[j]` of them to rank `j`, or as many to each.
    pub fn alltoall<B>(self, input: B, splits: Option<&[usize]>) -> Submitted<WithOutput<B>>
    where
        B: Buffer + Send + 'b,
    {
        self.produce(Collective::new(Kind::Alltoall), input, splits)
    }

    /// Combines all ranks' inputs, and gives each rank its share of the rows.
    pub fn reduce_scatter<B>(self, input: B, how: impl Into<Reduction>) -> Submitted<WithOutput<B>>
    where
        B: Buffer + Send + 'b,
    {
        self.produce(Collective::new(Kind::ReduceScatter).by(how), input, None)
    }

    /// An allreduce of each buffer, as one call.
    pub fn grouped_allreduce<B>(
        self,
        buffers: Vec<B>,
        how: impl Into<Reduction>,
    ) -> Submitted<Vec<B>>
    where
        B: BufferMut + Send + 'b,
    {
        let collective = Collective::new(Kind::Allreduce).by(how);
        self.0.0.call(collective, buffers, |buffers| buffers.iter_mut().map(in_place).collect())
    }

    /// The same, from each input to its output.
    pub fn grouped_allreduce_into<I, O>(
        self,
        pairs: Vec<(I, O)>,
        how: impl Into<Reduction>,
    ) -> Submitted<Vec<(I, O)>>
    where
        I: Buffer + Send + 'b,
        O: BufferMut + Send + 'b,
    {
        self.0.0.call(Collective::new(Kind::Allreduce).by(how), pairs, |pairs| {
            pairs.iter_mut().map(|(input, output)| apart(input, output)).collect()
        })
    }

    /// An allgather of each input, as one call.
    pub fn grouped_allgather<B>(self, inputs: Vec<B>) -> Submitted<Vec<WithOutput<B>>>
    where
        B: Buffer + Send + 'b,
    {
        self.produce_each(Collective::new(Kind::Allgather), inputs)
    }

    /// A reduce-scatter of each input, as one call.
    pub fn grouped_reduce_scatter<B>(
        self,
        inputs: Vec<B>,
        how: impl Into<Reduction>,
    ) -> Submitted<Vec<WithOutput<B>>>
    where
        B: Buffer + Send + 'b,
    {
        self.produce_each(Collective::new(Kind::ReduceScatter).by(how), inputs)
    }

    fn produce<B>(
        self,
        collective: Collective,
        input: B,
        splits: Option<&[usize]>,
    ) -> Submitted<WithOutput<B>>
    where
        B: Buffer + Send + 'b,
    {
        self.0.0.call_one(collective, (input, None), |(input, output)| {
            allocating(input, splits, output)
        })
    }

    fn produce_each<B>(
        self,
        collective: Collective,
        inputs: Vec<B>,
    ) -> Submitted<Vec<WithOutput<B>>>
    where
        B: Buffer + Send + 'b,
    {
        let members: Vec<_> = inputs.into_iter().map(|input| (input, None)).collect();
        self.0.0.call(collective, members, |members| {
            members.iter_mut().map(|(input, output)| allocating(input, None, output)).collect()
        })
    }
}
