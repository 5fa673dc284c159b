//! Typed buffers in host memory as the operands of a call.

use halay_core::{Element, Result};
use halay_runtime::call::{Memory, Operand, out_of_memory};

use crate::{Buffer, BufferMut};

#[inline(always)]
pub fn memory<B: Buffer + ?Sized>(buffer: &B) -> Memory<'_> {
    Memory::of(buffer.elements(), buffer.shape())
}

#[inline(always)]
pub fn memory_mut<B: BufferMut + ?Sized>(buffer: &mut B) -> Memory<'_> {
    let shape = buffer.shape().map(<[usize]>::to_vec);
    Memory::of_mut(buffer.elements_mut(), shape)
}

#[inline(always)]
pub fn in_place<B: BufferMut + ?Sized>(buffer: &mut B) -> Operand<'_> {
    Operand::in_place(memory_mut(buffer))
}

#[inline(always)]
pub fn apart<'a, I, O>(input: &'a I, output: &'a mut O) -> Operand<'a>
where
    I: Buffer + ?Sized,
    O: BufferMut + ?Sized,
{
    Operand::apart(memory(input), Memory::of_mut(output.elements_mut(), None))
}

pub fn allocating<'a, I: Buffer + ?Sized>(
    input: &'a I,
    output: &'a mut Vec<I::Element>,
) -> Operand<'a> {
    Operand::allocating(memory(input), None, |shape, _| zeros(output, shape))
}

/// Makes `output` zeros of this `shape`, for an allocator.
pub fn zeros<'a, T: Element>(output: &'a mut Vec<T>, shape: &[usize]) -> Result<Memory<'a>> {
    let length = shape.iter().copied().fold(1, usize::saturating_mul);
    *output = bytemuck::try_zeroed_vec(length)
        .map_err(|()| out_of_memory(length.saturating_mul(size_of::<T>())))?;
    Ok(Memory::of_mut(output, None))
}
