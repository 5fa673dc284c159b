//! One tensor's buffers in a call.

use halay_core::{Element, Result};

use super::{Memory, out_of_memory};
use crate::{Buffer, BufferMut};

/// Gives an output of this shape, whose rows come from the ranks in these numbers. After a
/// reduce-scatter, those are the rows that each rank gets. Any thread may call it.
pub type Allocator<'a> = Box<dyn FnOnce(&[usize], Vec<usize>) -> Result<Memory<'a>> + Send + 'a>;

/// An input, and where its result goes.
pub struct Operand<'a> {
    pub(super) input: Memory<'a>,
    pub(super) output: Output<'a>,
}

pub(super) enum Output<'a> {
    Nothing,
    InPlace,
    Given(Memory<'a>),
    /// With the rows for each rank, where this one deals them out. `None` deals as many to each.
    Allocated(Allocator<'a>, Option<Vec<usize>>),
}

impl<'a> Operand<'a> {
    /// For a message that is sent.
    #[inline(always)]
    pub fn read(input: Memory<'a>) -> Self {
        Operand { input, output: Output::Nothing }
    }

    /// The result replaces the input.
    #[inline(always)]
    pub fn in_place(buffer: Memory<'a>) -> Self {
        Operand { input: buffer, output: Output::InPlace }
    }

    /// Where ranks exchange pieces, all are then of one length.
    #[inline(always)]
    pub fn apart(input: Memory<'a>, output: Memory<'a>) -> Self {
        Operand { input, output: Output::Given(output) }
    }

    /// Where ranks exchange rows, each may then have any number. A rank that deals them out gives
    /// `splits[j]` to rank `j`, or as many to each.
    pub fn allocating(
        input: Memory<'a>,
        splits: Option<&[usize]>,
        allocator: impl FnOnce(&[usize], Vec<usize>) -> Result<Memory<'a>> + Send + 'a,
    ) -> Self {
        Operand { input, output: Output::Allocated(Box::new(allocator), splits.map(Vec::from)) }
    }

    /// [`in_place`](Self::in_place), for a typed buffer on the host.
    #[inline(always)]
    pub(crate) fn replacing<B: BufferMut + ?Sized>(buffer: &'a mut B) -> Self {
        Operand::in_place(Memory::of_mut(buffer))
    }

    /// [`apart`](Self::apart), for typed buffers on the host.
    #[inline(always)]
    pub(crate) fn filling<I, O>(input: &'a I, output: &'a mut O) -> Self
    where
        I: Buffer + ?Sized,
        O: BufferMut + ?Sized,
    {
        Operand::apart(Memory::of(input), Memory::of_mut(output.elements_mut()))
    }

    /// [`allocating`](Self::allocating), for typed buffers on the host.
    pub(crate) fn growing<I: Buffer + ?Sized>(
        input: &'a I,
        output: &'a mut Vec<I::Element>,
    ) -> Self {
        Operand::allocating(Memory::of(input), None, |shape, _| zeros(output, shape))
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &Memory<'a>> {
        let given = if let Output::Given(output) = &self.output { Some(output) } else { None };
        [&self.input].into_iter().chain(given)
    }
}

/// Makes `output` zeros of this `shape`, for an [`Allocator`].
pub fn zeros<'a, T: Element>(output: &'a mut Vec<T>, shape: &[usize]) -> Result<Memory<'a>> {
    let length = shape.iter().copied().fold(1, usize::saturating_mul);
    *output = bytemuck::try_zeroed_vec(length)
        .map_err(|()| out_of_memory(length.saturating_mul(size_of::<T>())))?;
    Ok(Memory::of_mut(output))
}
