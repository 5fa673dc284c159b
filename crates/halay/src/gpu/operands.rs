//! Buffers on a GPU as the operands of a call.
#![allow(unsafe_code)]

use halay_core::Result;

use super::raw::bytes_in;
use super::{Buffer, BufferMut, Output, Raw};
use crate::call::{DeviceMemory, Memory, Operand, Place};

impl<'a> Memory<'a> {
    /// A buffer on a GPU, to read.
    pub fn on_gpu(buffer: &'a impl Buffer) -> Result<Self> {
        // SAFETY: the result keeps the buffer borrowed, and a call does not write to it.
        Memory::of_raw(unsafe { buffer.raw() }?, false)
    }

    /// A buffer on a GPU, to read and write.
    pub fn on_gpu_mut(buffer: &'a mut impl BufferMut) -> Result<Self> {
        // SAFETY: the result keeps the buffer borrowed.
        Memory::of_raw(unsafe { buffer.raw_mut() }?, true)
    }

    fn of_raw(raw: Raw, is_writable: bool) -> Result<Self> {
        let (dtype, shape) = (raw.dtype, Some(raw.shape.to_vec().into()));
        let (address, bytes) = (raw.address, bytes_in(&raw.shape, dtype)?);
        let memory = DeviceMemory { address, bytes, is_writable, details: Box::new(raw) };
        Ok(Memory { dtype, shape, place: Place::Device(Box::new(memory)) })
    }
}

pub fn read(input: &impl Buffer) -> Result<Operand<'_>> {
    Memory::on_gpu(input).map(Operand::read)
}

pub fn in_place(buffer: &mut impl BufferMut) -> Result<Operand<'_>> {
    Memory::on_gpu_mut(buffer).map(Operand::in_place)
}

pub fn apart<'a>(input: &'a impl Buffer, output: &'a mut impl BufferMut) -> Result<Operand<'a>> {
    Ok(Operand::apart(Memory::on_gpu(input)?, Memory::on_gpu_mut(output)?))
}

pub fn allocating<'a, B: Buffer>(
    input: &'a B,
    splits: Option<&[usize]>,
    output: &'a mut Option<Output<B::Owned>>,
) -> Result<Operand<'a>> {
    Ok(Operand::allocating(Memory::on_gpu(input)?, splits, move |shape, rows| {
        Memory::on_gpu_mut(
            &mut output.insert(Output { buffer: input.allocate(shape)?, rows }).buffer,
        )
    }))
}
