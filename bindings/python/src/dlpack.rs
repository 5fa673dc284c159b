//! Reading a DLPack capsule.
//!
//! The capsule is never consumed. Its own destructor frees the tensor, so no framework's deleter
//! runs on a thread of Halay's, where waiting for the GIL could stop every call.
#![allow(unsafe_code)]

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataTypeCode as Code, *};
use halay::DType;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::failure::refuse;
use crate::tensor::{ElementType, Layout};

pub const CUDA: i32 = DLDeviceType::CUDA.0 as i32;

/// The capsule's tensor, and whether a write to it reaches its owner.
fn open<'a>(capsule: &'a Bound<'_, PyCapsule>) -> PyResult<(&'a DLTensor, bool)> {
    if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name points to this type, which lives as long as it does.
        return Ok((unsafe { &pointer.cast::<DLManagedTensor>().as_ref().dl_tensor }, true));
    }
    let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) else {
        return refuse("this capsule holds no DLPack tensor, or was used already; make a new one");
    };
    // SAFETY: as above. Every version of the type starts with its number.
    let managed = match unsafe { pointer.cast::<DLPackVersion>().read() }.major {
        // SAFETY: only a new major version changes the layout.
        DLPACK_MAJOR_VERSION => unsafe { pointer.cast::<DLManagedTensorVersioned>().as_ref() },
        other => return refuse(format!("the capsule is of DLPack {other}; export it as DLPack 1")),
    };
    let unwritable = DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED;
    Ok((&managed.dl_tensor, !managed.flags.intersects(unwritable)))
}

pub fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    let (tensor, is_writable) = open(capsule)?;
    // SAFETY: the capsule keeps it.
    unsafe { layout_of(tensor, is_writable) }
}

/// # Safety
/// The `tensor` must be as its exporter made it.
pub unsafe fn layout_of(tensor: &DLTensor, is_writable: bool) -> PyResult<Layout> {
    // SAFETY: DLPack gives the shape, and any strides, `ndim` entries.
    let (Ok(shape), Ok(strides)) = (unsafe { (tensor.shape(), tensor.strides()) }) else {
        return refuse("the DLPack tensor has no shape");
    };
    let gpu = match tensor.device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA => Some(tensor.device.device_id as usize),
        DLDeviceType(other) => {
            return refuse(format!(
                "the tensor is on a device of DLPack type {other}; move it to the CPU or to CUDA"
            ));
        }
    };
    let layout = Layout {
        address: (tensor.data as usize).wrapping_add(tensor.byte_offset as usize),
        element_type: element_type_of(tensor.dtype)?,
        shape: shape.iter().map(|&length| length as usize).collect(),
        gpu,
        is_writable,
    };
    let mut step = 1i64;
    let is_dense = shape.iter().zip(strides.unwrap_or_default()).rev().all(|(&length, &stride)| {
        let fits = length == 1 || stride == step;
        step = step.saturating_mul(length);
        fits
    });
    match is_dense || shape.contains(&0) {
        true => Ok(layout),
        false => refuse("the tensor is not contiguous; copy it"),
    }
}

fn element_type_of(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<ElementType> {
    let letter = match (code, lanes) {
        (Code::BFLOAT, 1) if bits == 16 => return Ok(ElementType::Number(DType::BF16)),
        (Code::INT, 1) => 'i',
        (Code::UINT, 1) => 'u',
        (Code::FLOAT, 1) => 'f',
        (Code::COMPLEX, 1) => 'c',
        (Code::BOOL, 1) => 'b',
        _ => '?',
    };
    ElementType::parse(letter, usize::from(bits / 8))
}
