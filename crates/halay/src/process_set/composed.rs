//! Reductions that are made of other ordered calls.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use halay_core::{Element, Error, ErrorKind, Op, Result};
use halay_engine::Kind;
use halay_kernels::Weights;

use crate::operands::{memory, memory_mut};
use crate::{Buffer, BufferMut, Gathered, ProcessSet};
use halay_runtime::call::{Collective, Operand, invalid, share_of_rows};

impl ProcessSet {
    /// Whether `flag` is true on any rank.
    pub fn any(&self, flag: bool) -> Result<bool> {
        let _label = self.0.label_calls("any");
        self.reduce_flag(flag, Op::BitOr)
    }

    /// Whether `flag` is true on every rank.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let has_data = world.rank() == 0;
    ///     assert!(world.any(has_data).unwrap() && !world.all(has_data).unwrap());
    /// });
    /// ```
    pub fn all(&self, flag: bool) -> Result<bool> {
        let _label = self.0.label_calls("all");
        self.reduce_flag(flag, Op::BitAnd)
    }

    /// An [`allreduce`](Self::allreduce) by [`Op::Min`] that also returns, for each element, the
    /// lowest rank that had it.
    ///
    /// It takes host memory, and costs two allreduces.
    ///
    /// ```
    /// halay::testing::run(3, |world| {
    ///     let mut loss = [0.7f32, 0.2, 0.4][world.rank()];
    ///     assert_eq!(world.arg_min(&mut loss).unwrap(), [1]);
    ///     assert_eq!(loss, 0.2);
    /// });
    /// ```
    pub fn arg_min<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<Vec<usize>> {
        let _label = self.0.label_calls("arg_min");
        self.locate(buffer, Op::Min)
    }

    /// As [`arg_min`](Self::arg_min), by [`Op::Max`].
    pub fn arg_max<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<Vec<usize>> {
        let _label = self.0.label_calls("arg_max");
        self.locate(buffer, Op::Max)
    }

    /// Sums a tensor of which each rank has some rows: `values` has one for each of `indices`, which
    /// may repeat and come in any order. Returns the indices that any rank gave, ascending, and their
    /// rows. Those of one index are added in rank order.
    ///
    /// It takes host memory, and costs two allgathers.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let indices = [[7, 2], [7, 9]][world.rank()];
    ///     let sum = world.allreduce_sparse(&indices, &[1.0f32, 0.5]).unwrap();
    ///     assert_eq!(sum, (vec![2, 7, 9], vec![0.5, 2.0, 0.5]));
    /// });
    /// ```
    pub fn allreduce_sparse<B: Buffer + ?Sized>(
        &self,
        indices: &[u64],
        values: &B,
    ) -> Result<(Vec<u64>, Vec<B::Element>)> {
        let _label = self.0.label_calls("allreduce_sparse");
        let mut gathered = Gathered::empty();
        let operand = memory(values).rows().and_then(|(rows, _)| match indices.len() {
            count if count == rows => Ok(gathered.operand(values, None)),
            count => Err(invalid(format!("there are {count} indices for {rows} rows of values"))),
        });
        self.0.run(Collective::new(Kind::Allgather), operand)?;
        let all_indices = self.allgather(indices)?;
        if all_indices.rows() != gathered.rows() {
            return Err(self.mismatch("some ranks are not in allreduce_sparse"));
        }

        let mut order = Vec::from_iter(all_indices.into_vec().into_iter().zip(0..));
        order.sort_unstable();
        let width = gathered.row_length();
        let row = |position: usize| &gathered.elements()[position * width..][..width];
        let (mut found, mut sums) = (Vec::new(), Vec::new());
        for (index, position) in order {
            if found.last() == Some(&index) {
                self.add_to(&mut sums[(found.len() - 1) * width..], row(position));
            } else {
                found.push(index);
                sums.extend_from_slice(row(position));
            }
        }
        Ok((found, sums))
    }

    /// An [`allreduce`](Self::allreduce) by a function of your own, which need not commute.
    ///
    /// `combine(total, next)` folds one row of the next rank into that of the ranks before it, in
    /// rank order. Each row is folded on one rank, so all get the same bytes. Without a
    /// [shape](crate::Shaped), a row is one element.
    ///
    /// It takes host memory, and costs an alltoall and an allgather.
    ///
    /// ```
    /// use halay::Shaped;
    ///
    /// halay::testing::run(3, |world| {
    ///     // Each row is a map x ↦ ax + b, and the ranks' maps are composed.
    ///     let mut map = Shaped::new([2, world.rank() as i32], [1, 2]);
    ///     let compose = |f: &mut [i32], g: &[i32]| (f[0], f[1]) = (g[0] * f[0], g[0] * f[1] + g[1]);
    ///     world.allreduce_with(&mut map, compose).unwrap();
    ///     assert_eq!(map.into_inner(), [8, 4]);
    /// });
    /// ```
    pub fn allreduce_with<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        mut combine: impl FnMut(&mut [B::Element], &[B::Element]),
    ) -> Result<()> {
        let _label = self.0.label_calls("allreduce_with");
        // A shape that does not fit is refused by the call below.
        let rows = memory(buffer).rows().map_or(0, |(rows, _)| rows);
        let share = |rank| share_of_rows(rows, rank, self.size()).len();
        let dealt = self.alltoall(buffer, Some(&Vec::from_iter((0..self.size()).map(share))))?;
        if let Some(peer) = dealt.rows().iter().position(|&rows| rows != share(self.rank())) {
            let [own, peer] = [self.rank(), peer].map(|rank| self.context().global(rank));
            return Err(self.mismatch(&format!(
                "ranks {own} and {peer} gave allreduce_with buffers of different lengths"
            )));
        }

        let (mut parts, width) = (dealt.parts(), dealt.row_length().max(1));
        let mut totals = parts.next().unwrap_or_default().to_vec();
        for part in parts {
            let rows = totals.chunks_mut(width).zip(part.chunks(width));
            rows.for_each(|(total, next)| combine(total, next));
        }
        let output = memory_mut(buffer.elements_mut());
        let operand = Operand::allocating(memory(&totals), None, |_, _| Ok(output));
        self.0.run(Collective::new(Kind::Allgather), Ok(operand))
    }

    fn reduce_flag(&self, flag: bool, op: Op) -> Result<bool> {
        let mut byte = u8::from(flag);
        self.allreduce(&mut byte, op).map(|()| byte != 0)
    }

    fn locate<B: BufferMut + ?Sized>(&self, buffer: &mut B, op: Op) -> Result<Vec<usize>> {
        let own = buffer.elements().to_vec();
        self.allreduce(buffer, op)?;
        // A NaN always wins, but comes back with other bits.
        let has_won = |own: &B::Element, best| bytes_of(own) == bytes_of(best) || own.ne(own);
        let claim = |(own, best)| if has_won(own, best) { self.rank() as u16 } else { u16::MAX };
        let mut ranks = Vec::from_iter(own.iter().zip(buffer.elements()).map(claim));
        self.allreduce(&mut ranks, Op::Min)?;
        Ok(ranks.into_iter().map(usize::from).collect())
    }

    fn add_to<T: Element>(&self, sum: &mut [T], row: &[T]) {
        let (kernels, pair) =
            (&self.context().job.kernels, Weights { own: 1, incoming: 1, total: 2 });
        kernels.reduce(T::DTYPE, Op::Sum, pair, cast_slice_mut(sum), None, cast_slice(row));
    }

    /// Other ranks may be waiting in the next of the calls, so it fails the job.
    fn mismatch(&self, what: &str) -> Error {
        let message = format!("{what}; all ranks must make the same ordered calls");
        self.context().spread(Error::new(ErrorKind::Mismatch, message))
    }
}
