//! The ordered collectives that move elements as they are.
//!
//! Those that allocate their output first spend a round on finding its size. The `_into` forms need
//! none, since all pieces are alike. All ranks must use the same form.

use halay_core::Result;
use halay_engine::Kind;

use crate::operands::{apart, in_place};
use crate::{Buffer, BufferMut, Gathered, ProcessSet};
use halay_runtime::call::Collective;

impl ProcessSet {
    /// Copies the buffer of rank `root` over every other rank's.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut weights = vec![world.rank() as f32; 100];
    ///     world.broadcast(&mut weights, 1).unwrap();
    ///     assert_eq!(weights, [1.0; 100]);
    /// });
    /// ```
    pub fn broadcast<B: BufferMut + ?Sized>(&self, buffer: &mut B, root: usize) -> Result<()> {
        self.0.run(Collective::new(Kind::Broadcast).at(root), Ok(in_place(buffer)))
    }

    /// Gives every rank the rows of all, however many each has. [`Gathered`] has an example.
    pub fn allgather<I: Buffer + ?Sized>(&self, input: &I) -> Result<Gathered<I::Element>> {
        self.collect(Collective::new(Kind::Allgather), input, None)
    }

    /// Fills `output` with every rank's `input`, in rank order. All inputs have one length, which
    /// saves the round that [`allgather`](Self::allgather) spends on finding them.
    ///
    /// ```
    /// halay::testing::run(3, |world| {
    ///     let mut ranks = [0; 3];
    ///     world.allgather_into(&(world.rank() as u16), &mut ranks).unwrap();
    ///     assert_eq!(ranks, [0, 1, 2]);
    /// });
    /// ```
    pub fn allgather_into<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::Allgather), Ok(apart(input, output)))
    }

    /// As [`allgather_into`](Self::allgather_into), with this rank's piece already at its place in
    /// `buffer`, which saves a copy. Ranks need not agree on which of the two they use.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut shards = [[1u8, 2, 0, 0], [0, 0, 3, 4]][world.rank()];
    ///     world.allgather_in_place(&mut shards).unwrap();
    ///     assert_eq!(shards, [1, 2, 3, 4]);
    /// });
    /// ```
    pub fn allgather_in_place<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<()> {
        self.0.run(Collective::new(Kind::Allgather), Ok(in_place(buffer)))
    }

    /// Deals out the rows of `input` in order, `splits[j]` of them to rank `j`, and returns those
    /// that each rank dealt to this one. With no `splits`, each rank gets as many.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mine = world.alltoall(&[1u8, 2, 3], Some(&[1, 2])).unwrap();
    ///     assert_eq!(mine.elements(), [&[1, 1][..], &[2, 3, 2, 3]][world.rank()]);
    /// });
    /// ```
    pub fn alltoall<I>(&self, input: &I, splits: Option<&[usize]>) -> Result<Gathered<I::Element>>
    where
        I: Buffer + ?Sized,
    {
        self.collect(Collective::new(Kind::Alltoall), input, splits)
    }

    /// Cuts `input` and `output` into a piece for each rank. Piece `j` of the input goes to rank
    /// `j`, and piece `j` of the output comes from it.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let (row, mut column) = ([[1, 2], [3, 4]][world.rank()], [0; 2]);
    ///     world.alltoall_into(&row, &mut column).unwrap();
    ///     assert_eq!(column, [[1, 3], [2, 4]][world.rank()]);
    /// });
    /// ```
    pub fn alltoall_into<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::Alltoall), Ok(apart(input, output)))
    }

    /// As [`allgather`](Self::allgather), but only rank `root` gets the rows.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let losses = world.gather(&vec![0.5f32; 1 + world.rank()], 0).unwrap();
    ///     assert_eq!(losses.map(|all| all.into_vec()), [Some(vec![0.5; 3]), None][world.rank()]);
    /// });
    /// ```
    pub fn gather<I>(&self, input: &I, root: usize) -> Result<Option<Gathered<I::Element>>>
    where
        I: Buffer + ?Sized,
    {
        let output = self.collect(Collective::new(Kind::Gather).at(root), input, None)?;
        Ok((self.rank() == root).then_some(output))
    }

    /// As [`allgather_into`](Self::allgather_into), but only the `output` of rank `root` is written.
    /// The others' may be empty.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut ranks = vec![9; [2, 0][world.rank()]];
    ///     world.gather_into(&(world.rank() as u8), &mut ranks, 0).unwrap();
    ///     assert_eq!(ranks, [&[0, 1][..], &[]][world.rank()]);
    /// });
    /// ```
    pub fn gather_into<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::Gather).at(root), Ok(apart(input, output)))
    }

    /// As [`alltoall`](Self::alltoall), but only rank `root` deals. Of the others' `input`, only the
    /// type and the shape of a row count.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let work = if world.rank() == 0 { vec![1u8, 2, 3] } else { Vec::new() };
    ///     let mine = world.scatter(&work, Some(&[1, 2]), 0).unwrap();
    ///     assert_eq!(mine, [&[1][..], &[2, 3]][world.rank()]);
    /// });
    /// ```
    pub fn scatter<I>(
        &self,
        input: &I,
        splits: Option<&[usize]>,
        root: usize,
    ) -> Result<Vec<I::Element>>
    where
        I: Buffer + ?Sized,
    {
        Ok(self.collect(Collective::new(Kind::Scatter).at(root), input, splits)?.into_vec())
    }

    /// Fills the `output` of rank `j` with piece `j` of the `input` of rank `root`. The others'
    /// inputs may be empty.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut seed = 0u64;
    ///     world.scatter_into(&[17, 23], &mut seed, 0).unwrap();
    ///     assert_eq!(seed, [17, 23][world.rank()]);
    /// });
    /// ```
    pub fn scatter_into<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.0.run(Collective::new(Kind::Scatter).at(root), Ok(apart(input, output)))
    }

    fn collect<I: Buffer + ?Sized>(
        &self,
        collective: Collective,
        input: &I,
        splits: Option<&[usize]>,
    ) -> Result<Gathered<I::Element>> {
        let mut output = Gathered::empty();
        self.0.run(collective, Ok(output.operand(input, splits)))?;
        Ok(output)
    }
}
