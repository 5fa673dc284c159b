//! A buffer with its type erased, on the host or on a device.

use std::any::Any;
use std::borrow::Cow;

use bytemuck::{cast_slice, cast_slice_mut};
use halay_core::{DType, Element, Result};

use super::{invalid, rows_in};

/// Dense elements, borrowed for `'a`.
pub struct Memory<'a> {
    pub(crate) dtype: DType,
    /// With none, it has one dimension: its length.
    pub(crate) shape: Option<Cow<'a, [usize]>>,
    pub(crate) place: Place<'a>,
}

pub enum Place<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    Device(Box<DeviceMemory>),
}

pub struct DeviceMemory {
    pub address: u64,
    pub bytes: usize,
    pub is_writable: bool,
    /// Whatever else its [`Device`](crate::device::Device) needs, such as a stream.
    pub details: Box<dyn Any + Send>,
}

impl<'a> Memory<'a> {
    /// Elements in host memory, to read.
    #[inline(always)]
    pub fn of<T: Element>(elements: &'a [T], shape: Option<&'a [usize]>) -> Self {
        Memory::of_bytes(T::DTYPE, shape, cast_slice(elements))
    }

    /// Elements in host memory, to read and write.
    #[inline(always)]
    pub fn of_mut<T: Element>(elements: &'a mut [T], shape: Option<Vec<usize>>) -> Self {
        let (shape, place) = (shape.map(Cow::from), Place::Write(cast_slice_mut(elements)));
        Memory { dtype: T::DTYPE, shape, place }
    }

    pub fn of_device(dtype: DType, shape: Vec<usize>, memory: DeviceMemory) -> Self {
        Memory { dtype, shape: Some(shape.into()), place: Place::Device(Box::new(memory)) }
    }

    /// Whole, aligned elements in host memory, to read.
    #[inline]
    pub fn of_bytes(dtype: DType, shape: Option<&'a [usize]>, bytes: &'a [u8]) -> Self {
        Memory { dtype, shape: shape.map(Cow::from), place: Place::Read(bytes) }
    }

    /// Whole, aligned elements in host memory, to read and write.
    #[inline]
    pub fn of_bytes_mut(dtype: DType, shape: Option<&'a [usize]>, bytes: &'a mut [u8]) -> Self {
        Memory { dtype, shape: shape.map(Cow::from), place: Place::Write(bytes) }
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> usize {
        match &self.place {
            Place::Read(bytes) => bytes.len(),
            Place::Write(bytes) => bytes.len(),
            Place::Device(memory) => memory.bytes,
        }
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        // Every size is a power of two, and a division would show in a small call.
        self.bytes() >> self.dtype.size().trailing_zeros()
    }

    /// The rows, and the bytes in each. A scalar is one row.
    #[inline(always)]
    pub fn rows(&self) -> Result<(usize, usize)> {
        let (length, element) = (self.length(), self.dtype.size());
        self.shape.as_ref().map_or(Ok((length, element)), |shape| rows_in(shape, length, element))
    }

    #[inline(always)]
    pub(crate) fn on_device(&self) -> Option<&DeviceMemory> {
        if let Place::Device(memory) = &self.place { Some(memory) } else { None }
    }

    /// Refuses a buffer that cannot be in one call with those of this type and place.
    #[inline(always)]
    pub(super) fn check_like(&self, dtype: DType, is_on_device: bool) -> Result<()> {
        if self.dtype != dtype {
            let other = self.dtype;
            return Err(invalid(format!("the buffers are of {dtype} and {other}; use one type")));
        }
        if self.on_device().is_some() != is_on_device {
            return Err(invalid("the buffers are on different devices; make a call for each"));
        }
        Ok(())
    }
}
