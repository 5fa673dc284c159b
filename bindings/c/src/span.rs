//! The program's buffers, as the library reads and writes them.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

use halay::DType;
use halay::gpu::{self, Raw};
use halay_runtime::call::{Allocated, Memory, Operand};

use crate::caller::{Caller, check_extent};
use crate::status::{Result, invalid};

/// Checked elements of a type that is known at run time.
pub(crate) struct Span<const WRITABLE: bool> {
    start: NonNull<u8>,
    bytes: usize,
    dtype: DType,
    shape: Option<Vec<usize>>,
    /// If `start` is an address on a GPU.
    on_gpu: Option<Box<Raw>>,
}

pub(crate) type Input = Span<false>;
pub(crate) type Output = Span<true>;

/// An output that a call allocates where its input lies.
#[derive(Default)]
pub(crate) struct Allocation {
    pub on_host: Allocated,
    pub on_gpu: Option<gpu::Output<Raw>>,
}

/// The buffers of one tensor in a call.
pub(crate) enum Buffers {
    Read(Input),
    InPlace(Output),
    Apart(Input, Output),
    /// A receive from any rank, and where that rank goes.
    FromAny(Output, Output),
    /// With the rows for each rank, if the program gave them.
    Allocating(Input, Option<Vec<usize>>, Box<Allocation>),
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
        gpu: Option<(usize, usize)>,
    ) -> Result<Self> {
        let (start, count) = match count {
            0 => (ptr::dangling_mut::<u64>().cast(), 0),
            _ => (
                start.cast_mut().cast(),
                check_extent(name, start.addr(), count, dtype.size(), dtype.size())?,
            ),
        };
        let start = NonNull::new(start).expect("the extent was checked");
        let span = Span { start, bytes: count * dtype.size(), dtype, shape: None, on_gpu: None };
        Ok(Span { on_gpu: gpu.map(|gpu| span.raw(&[count], gpu)), ..span })
    }

    #[inline]
    pub fn shaped(self, shape: Option<Vec<usize>>) -> Result<Self> {
        let (Some(flat), Some(shape)) = (&self.on_gpu, &shape) else {
            return Ok(Span { shape, ..self });
        };
        // On a GPU, the shape alone says how long a buffer is.
        let count = self.bytes / self.dtype.size();
        if shape.iter().copied().try_fold(1, usize::checked_mul) != Some(count) {
            return Err(invalid(format!("the shape {shape:?} does not fit {count} elements")));
        }
        Ok(Span { on_gpu: Some(self.raw(shape, (flat.device(), flat.stream()))), ..self })
    }

    fn raw(&self, shape: &[usize], (device, stream): (usize, usize)) -> Box<Raw> {
        let address = if self.bytes == 0 { 0 } else { self.start.addr().get() as u64 };
        // SAFETY: the shape fits the span, and halay.h asks the rest of the program.
        Box::new(unsafe { Raw::new(address, self.dtype, shape, device, stream) })
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.bytes
    }
}

impl Input {
    #[inline]
    fn memory(&self) -> halay::Result<Memory<'_>> {
        if let Some(raw) = &self.on_gpu {
            return halay_gpu::operands::memory(&**raw);
        }
        // SAFETY: the extent was checked, a `Caller` vouched for the memory, and no span that
        // overlaps this one is writable.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr(), self.bytes) };
        Ok(Memory::of_bytes(self.dtype, self.shape.as_deref(), bytes))
    }
}

impl Output {
    /// It has none if it lies on a GPU.
    fn host_bytes(&mut self) -> &mut [u8] {
        let bytes = if self.on_gpu.is_some() { 0 } else { self.bytes };
        // SAFETY: as in `memory`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), bytes) }
    }

    #[inline]
    fn memory(&mut self) -> halay::Result<Memory<'_>> {
        if let Some(raw) = &mut self.on_gpu {
            return halay_gpu::operands::memory_mut(&mut **raw);
        }
        // SAFETY: as for an input, and no span overlaps a writable one.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) };
        Ok(Memory::of_bytes_mut(self.dtype, self.shape.as_deref(), bytes))
    }
}

impl Buffers {
    pub fn allocating(input: Input, splits: Option<Vec<usize>>) -> Self {
        Buffers::Allocating(input, splits, Box::default())
    }

    #[inline]
    pub fn operand(&mut self) -> halay::Result<Operand<'_>> {
        Ok(match self {
            Buffers::Read(input) => Operand::read(input.memory()?),
            Buffers::InPlace(buffer) => Operand::in_place(buffer.memory()?),
            Buffers::Apart(input, output) => Operand::apart(input.memory()?, output.memory()?),
            Buffers::FromAny(output, from) => {
                let from = from.host_bytes();
                Operand::receiving(output.memory()?, |rank| {
                    from.copy_from_slice(&(rank as i32).to_ne_bytes())
                })
            }
            Buffers::Allocating(input, splits, output) => match &input.on_gpu {
                Some(raw) => {
                    halay_gpu::operands::allocating(&**raw, splits.as_deref(), &mut output.on_gpu)?
                }
                None => output.on_host.operand(input.memory()?, splits.as_deref()),
            },
        })
    }

    /// What the call allocated, with its type.
    pub fn into_result(self) -> Option<(Allocation, DType)> {
        let Buffers::Allocating(input, _, output) = self else { return None };
        Some((*output, input.dtype))
    }
}
