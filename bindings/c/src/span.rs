//! The program's buffers, as the library reads and writes them.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

use halay::DType;
use halay::call::{Allocated, Memory, Operand};

use crate::caller::{Caller, check_extent};
use crate::status::Result;

/// Checked elements of a type that is known at run time.
pub(crate) struct Span<const WRITABLE: bool> {
    start: NonNull<u8>,
    bytes: usize,
    dtype: DType,
    shape: Option<Vec<usize>>,
}

pub(crate) type Input = Span<false>;
pub(crate) type Output = Span<true>;

/// The buffers of one tensor in a call.
pub(crate) enum Buffers {
    Read(Input),
    InPlace(Output),
    Apart(Input, Output),
    /// With the rows for each rank, if the program gave them.
    Allocating(Input, Option<Vec<usize>>, Allocated),
}

// SAFETY: the program leaves the memory to the call, whichever thread runs that.
unsafe impl<const WRITABLE: bool> Send for Span<WRITABLE> {}

impl<const WRITABLE: bool> Span<WRITABLE> {
    /// Only [`Arguments`](crate::call::Arguments) makes these, since it keeps them from
    /// overlapping.
    #[inline]
    pub fn new(
        _: Caller,
        name: &str,
        start: *const c_void,
        count: u64,
        dtype: DType,
    ) -> Result<Self> {
        let (start, count) = match count {
            0 => (ptr::dangling_mut::<u64>().cast(), 0),
            _ => (
                start.cast_mut().cast(),
                check_extent(name, start.addr(), count, dtype.size(), dtype.size())?,
            ),
        };
        let start = NonNull::new(start).expect("the extent was checked");
        Ok(Span { start, bytes: count * dtype.size(), dtype, shape: None })
    }

    pub fn shaped(self, shape: Option<Vec<usize>>) -> Self {
        Span { shape, ..self }
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.bytes
    }
}

impl Input {
    #[inline]
    fn memory(&self) -> Memory<'_> {
        // SAFETY: the extent was checked, a `Caller` vouched for the memory, and no span that
        // overlaps this one is writable.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr(), self.bytes) };
        Memory::of_bytes(self.dtype, self.shape.as_deref(), bytes)
    }
}

impl Output {
    #[inline]
    fn memory(&mut self) -> Memory<'_> {
        // SAFETY: as for an input, and no span overlaps a writable one.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) };
        Memory::of_bytes_mut(self.dtype, self.shape.as_deref(), bytes)
    }
}

impl Buffers {
    pub fn allocating(input: Input, splits: Option<Vec<usize>>) -> Self {
        Buffers::Allocating(input, splits, Allocated::default())
    }

    #[inline]
    pub fn operand(&mut self) -> Operand<'_> {
        match self {
            Buffers::Read(input) => Operand::read(input.memory()),
            Buffers::InPlace(buffer) => Operand::in_place(buffer.memory()),
            Buffers::Apart(input, output) => Operand::apart(input.memory(), output.memory()),
            Buffers::Allocating(input, splits, output) => {
                output.operand(input.memory(), splits.as_deref())
            }
        }
    }

    /// What the call allocated, with its type.
    pub fn into_result(self) -> Option<(Allocated, DType)> {
        if let Buffers::Allocating(input, _, output) = self {
            Some((output, input.dtype))
        } else {
            None
        }
    }
}
