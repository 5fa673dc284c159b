//! Memory on a GPU, and host memory that a GPU can copy while the CPU does other work.
//!
//! Freeing either waits for the whole GPU, so a thread that must stay responsive drops neither.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::CUresult;
use halay_core::Result;

use crate::driver::{check, failure};
use crate::{Device, interface};

/// Bytes on a GPU, aligned to 256.
pub struct Memory {
    device: Arc<Device>,
    address: u64,
    bytes: usize,
}

/// Page-locked bytes on the host, aligned for any type.
pub struct Pinned {
    device: Arc<Device>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its bytes as a box would.
unsafe impl Send for Pinned {}

impl Memory {
    /// If the GPU is too full, the error has the bytes needed and free.
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Memory> {
        let (_entered, mut address) = (device.enter()?, 0);
        // SAFETY: the pointer is to a local. The driver refuses a size of zero.
        match unsafe { interface::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(device.shortage(bytes)),
            result => check(format_args!("cuMemAlloc on {device}"), result).map(|()| Memory {
                device: device.clone(),
                address,
                bytes,
            }),
        }
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Device {
    /// The error for when there was no room for `bytes`.
    pub fn shortage(&self, bytes: usize) -> halay_core::Error {
        self.room().map_or_else(
            |error| error,
            |room| {
                failure(format_args!(
                    "{self} is out of memory: {bytes} bytes are needed, and {} of {} are free; use \
                     smaller batches, or a GPU that other jobs do not use",
                    room.free, room.total
                ))
            },
        )
    }
}

impl Pinned {
    /// It starts as zeros.
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Pinned> {
        let (_entered, mut start) = (device.enter()?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        match unsafe { interface::cuMemHostAlloc(&mut start, bytes.max(1), 0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                return Err(failure(format_args!(
                    "cannot pin {bytes} bytes of host memory for {device}; free some memory"
                )));
            }
            result => check("cuMemHostAlloc", result)?,
        }
        // SAFETY: these bytes were just allocated.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Pinned { device: device.clone(), start: start.cast(), bytes })
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The contents. Whoever enqueues a copy promises to keep away from them meanwhile.
    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: it owns these bytes, which are initialised.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }

    pub(crate) fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.bytes, "a copy runs past its pinned memory");
        self.start.wrapping_add(offset)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemAlloc`.
        let _ = self.device.call("cuMemFree", || unsafe { interface::cuMemFree_v2(self.address) });
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`.
        let free = || unsafe { interface::cuMemFreeHost(self.start.cast()) };
        let _ = self.device.call("cuMemFreeHost", free);
    }
}
