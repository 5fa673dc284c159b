//! The named collectives.

use std::fmt;
use std::marker::PhantomData;

use halay_core::Reduction;
use halay_engine::{Kind, Position};

use super::scope::Tickets;
use super::{Failed, Pending};
use crate::call::{Call, check_splits};
use crate::{Buffer, BufferMut, Gathered, ProcessSet};

/// A name that waits for its collective. See [`ProcessSet::submit`].
///
/// Each collective takes buffers that live for `'b`, and gives them back with any output that it
/// allocated. It means what the [`ProcessSet`] method of the same name does.
#[must_use = "nothing is submitted until a collective is chosen"]
pub struct Submission<'a, 'b> {
    pub(crate) set: &'a ProcessSet,
    pub(super) name: String,
    pub(super) priority: i32,
    pub(super) origin: (u8, Option<Position>),
    pub(super) scope: Option<&'a Tickets>,
    /// A shorter `'b` would admit buffers that die before their call does.
    invariant: PhantomData<&'b mut &'b ()>,
}

type Submitted<B> = Result<Pending<B>, Failed<B>>;
type WithRows<B> = (B, Gathered<<B as Buffer>::Element>);
type WithShare<B> = (B, Vec<<B as Buffer>::Element>);

impl<'a> Submission<'a, 'static> {
    pub(crate) fn owning(set: &'a ProcessSet, name: String) -> Self {
        Submission::new(set, name, None)
    }
}

impl<'a, 'b> Submission<'a, 'b> {
    /// Among calls that are ready, the higher goes first. The default is 0, and the value of the
    /// set's rank 0 counts. Give the first layers the highest, as the next step needs them first.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("conv1").priority(50).allreduce([0.5f32; 9], halay::Op::Sum)?;
    /// assert_eq!(pending.wait()?, [0.5; 9]);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn priority(self, priority: i32) -> Self {
        Submission { priority, ..self }
    }

    /// For a binding that makes several `parts` of one call, or numbers its calls. It is no part of
    /// the public interface.
    #[doc(hidden)]
    pub fn origin(self, parts: u8, position: Option<Position>) -> Self {
        Submission { origin: (parts, position), ..self }
    }

    /// Combines the buffers that all ranks submit under this name, in place.
    ///
    /// ```
    /// use halay::{Compression, Op, Reduction};
    ///
    /// halay::testing::run(2, |world| {
    ///     let halves = Reduction::new(Op::Average).compress(Compression::BF16);
    ///     let pending = world.submit("fc1").allreduce(vec![world.rank() as f32; 4], halves);
    ///     assert_eq!(pending.unwrap().wait().unwrap(), [0.5; 4]);
    /// });
    /// ```
    pub fn allreduce<B>(self, buffer: B, reduction: impl Into<Reduction>) -> Submitted<B>
    where
        B: BufferMut + Send + 'b,
    {
        self.start(Kind::Allreduce, buffer, |buffer| {
            let mut call = reducing::<B>(Kind::Allreduce, reduction.into())?;
            call.add_in_place(buffer).map(|()| call)
        })
    }

    /// As [`allreduce`](Self::allreduce), but leaves `input` as it is and writes `output`, which
    /// must be as long.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("counts").allreduce_into([1u8, 2], [0; 2], halay::Op::Sum);
    ///     assert_eq!(pending.unwrap().wait().unwrap(), ([1, 2], [2, 4]));
    /// });
    /// ```
    pub fn allreduce_into<I, O>(
        self,
        input: I,
        output: O,
        reduction: impl Into<Reduction>,
    ) -> Submitted<(I, O)>
    where
        I: Buffer + Send + 'b,
        O: BufferMut<Element = I::Element> + Send + 'b,
    {
        self.start(Kind::Allreduce, (input, output), |(input, output)| {
            let mut call = reducing::<I>(Kind::Allreduce, reduction.into())?;
            call.add_apart::<I>(input, output.elements_mut(), input.elements().len()).map(|()| call)
        })
    }

    /// Copies the buffer of rank `root` over every other rank's.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("seed").broadcast(40 + world.rank() as u64, 1);
    ///     assert_eq!(pending.unwrap().wait().unwrap(), 41);
    /// });
    /// ```
    pub fn broadcast<B: BufferMut + Send + 'b>(self, buffer: B, root: usize) -> Submitted<B> {
        let size = self.set.size();
        self.start(Kind::Broadcast, buffer, |buffer| {
            let mut call = Call::new::<B::Element>(Kind::Broadcast);
            call.root_at(root, size)?;
            call.add_in_place(buffer).map(|()| call)
        })
    }

    /// Gives every rank the rows of all, however many each has.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("ids").allgather(vec![7u32; 1 + world.rank()]);
    ///     let (_input, all) = pending.unwrap().wait().unwrap();
    ///     assert_eq!((all.elements(), all.rows()), (&[7; 3][..], &[1, 2][..]));
    /// });
    /// ```
    pub fn allgather<B: Buffer + Send + 'b>(self, input: B) -> Submitted<WithRows<B>> {
        self.start(Kind::Allgather, (input, Gathered::empty()), |(input, output)| {
            let mut call = Call::new::<B::Element>(Kind::Allgather);
            call.add_uneven::<B>(input, Vec::new(), output).map(|()| call)
        })
    }

    /// Deals out the rows of `input`, `splits[j]` of them to rank `j`, or as many to each.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("tokens").alltoall([1u8, 2, 3], Some(&[1, 2]));
    ///     let (_input, mine) = pending.unwrap().wait().unwrap();
    ///     assert_eq!(mine.elements(), [&[1, 1][..], &[2, 3, 2, 3]][world.rank()]);
    /// });
    /// ```
    pub fn alltoall<B: Buffer + Send + 'b>(
        self,
        input: B,
        splits: Option<&[usize]>,
    ) -> Submitted<WithRows<B>> {
        let size = self.set.size();
        self.start(Kind::Alltoall, (input, Gathered::empty()), |(input, output)| {
            let (mut call, splits) =
                (Call::new::<B::Element>(Kind::Alltoall), check_splits::<B>(input, splits, size)?);
            call.add_uneven::<B>(input, splits, output).map(|()| call)
        })
    }

    /// Combines all ranks' inputs, and gives each rank its share of the rows.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("shard").reduce_scatter([1, 2, 3], halay::Op::Sum);
    ///     let (_input, share) = pending.unwrap().wait().unwrap();
    ///     assert_eq!(share, [&[2, 4][..], &[6]][world.rank()]);
    /// });
    /// ```
    pub fn reduce_scatter<B>(
        self,
        input: B,
        reduction: impl Into<Reduction>,
    ) -> Submitted<WithShare<B>>
    where
        B: Buffer + Send + 'b,
    {
        let place = (self.set.rank(), self.set.size());
        self.start(Kind::ReduceScatter, (input, Vec::new()), |(input, output)| {
            let mut call = reducing::<B>(Kind::ReduceScatter, reduction.into())?;
            call.add_scattered::<B>(input, output, place).map(|()| call)
        })
    }

    /// Completes once every rank has submitted it. It does not wait for other calls.
    ///
    /// ```
    /// halay::testing::run(2, |world| world.submit("saved").barrier().unwrap().wait().unwrap());
    /// ```
    pub fn barrier(self) -> Submitted<()> {
        self.start(Kind::Barrier, (), |()| Ok(Call::new::<u8>(Kind::Barrier)))
    }

    /// An [`allreduce`](Self::allreduce) of each of up to 16,384 buffers. They are negotiated,
    /// travel and complete as one.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let layer = vec![vec![1.0f32; 6], vec![2.0; 2]];
    ///     let pending = world.submit("fc1").grouped_allreduce(layer, halay::Op::Sum);
    ///     assert_eq!(pending.unwrap().wait().unwrap(), [vec![2.0; 6], vec![4.0; 2]]);
    /// });
    /// ```
    pub fn grouped_allreduce<B>(
        self,
        buffers: Vec<B>,
        reduction: impl Into<Reduction>,
    ) -> Submitted<Vec<B>>
    where
        B: BufferMut + Send + 'b,
    {
        self.start(Kind::Allreduce, buffers, |buffers| {
            let mut call = reducing::<B>(Kind::Allreduce, reduction.into())?;
            buffers.iter_mut().try_for_each(|buffer| call.add_in_place(buffer)).map(|()| call)
        })
    }

    /// An [`allreduce_into`](Self::allreduce_into) of each input and its output, as one call.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pairs = vec![(vec![1u8], vec![0]), (vec![2, 3], vec![0; 2])];
    ///     let pending = world.submit("fc1").grouped_allreduce_into(pairs, halay::Op::Sum);
    ///     assert_eq!(pending.unwrap().wait().unwrap()[1], (vec![2, 3], vec![4, 6]));
    /// });
    /// ```
    pub fn grouped_allreduce_into<I, O>(
        self,
        pairs: Vec<(I, O)>,
        reduction: impl Into<Reduction>,
    ) -> Submitted<Vec<(I, O)>>
    where
        I: Buffer + Send + 'b,
        O: BufferMut<Element = I::Element> + Send + 'b,
    {
        self.start(Kind::Allreduce, pairs, |pairs| {
            let mut call = reducing::<I>(Kind::Allreduce, reduction.into())?;
            for (input, output) in pairs {
                call.add_apart::<I>(input, output.elements_mut(), input.elements().len())?;
            }
            Ok(call)
        })
    }

    /// An [`allgather`](Self::allgather) of each input, as one call.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.submit("sparse").grouped_allgather(vec![vec![1u8], vec![2, 3]]);
    ///     let outputs = pending.unwrap().wait().unwrap();
    ///     assert_eq!(outputs[1].1.elements(), [2, 3, 2, 3]);
    /// });
    /// ```
    pub fn grouped_allgather<B: Buffer + Send + 'b>(
        self,
        inputs: Vec<B>,
    ) -> Submitted<Vec<WithRows<B>>> {
        let members: Vec<_> = inputs.into_iter().map(|input| (input, Gathered::empty())).collect();
        self.start(Kind::Allgather, members, |members| {
            let mut call = Call::new::<B::Element>(Kind::Allgather);
            for (input, output) in members {
                call.add_uneven::<B>(input, Vec::new(), output)?;
            }
            Ok(call)
        })
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) of each input, as one call.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let inputs = vec![[1, 1], [5, 5]];
    ///     let pending = world.submit("shards").grouped_reduce_scatter(inputs, halay::Op::Sum);
    ///     assert_eq!(pending.unwrap().wait().unwrap()[1].1, [10]);
    /// });
    /// ```
    pub fn grouped_reduce_scatter<B>(
        self,
        inputs: Vec<B>,
        reduction: impl Into<Reduction>,
    ) -> Submitted<Vec<WithShare<B>>>
    where
        B: Buffer + Send + 'b,
    {
        let place = (self.set.rank(), self.set.size());
        let members: Vec<_> = inputs.into_iter().map(|input| (input, Vec::new())).collect();
        self.start(Kind::ReduceScatter, members, |members| {
            let mut call = reducing::<B>(Kind::ReduceScatter, reduction.into())?;
            for (input, output) in members {
                call.add_scattered::<B>(input, output, place)?;
            }
            Ok(call)
        })
    }

    /// Without a `scope`, `'b` must be `'static`.
    pub(super) fn new(set: &'a ProcessSet, name: String, scope: Option<&'a Tickets>) -> Self {
        Submission { set, name, priority: 0, origin: (1, None), scope, invariant: PhantomData }
    }
}

fn reducing<'a, B: Buffer>(kind: Kind, reduction: Reduction) -> halay_core::Result<Call<'a>> {
    let mut call = Call::new::<B::Element>(kind);
    call.reduce_by(reduction).map(|()| call)
}

impl fmt::Debug for Submission<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("name", &self.name).finish_non_exhaustive()
    }
}
