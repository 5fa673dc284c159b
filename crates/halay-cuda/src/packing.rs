//! The kernel that packs a batch into the fusion buffer, and unpacks it. Its source is
//! `kernel/pack.cu`, which must agree with the layouts here.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUfunction, CUmodule};
use halay_core::{DType, Result};

use crate::{Device, Stream};

/// The kernel, as the driver gets it.
pub const PTX: &str = concat!(include_str!("../kernel/pack.ptx"), "\0");
/// The threads in a block.
pub const THREADS: u32 = 256;
/// A block moves this much of one segment's tensor.
pub const TILE_BYTES: u64 = 16 << 10;

/// A stretch of a tensor, and its place in the fusion buffer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    /// What packing reads. With 0, it writes the neutral value.
    pub input: u64,
    /// What unpacking writes. With 0, it writes nothing.
    pub output: u64,
    /// Where it lies in the fusion buffer, at a multiple of 16.
    pub fused: u64,
    /// Its length in the tensor, which is not 0.
    pub bytes: u64,
    /// The blocks that the segments before it take. [`number_tiles`] sets it.
    pub first_tile: u64,
}

// SAFETY: it is five `u64`s with no padding.
unsafe impl Zeroable for Segment {}
// SAFETY: as above.
unsafe impl Pod for Segment {}

/// What happens to the elements of every segment: the kernel's one parameter.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Pass {
    /// The address of the segments on the GPU.
    pub table: u64,
    /// Applies in the tensor's type: before packing's cast, or after unpacking's.
    pub factor: f64,
    /// The value that changes nothing in the reduction, repeated to fill 8 bytes.
    pub neutral: u64,
    /// How many segments there are.
    pub segments: u32,
    /// 0 to pack, or 1 to unpack.
    pub unpacks: u32,
    /// The [`DType`] of the tensors, by its number. Only floats can be scaled or cast.
    pub tensor_type: u32,
    /// That of the fusion buffer.
    pub wire_type: u32,
}

/// The kernel, loaded on one GPU.
pub struct Packer {
    device: Arc<Device>,
    module: usize,
    function: usize,
}

impl Pass {
    /// Packs the `segments` at `table`.
    pub fn packing(table: u64, segments: usize, tensor: DType, wire: DType, factor: f64) -> Pass {
        let (segments, tensor_type, wire_type) = (segments as u32, tensor as u32, wire as u32);
        Pass { table, factor, neutral: 0, segments, unpacks: 0, tensor_type, wire_type }
    }

    /// The way back.
    pub fn unpacking(self, factor: f64) -> Pass {
        Pass { factor, unpacks: 1, ..self }
    }
}

/// Gives each segment its blocks, and returns how many there are.
pub fn number_tiles(segments: &mut [Segment]) -> u32 {
    let number = |first_tile, segment: &mut Segment| {
        segment.first_tile = first_tile;
        first_tile + segment.bytes.div_ceil(TILE_BYTES)
    };
    segments.iter_mut().fold(0, number) as u32
}

impl Packer {
    /// Has the driver compile the kernel for `device`, or take it from its cache.
    pub fn load(device: &Arc<Device>) -> Result<Packer> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the text ends with a NUL, and the other pointer is to a local.
        device.call("loading the packing kernel", || unsafe {
            sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast())
        })?;
        let mut packer = Packer { device: device.clone(), module: module as usize, function: 0 };
        // SAFETY: as above.
        device.call("cuModuleGetFunction", || unsafe {
            sys::cuModuleGetFunction(&mut function, module, c"halay_pack".as_ptr())
        })?;
        packer.function = function as usize;
        Ok(packer)
    }

    /// Enqueues one `pass` over segments that have so many `tiles`.
    ///
    /// # Safety
    /// The table and all that it points to must stay allocated, and free of other writers, until
    /// the kernel is done.
    pub unsafe fn launch(&self, stream: &Stream, mut pass: Pass, tiles: u32) -> Result<()> {
        let mut parameters = [(&raw mut pass).cast::<c_void>()];
        let (function, parameters) = (self.function as CUfunction, parameters.as_mut_ptr());
        let (stream, extra) = (stream.handle(), ptr::null_mut());
        // SAFETY: the kernel takes one `Pass`, which the driver copies before it returns.
        self.device.call("cuLaunchKernel", || unsafe {
            sys::cuLaunchKernel(function, tiles, 1, 1, THREADS, 1, 1, 0, stream, parameters, extra)
        })
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        // SAFETY: the module is ours.
        let unload = || unsafe { sys::cuModuleUnload(self.module as CUmodule) };
        let _ = self.device.call("cuModuleUnload", unload);
    }
}
