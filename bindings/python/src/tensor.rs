//! A Python object's memory as one of Halay's buffers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use halay::gpu::Raw;
use halay::{Buffer, BufferMut, DType, Element};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use smallvec::SmallVec;

use crate::borrow::Guard;
use crate::dlpack;
use crate::failure::refuse;

pub type Shape = SmallVec<[usize; 4]>;

/// The type of a tensor's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Number(DType),
    /// It travels as a byte.
    Bool,
}

/// What an object says of its dense elements.
pub struct Layout {
    pub address: usize,
    pub kind: Kind,
    pub shape: Shape,
    pub gpu: Option<usize>,
    pub is_writable: bool,
}

/// Memory that lasts as long as this does. It may be dropped on any thread.
pub struct Tensor {
    layout: Layout,
    count: usize,
    owner: Py<PyAny>,
    pub guard: Option<Guard>,
}

/// A tensor in host memory whose elements are `T`.
pub struct Host<T>(Tensor, PhantomData<T>);

impl Kind {
    /// From NumPy's letter for a family of types, and the bytes in an element.
    pub fn parse(letter: char, bytes: usize) -> PyResult<Kind> {
        let mut kinds = DType::ALL.iter().map(|&dtype| Kind::Number(dtype)).chain([Kind::Bool]);
        let found = kinds.find(|kind| (kind.letter(), kind.dtype().size()) == (letter, bytes));
        found.map_or_else(|| unsupported(if letter == 'c' { "complex" } else { "this" }), Ok)
    }

    pub fn dtype(self) -> DType {
        match self {
            Kind::Number(dtype) => dtype,
            Kind::Bool => DType::U8,
        }
    }

    fn letter(self) -> char {
        match self {
            Kind::Bool => 'b',
            Kind::Number(DType::BF16) => 'E',
            Kind::Number(dtype) => char::from(dtype.name().as_bytes()[0]),
        }
    }

    /// Its name in NumPy's array interface, which has no bfloat16.
    pub fn typestr(self) -> String {
        let letter = if self == Kind::Number(DType::BF16) { 'i' } else { self.letter() };
        format!("{NATIVE_ORDER}{letter}{}", self.dtype().size())
    }
}

const NATIVE_ORDER: &str = if cfg!(target_endian = "little") { "<" } else { ">" };

impl Tensor {
    /// Only a [`Borrower`](crate::borrow::Borrower) calls it, which keeps tensors from overlapping.
    pub fn describe(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        let py = object.py();
        if let Ok(capsule) = object.cast::<PyCapsule>() {
            return Tensor::new(dlpack::describe(capsule)?, object);
        }
        if let Some(interface) = object.getattr_opt(intern!(py, "__array_interface__"))? {
            return Tensor::new(describe_array(&interface)?, object);
        }
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return refuse(format!("{} is no tensor or array", object.get_type()));
        };
        // DLPack calls the default stream 1.
        let on_stream = [("stream", stream.max(1))].into_py_dict(py)?;
        let (device_type, _): (i32, i32) = object.call_method0("__dlpack_device__")?.extract()?;
        let capsule = export.call((), Some(&on_stream).filter(|_| device_type == dlpack::CUDA))?;
        Tensor::new(dlpack::describe(capsule.cast()?)?, &capsule)
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.layout.address;
        start..start.saturating_add(self.count * self.layout.kind.dtype().size())
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The tensor must be in host memory and of this type.
    pub fn on_host<T: Element>(self) -> Host<T> {
        assert!(self.layout.gpu.is_none() && self.layout.kind.dtype() == T::DTYPE);
        Host(self, PhantomData)
    }

    /// The tensor must be on a GPU.
    pub fn on_gpu(self, stream: usize) -> Raw {
        let Layout { address, kind, shape, gpu, .. } = self.layout;
        let gpu = gpu.expect("the tensor is on a GPU");
        // SAFETY: the owner keeps the memory, and frameworks use the primary context and never
        // destroy their streams. Halay checks that the address is on that GPU.
        unsafe { Raw::new(address as u64, kind.dtype(), &shape, gpu, stream) }.owned_by(self.owner)
    }

    fn new(layout: Layout, owner: &Bound<'_, PyAny>) -> PyResult<Self> {
        let size = layout.kind.dtype().size();
        let bytes = layout.shape.iter().copied().try_fold(size, usize::checked_mul);
        let Some(bytes) = bytes.filter(|&bytes| bytes <= isize::MAX as usize) else {
            return refuse(format!("the shape {:?} is larger than any memory", layout.shape));
        };
        if bytes > 0 && (layout.address == 0 || !layout.address.is_multiple_of(size)) {
            return refuse("the tensor has no memory, or is not aligned; copy it");
        }
        Ok(Tensor { layout, count: bytes / size, owner: owner.clone().unbind(), guard: None })
    }
}

impl<T> Host<T> {
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    fn start(&self) -> *mut T {
        if self.0.count == 0 { NonNull::dangling().as_ptr() } else { self.0.layout.address as _ }
    }
}

impl<T: Element> Buffer for Host<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        // SAFETY: the owner and the guard keep so many aligned elements of this type, and any
        // bytes are valid. The guard's loan keeps other calls from writing to them.
        unsafe { slice::from_raw_parts(self.start(), self.0.count) }
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(&self.0.layout.shape)
    }
}

impl<T: Element> BufferMut for Host<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        assert!(self.0.layout.is_writable);
        // SAFETY: as above, and a loan for writing overlaps no other.
        unsafe { slice::from_raw_parts_mut(self.start(), self.0.count) }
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
    let kind = Kind::parse(letter, bytes).or_else(|_| unsupported(&format!("the {typestr}")))?;
    if interface.get_item(intern!(py, "strides")).is_ok_and(|strides| !strides.is_none()) {
        return refuse("the array is not contiguous; copy it");
    }
    let (address, is_read_only): (usize, bool) =
        interface.get_item(intern!(py, "data"))?.extract()?;
    let lengths = interface.get_item(intern!(py, "shape"))?.try_iter()?;
    let shape = lengths.map(|length| length?.extract()).collect::<PyResult<_>>()?;
    Ok(Layout { address, kind, shape, gpu: None, is_writable: !is_read_only })
}

fn unsupported<T>(which: &str) -> PyResult<T> {
    refuse(format!(
        "{which} element type is not supported; use bool, an integer of 8 to 64 bits, float16, \
         bfloat16, float32 or float64"
    ))
}
