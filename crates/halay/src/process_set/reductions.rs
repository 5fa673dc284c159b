//! The ordered collectives that combine elements.

use halay_core::{Reduction, Result};
use halay_engine::Kind;

use crate::operands::{allocating, apart, in_place};
use crate::{Buffer, BufferMut, ProcessSet};
use halay_runtime::call::Collective;

impl ProcessSet {
    /// Combines all ranks' buffers element by element, and leaves the result in each. `reduction`
    /// is an [`Op`](crate::Op), or a [`Reduction`] with scaling and compression.
    ///
    /// Scaling and compression happen a piece at a time, with no copy of the whole tensor.
    /// [`Op::Adasum`](crate::Op::Adasum) needs a link between every two ranks, and scratch memory
    /// of twice a batch's size, which it keeps for the next batch.
    ///
    /// ```
    /// use halay::{Op, Reduction};
    ///
    /// halay::testing::run(2, |world| {
    ///     let mut examples_seen = 128u64;
    ///     world.allreduce(&mut examples_seen, Op::Sum).unwrap();
    ///     assert_eq!(examples_seen, 256);
    ///
    ///     let mut gradient = [1024.0f32, 2048.0];
    ///     world.allreduce(&mut gradient, Reduction::new(Op::Sum).prescale(1.0 / 1024.0)).unwrap();
    ///     assert_eq!(gradient, [2.0, 4.0]);
    /// });
    /// ```
    #[inline]
    pub fn allreduce<B>(&self, buffer: &mut B, reduction: impl Into<Reduction>) -> Result<()>
    where
        B: BufferMut + ?Sized,
    {
        self.0.run(Collective::new(Kind::Allreduce).by(reduction), Ok(in_place(buffer)))
    }

    /// As [`allreduce`](Self::allreduce), but leaves `input` as it is and writes `output`, which
    /// must be as long. Ranks need not agree on which of the two they use.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut highest = 0u8;
    ///     world.allreduce_into(&(world.rank() as u8), &mut highest, halay::Op::Max).unwrap();
    ///     assert_eq!(highest, 1);
    /// });
    /// ```
    pub fn allreduce_into<I, O>(
        &self,
        input: &I,
        output: &mut O,
        reduction: impl Into<Reduction>,
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::Allreduce).by(reduction), Ok(apart(input, output)))
    }

    /// As [`allreduce`](Self::allreduce), but only rank `root` gets the result. The others' buffers
    /// stay as they are.
    ///
    /// ```
    /// halay::testing::run(3, |world| {
    ///     let mut correct = 10u32;
    ///     world.reduce(&mut correct, halay::Op::Sum, 0).unwrap();
    ///     assert_eq!(correct, [30, 10, 10][world.rank()]);
    /// });
    /// ```
    pub fn reduce<B>(
        &self,
        buffer: &mut B,
        reduction: impl Into<Reduction>,
        root: usize,
    ) -> Result<()>
    where
        B: BufferMut + ?Sized,
    {
        self.0.run(Collective::new(Kind::Reduce).by(reduction).at(root), Ok(in_place(buffer)))
    }

    /// Combines all ranks' inputs, and gives each rank its share of the rows. If they do not divide
    /// evenly, the first ranks get one more.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let share = world.reduce_scatter(&[1, 2, 3], halay::Op::Sum).unwrap();
    ///     assert_eq!(share, [&[2, 4][..], &[6]][world.rank()]);
    /// });
    /// ```
    pub fn reduce_scatter<I>(
        &self,
        input: &I,
        reduction: impl Into<Reduction>,
    ) -> Result<Vec<I::Element>>
    where
        I: Buffer + ?Sized,
    {
        let (mut output, collective) =
            (Vec::new(), Collective::new(Kind::ReduceScatter).by(reduction));
        self.0.run(collective, Ok(allocating(input, &mut output)))?;
        Ok(output)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into an `output` that fits this rank's share.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut share = [0.0; 2];
    ///     world.reduce_scatter_into(&[0.5f32; 4], &mut share, halay::Op::Sum).unwrap();
    ///     assert_eq!(share, [1.0; 2]);
    /// });
    /// ```
    pub fn reduce_scatter_into<I, O>(
        &self,
        input: &I,
        output: &mut O,
        reduction: impl Into<Reduction>,
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::ReduceScatter).by(reduction), Ok(apart(input, output)))
    }
}
