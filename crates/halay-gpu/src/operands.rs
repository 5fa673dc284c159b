//! Buffers on a GPU as the operands of a call.
#![allow(unsafe_code, missing_docs)]

use halay_core::Result;

use crate::raw::bytes_in;
use crate::{Buffer, BufferMut, Output, Raw};
use halay_runtime::call::{DeviceMemory, Memory, Operand, rows_in};

/// A buffer to read.
pub fn memory(buffer: &impl Buffer) -> Result<Memory<'_>> {
    // SAFETY: the result keeps the buffer borrowed, and a call does not write to it.
    memory_of(unsafe { buffer.raw() }?, false)
}

/// A buffer to read and write.
pub fn memory_mut(buffer: &mut impl BufferMut) -> Result<Memory<'_>> {
    // SAFETY: the result keeps the buffer borrowed.
    memory_of(unsafe { buffer.raw_mut() }?, true)
}

fn memory_of<'a>(raw: Raw, is_writable: bool) -> Result<Memory<'a>> {
    let (dtype, shape) = (raw.dtype, raw.shape.to_vec());
    let (address, bytes) = (raw.address, bytes_in(&raw.shape, dtype)?);
    let memory = DeviceMemory { address, bytes, is_writable, details: Box::new(raw) };
    Ok(Memory::of_device(dtype, shape, memory))
}

/// The same elements in a `shape` that must fit them.
pub fn reshape(mut raw: Raw, shape: &[usize]) -> Result<Raw> {
    rows_in(shape, raw.count()?, raw.dtype.size())?;
    raw.shape = shape.into();
    Ok(raw)
}

pub fn read(input: &impl Buffer) -> Result<Operand<'_>> {
    memory(input).map(Operand::read)
}

pub fn in_place(buffer: &mut impl BufferMut) -> Result<Operand<'_>> {
    memory_mut(buffer).map(Operand::in_place)
}

pub fn apart<'a>(input: &'a impl Buffer, output: &'a mut impl BufferMut) -> Result<Operand<'a>> {
    Ok(Operand::apart(memory(input)?, memory_mut(output)?))
}

pub fn allocating<'a, B: Buffer>(
    input: &'a B,
    splits: Option<&[usize]>,
    output: &'a mut Option<Output<B::Owned>>,
) -> Result<Operand<'a>> {
    Ok(Operand::allocating(memory(input)?, splits, move |shape, rows| {
        memory_mut(&mut output.insert(Output { buffer: input.allocate(shape)?, rows }).buffer)
    }))
}
