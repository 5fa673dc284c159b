//! The collectives that return at once.

use std::fmt;

use halay_core::Reduction;
use halay_engine::Kind;

use crate::operands::{allocating, apart, in_place};
use crate::{Buffer, BufferMut, Failed, Gathered, Pending};
use halay_runtime::Matching;
use halay_runtime::call::Collective;

/// A call that waits for its collective. See [`submit`](crate::ProcessSet::submit) and
/// [`start`](crate::ProcessSet::start).
///
/// Each collective takes buffers that live for `'b`, and gives them back with any output that it
/// allocated. It means what the `ProcessSet` method of the same name does.
#[must_use = "nothing is submitted until a collective is chosen"]
pub struct Submission<'a, 'b>(pub(crate) halay_runtime::Submission<'a, 'b>);

type Submitted<B> = Result<Pending<B>, Failed<B>>;
type WithRows<B> = (B, Gathered<<B as Buffer>::Element>);
type WithShare<B> = (B, Vec<<B as Buffer>::Element>);

impl<'b> Submission<'_, 'b> {
    /// Among named calls that are ready, the higher goes first. The default is 0, and the value of the
    /// set's rank 0 counts. Give the first layers the highest, as the next step needs them first.
    ///
    /// A reduction or broadcast of up to 64 KiB in host memory also overtakes a large transfer of a
    /// lower priority that is under way.
    ///
    /// Large means 1 MiB or more, and no call overtakes another while a rank has joined. Calls of a
    /// lower priority are fused with this one only up to a sixteenth of `HALAY_FUSION_BYTES`.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("conv1").priority(50).allreduce([0.5f32; 9], halay::Op::Sum)?;
    /// assert_eq!(pending.wait()?, [0.5; 9]);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn priority(mut self, priority: i32) -> Self {
        if let Matching::Name(naming) = &mut self.0.matching {
            naming.priority = priority;
        }
        self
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
        self.0.call_one(Collective::new(Kind::Allreduce).by(reduction), buffer, |buffer| {
            Ok(in_place(buffer))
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
        self.0.call_one(
            Collective::new(Kind::Allreduce).by(reduction),
            (input, output),
            |(input, output)| Ok(apart::<I, O>(input, output)),
        )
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
        self.0.call_one(Collective::new(Kind::Broadcast).at(root), buffer, |buffer| {
            Ok(in_place(buffer))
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
        self.0.call_one(
            Collective::new(Kind::Allgather),
            (input, Gathered::empty()),
            |(input, output)| Ok(output.operand::<B>(input, None)),
        )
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
        self.0.call_one(
            Collective::new(Kind::Alltoall),
            (input, Gathered::empty()),
            |(input, output)| Ok(output.operand::<B>(input, splits)),
        )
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
        self.0.call_one(
            Collective::new(Kind::ReduceScatter).by(reduction),
            (input, Vec::new()),
            |(input, output)| Ok(allocating::<B>(input, output)),
        )
    }

    /// Completes once every rank has submitted it. It does not wait for other calls.
    ///
    /// ```
    /// halay::testing::run(2, |world| world.submit("saved").barrier().unwrap().wait().unwrap());
    /// ```
    pub fn barrier(self) -> Submitted<()> {
        self.0.call(Collective::new(Kind::Barrier), (), |()| Ok(Vec::new()))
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
        self.0.call(Collective::new(Kind::Allreduce).by(reduction), buffers, |buffers| {
            Ok(buffers.iter_mut().map(in_place).collect())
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
        self.0.call(Collective::new(Kind::Allreduce).by(reduction), pairs, |pairs| {
            Ok(pairs.iter_mut().map(|(input, output)| apart::<I, O>(input, output)).collect())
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
        let members = Vec::from_iter(inputs.into_iter().map(|input| (input, Gathered::empty())));
        self.0.call(Collective::new(Kind::Allgather), members, |members| {
            Ok(members.iter_mut().map(|(input, output)| output.operand::<B>(input, None)).collect())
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
        let members = Vec::from_iter(inputs.into_iter().map(|input| (input, Vec::new())));
        self.0.call(Collective::new(Kind::ReduceScatter).by(reduction), members, |members| {
            Ok(members.iter_mut().map(|(input, output)| allocating::<B>(input, output)).collect())
        })
    }
}

impl fmt::Debug for Submission<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            if let Matching::Name(naming) = &self.0.matching { Some(&naming.name) } else { None };
        f.debug_struct("Submission").field("name", &name).finish_non_exhaustive()
    }
}
