//! A Python object's memory as one of Halay's buffers.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use halay::gpu::Raw;
use halay::{Buffer, BufferMut, DType};
use halay_runtime::call::Memory;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use smallvec::SmallVec;

use crate::borrow::TensorLoan;
use crate::dlpack;
use crate::failure::refuse;

pub type Shape = SmallVec<[usize; 4]>;

/// The type of a tensor's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementType {
    Number(DType),
    /// It travels as a byte.
    Bool,
}

/// What an object says of its dense elements.
#[derive(Clone)]
pub struct Layout {
    pub address: usize,
    pub element_type: ElementType,
    pub shape: Shape,
    pub gpu: Option<usize>,
    pub is_writable: bool,
}

/// Memory that lasts as long as this does. It may be dropped on any thread.
pub struct Tensor {
    layout: Layout,
    bytes: usize,
    owner: Owner,
    pub loan: Option<TensorLoan>,
}

enum Owner {
    Host {
        _object: Py<PyAny>,
    },
    /// In host memory too.
    Foreign {
        _keeper: Box<dyn Send + Sync>,
    },
    /// It keeps the object until the call is waited for, or else until the GPU is done.
    Gpu(Box<Raw>),
}

/// A tensor of float32 in host memory.
pub struct F32Tensor(Tensor);

impl ElementType {
    /// From NumPy's letter for a family of types, and the bytes in an element.
    pub fn parse(letter: char, bytes: usize) -> PyResult<ElementType> {
        let mut element_types =
            DType::ALL.iter().map(|&dtype| ElementType::Number(dtype)).chain([ElementType::Bool]);
        let found = element_types.find(|element_type| {
            (element_type.letter(), element_type.dtype().size()) == (letter, bytes)
        });
        found.map_or_else(|| unsupported(if letter == 'c' { "complex" } else { "this" }), Ok)
    }

    pub fn dtype(self) -> DType {
        match self {
            ElementType::Number(dtype) => dtype,
            ElementType::Bool => DType::U8,
        }
    }

    fn letter(self) -> char {
        match self {
            ElementType::Bool => 'b',
            ElementType::Number(DType::BF16) => 'E',
            ElementType::Number(dtype) => char::from(dtype.name().as_bytes()[0]),
        }
    }

    /// Its name in NumPy's array interface, which has no bfloat16.
    pub fn typestr(self) -> String {
        let letter = if self == ElementType::Number(DType::BF16) { 'i' } else { self.letter() };
        format!("{NATIVE_ORDER}{letter}{}", self.dtype().size())
    }
}

const NATIVE_ORDER: &str = if cfg!(target_endian = "little") { "<" } else { ">" };

impl Tensor {
    /// Only [`borrow`](crate::borrow) calls it, which keeps tensors from overlapping.
    pub fn describe(object: &Bound<'_, PyAny>, stream: usize, is_flat: bool) -> PyResult<Self> {
        let py = object.py();
        if let Ok(capsule) = object.cast::<PyCapsule>() {
            return Tensor::new(dlpack::describe(capsule)?, object, stream, is_flat);
        }
        if let Some(interface) = object.getattr_opt(intern!(py, "__array_interface__"))? {
            return Tensor::new(describe_array(&interface)?, object, stream, is_flat);
        }
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return refuse(format!("{} is no tensor or array", object.get_type()));
        };
        let (options, (device_type, _)): (_, (i32, i32)) =
            (PyDict::new(py), object.call_method0("__dlpack_device__")?.extract()?);
        if device_type == dlpack::CUDA {
            // DLPack calls the default stream 1.
            options.set_item("stream", stream.max(1))?;
        }
        // Only a versioned capsule can be read-only. An older exporter refuses the argument.
        let versioned = options.copy()?;
        versioned.set_item("max_version", (1, 0))?;
        let capsule = match export.call((), Some(&versioned)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                export.call((), Some(&options))
            }
            capsule => capsule,
        }?;
        Tensor::new(dlpack::describe(capsule.cast()?)?, &capsule, stream, is_flat)
    }

    /// Memory that a framework gives to one of its operations.
    ///
    /// # Safety
    /// It must be aligned, and last while `keeper` does or a call has it. Meanwhile nothing else may
    /// write to it, or read what a call writes.
    pub unsafe fn foreign(
        layout: Layout,
        stream: usize,
        keeper: impl Send + Sync + 'static,
    ) -> Self {
        let (address, dtype) = (layout.address as u64, layout.element_type.dtype());
        let owner = match layout.gpu {
            None => Owner::Foreign { _keeper: Box::new(keeper) },
            Some(gpu) => {
                // SAFETY: by the caller's terms, and as in `new`.
                let raw = unsafe { Raw::new(address, dtype, &layout.shape, gpu, stream) };
                Owner::Gpu(Box::new(raw.owned_by(keeper)))
            }
        };
        let bytes = layout.shape.iter().product::<usize>() * dtype.size();
        Tensor { layout, bytes, owner, loan: None }
    }

    pub fn into_bytes(mut self) -> Self {
        self.layout.element_type = ElementType::Number(DType::U8);
        self.layout.shape = [self.bytes].into_iter().collect();
        self.owner = match self.owner {
            Owner::Gpu(raw) => {
                Owner::Gpu(Box::new(like(&raw, DType::U8, self.bytes).owned_by(raw)))
            }
            on_host => on_host,
        };
        self
    }

    /// Has a tensor on a GPU keep `more` for as long as its object.
    pub fn keeping(mut self, more: impl Send + Sync + 'static) -> Self {
        self.owner = match self.owner {
            Owner::Gpu(raw) => Owner::Gpu(Box::new(raw.owned_by(more))),
            on_host => on_host,
        };
        self
    }

    /// No elements, on this tensor's GPU if it has one.
    pub fn empty_on_gpu(&self) -> Option<Box<Raw>> {
        self.on_gpu().map(|raw| Box::new(like(raw, raw.dtype(), 0)))
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.layout.address;
        start..start.saturating_add(self.bytes)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn on_gpu(&self) -> Option<&Raw> {
        if let Owner::Gpu(raw) = &self.owner { Some(raw) } else { None }
    }

    pub fn memory(&self) -> halay::Result<Memory<'_>> {
        match &self.owner {
            Owner::Gpu(raw) => halay_gpu::operands::memory(&**raw),
            Owner::Host { .. } | Owner::Foreign { .. } => Ok(Memory::of_bytes(
                self.layout.element_type.dtype(),
                Some(&self.layout.shape),
                self.elements(),
            )),
        }
    }

    /// It must have been taken for writing.
    pub fn memory_mut(&mut self) -> halay::Result<Memory<'_>> {
        let start = self.start();
        match &mut self.owner {
            Owner::Gpu(raw) => halay_gpu::operands::memory_mut(&mut **raw),
            Owner::Host { .. } | Owner::Foreign { .. } => {
                // SAFETY: as in `elements`, and a loan for writing overlaps no other.
                let bytes = unsafe { slice::from_raw_parts_mut(start, self.bytes) };
                Ok(Memory::of_bytes_mut(
                    self.layout.element_type.dtype(),
                    Some(&self.layout.shape),
                    bytes,
                ))
            }
        }
    }

    pub fn into_f32(self) -> PyResult<F32Tensor> {
        match self.layout.element_type {
            _ if self.layout.gpu.is_some() => refuse("it is on a GPU; copy it to host memory"),
            ElementType::Number(DType::F32) => Ok(F32Tensor(self)),
            element_type => refuse(format!(
                "it is {}, and a parameter server holds float32",
                element_type.dtype()
            )),
        }
    }

    /// It must be in host memory, and `T` a byte or its own type.
    fn elements<T>(&self) -> &[T] {
        // SAFETY: the owner and the loan keep so many aligned bytes, and any are valid. The loan
        // keeps other calls from writing to them.
        unsafe { slice::from_raw_parts(self.start().cast(), self.bytes / size_of::<T>()) }
    }

    fn start(&self) -> *mut u8 {
        if self.bytes == 0 {
            NonNull::<u64>::dangling().as_ptr().cast()
        } else {
            self.layout.address as _
        }
    }

    fn new(
        mut layout: Layout,
        object: &Bound<'_, PyAny>,
        stream: usize,
        is_flat: bool,
    ) -> PyResult<Self> {
        let size = layout.element_type.dtype().size();
        let bytes = layout.shape.iter().copied().try_fold(size, usize::checked_mul);
        let Some(bytes) = bytes.filter(|&bytes| bytes <= isize::MAX as usize) else {
            return refuse(format!("the shape {:?} is larger than any memory", layout.shape));
        };
        if bytes > 0 && (layout.address == 0 || !layout.address.is_multiple_of(size)) {
            return refuse("the tensor has no memory, or is not aligned; copy it");
        }
        if is_flat {
            layout.shape = [bytes / size].into_iter().collect();
        }
        let object = object.clone().unbind();
        let owner = match layout.gpu {
            None => Owner::Host { _object: object },
            Some(gpu) => {
                let (address, dtype) = (layout.address as u64, layout.element_type.dtype());
                // SAFETY: the object keeps the memory, and frameworks use the primary context and
                // never destroy their streams. Halay checks that the address is on that GPU.
                let raw = unsafe { Raw::new(address, dtype, &layout.shape, gpu, stream) };
                Owner::Gpu(Box::new(raw.owned_by(object)))
            }
        };
        Ok(Tensor { layout, bytes, owner, loan: None })
    }
}

/// The start of `raw`, as so many elements. It must outlast them, unless there are none.
fn like(raw: &Raw, dtype: DType, count: usize) -> Raw {
    // SAFETY: they lie within `raw`.
    unsafe { Raw::new(raw.address(), dtype, &[count], raw.device(), raw.stream()) }
}

impl Buffer for F32Tensor {
    type Element = f32;

    fn elements(&self) -> &[f32] {
        self.0.elements()
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(&self.0.layout.shape)
    }
}

impl BufferMut for F32Tensor {
    fn elements_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `Tensor::memory_mut`.
        unsafe { slice::from_raw_parts_mut(self.0.start().cast(), self.0.bytes / size_of::<f32>()) }
    }
}

/// NumPy 1 cannot give a read-only array to DLPack, and Python's stable interface has the buffer
/// protocol only from 3.11.
fn describe_array(interface: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let py = interface.py();
    let typestr: String = interface.get_item(intern!(py, "typestr"))?.extract()?;
    let mut letters =
        typestr.strip_prefix(NATIVE_ORDER).or(typestr.strip_prefix('|')).map(str::chars);
    let parts = letters.as_mut().and_then(|rest| Some((rest.next()?, rest.as_str().parse().ok()?)));
    let (letter, bytes) = parts.unwrap_or(('?', 0));
    let element_type =
        ElementType::parse(letter, bytes).or_else(|_| unsupported(&format!("the {typestr}")))?;
    if interface.get_item(intern!(py, "strides")).is_ok_and(|strides| !strides.is_none()) {
        return refuse("the array is not contiguous; copy it");
    }
    let (address, is_read_only): (usize, bool) =
        interface.get_item(intern!(py, "data"))?.extract()?;
    let lengths = interface.get_item(intern!(py, "shape"))?.try_iter()?;
    let shape = lengths.map(|length| length?.extract()).collect::<PyResult<_>>()?;
    Ok(Layout { address, element_type, shape, gpu: None, is_writable: !is_read_only })
}

fn unsupported<T>(which: &str) -> PyResult<T> {
    refuse(format!(
        "{which} element type is not supported; use bool, an integer of 8 to 64 bits, float16, \
         bfloat16, float32 or float64"
    ))
}
