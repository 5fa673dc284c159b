//! A checked tensor of a call, as the back ends see it.

use std::borrow::{Borrow, BorrowMut};
use std::sync::Arc;

use halay_core::{DType, Region, Result};

use super::memory::Place;
use super::operand::Allocator;
use super::{Handover, Memory, check_length, invalid, out_of_memory};
use crate::residuals::Residual;

pub struct Tensor<'a> {
    pub region: Region<'a>,
    /// The size of the input. Where ranks exchange even pieces, the size of one.
    pub rows: usize,
    pub row_bytes: usize,
    /// What a call that allocates its output needs besides.
    pub uneven: Option<Box<Uneven<'a>>>,
    /// Its memory, if that is on a device. The region is then empty.
    pub device: Option<Box<DeviceTensor>>,
    /// For error feedback.
    pub residual: Option<Residual>,
}

pub struct Uneven<'a> {
    /// The rows for each rank, where this one deals them out.
    pub splits: Vec<usize>,
    pub(super) dtype: DType,
    /// The input's, whose first dimension the output replaces.
    pub(super) shape: Vec<usize>,
    pub(super) allocator: Allocator<'a>,
}

pub struct DeviceTensor {
    pub input: u64,
    pub input_bytes: usize,
    pub output: u64,
    pub handover: Arc<dyn Handover>,
}

impl<'a> Tensor<'a> {
    #[inline]
    pub fn new(region: Region<'a>, rows: usize, row_bytes: usize) -> Self {
        Tensor { region, rows, row_bytes, uneven: None, device: None, residual: None }
    }

    /// Stands in for the tensor that a rank which has joined does not have.
    pub fn absent(bytes: usize) -> Self {
        Tensor::new(Region::in_place::<u8>(&mut []), 1, bytes)
    }

    pub fn is_absent(&self) -> bool {
        self.region.input_bytes() == 0
    }

    /// All that this rank gave.
    #[inline]
    pub fn input_bytes(&self) -> usize {
        self.device.as_ref().map_or(self.region.input_bytes(), |memory| memory.input_bytes)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes
    }

    /// The rows that this rank deals to another, if it deals.
    pub fn split(&self, rank: usize) -> Option<usize> {
        self.uneven.as_ref()?.splits.get(rank).copied()
    }

    /// Gets an output of so many `rows` from the caller's allocator, unless there is one already.
    pub fn allocate(&mut self, rows: usize, by_rank: Vec<usize>) -> Result<()> {
        let Some(uneven) = self.uneven.take() else { return Ok(()) };
        let Uneven { dtype, mut shape, allocator, .. } = *uneven;
        shape.splice(..shape.len().min(1), [rows]);
        let bytes = rows.checked_mul(self.row_bytes).ok_or_else(|| out_of_memory("over 2^64"))?;
        let output = allocator(&shape, by_rank)?;
        output.check_like(dtype, self.device.is_some())?;
        check_length("output", output.length(), bytes / dtype.size())?;
        if let Some((device, memory)) = self.device.as_mut().zip(output.on_device()) {
            device.handover.add(&[memory])?;
        }
        self.set_output(output)
    }

    #[inline(always)]
    pub(super) fn set_output(&mut self, output: Memory<'a>) -> Result<()> {
        match (output.place, &mut self.device) {
            (Place::Write(bytes), _) => self.region.set_output(bytes),
            (Place::Device(memory), Some(device)) if memory.is_writable => {
                device.output = memory.address
            }
            _ => return Err(read_only()),
        }
        Ok(())
    }
}

#[cold]
pub(super) fn read_only() -> halay_core::Error {
    invalid("the call would write to a buffer that is read-only")
}

impl<'a> Borrow<Region<'a>> for Tensor<'a> {
    #[inline]
    fn borrow(&self) -> &Region<'a> {
        &self.region
    }
}

impl<'a> BorrowMut<Region<'a>> for Tensor<'a> {
    #[inline]
    fn borrow_mut(&mut self) -> &mut Region<'a> {
        &mut self.region
    }
}
