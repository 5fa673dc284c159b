//! Reading a DLPack capsule.
//!
//! The capsule is never consumed. Its own destructor frees the tensor, so no framework's deleter
//! runs on a thread of Halay's, where waiting for the GIL could stop every call.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::slice;

use halay::DType;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::failure::refuse;
use crate::tensor::{Kind, Layout};

const CPU: i32 = 1;
pub const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;

/// The first member of a `DLManagedTensor`.
#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means dense.
    strides: *const i64,
    byte_offset: u64,
}

pub fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor")) else {
        return refuse("this capsule holds no DLPack tensor, or was used already; make a new one");
    };
    // SAFETY: a capsule of this name points to a `DLManagedTensor`, which lives as long as it does.
    let tensor = unsafe { pointer.cast::<DLTensor>().as_ref() };
    let list = |start: *const i64| match usize::try_from(tensor.ndim) {
        // SAFETY: DLPack gives the shape, and any strides, `ndim` entries.
        Ok(count) if !start.is_null() => unsafe { slice::from_raw_parts(start, count) },
        _ => &[],
    };
    let (shape, strides) = (list(tensor.shape), list(tensor.strides));
    let gpu = match tensor.device_type {
        CPU | CUDA_PINNED => None,
        CUDA => Some(tensor.device_id as usize),
        other => {
            return refuse(format!(
                "the tensor is on a device of DLPack type {other}; move it to the CPU or to CUDA"
            ));
        }
    };
    let layout = Layout {
        address: (tensor.data as usize).wrapping_add(tensor.byte_offset as usize),
        kind: kind_of(tensor)?,
        shape: shape.iter().map(|&length| length as usize).collect(),
        gpu,
        is_writable: true,
    };
    let mut step = 1i64;
    let is_dense = shape.iter().zip(strides).rev().all(|(&length, &stride)| {
        let fits = length == 1 || stride == step;
        step = step.saturating_mul(length);
        fits
    });
    match is_dense || shape.contains(&0) {
        true => Ok(layout),
        false => refuse("the tensor is not contiguous; copy it"),
    }
}

fn kind_of(&DLTensor { code, bits, lanes, .. }: &DLTensor) -> PyResult<Kind> {
    let letter = match (code, lanes) {
        (4, 1) if bits == 16 => return Ok(Kind::Number(DType::BF16)),
        (0, 1) => 'i',
        (1, 1) => 'u',
        (2, 1) => 'f',
        (5, 1) => 'c',
        (6, 1) => 'b',
        _ => '?',
    };
    Kind::parse(letter, usize::from(bits / 8))
}
