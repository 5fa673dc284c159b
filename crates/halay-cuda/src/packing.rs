//! The kernel that packs a batch into the fusion buffer, and unpacks it. Its source is
//! `kernel/pack.cu`, which must agree with the layouts here.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};
use halay_core::{DType, Result};

use crate::{Device, Stream, interface};

const PTX: &str = concat!(include_str!("../kernel/pack.ptx"), "\0");
const THREADS: u32 = 256;
/// A block moves this much of one segment's tensor.
const TILE_BYTES: u32 = 16 << 10;
/// As many as fit the 4 KiB that a kernel's parameters may take.
const ENTRIES: usize = 168;
const ENTRY_BYTES: u64 = 1 << 30;

/// A stretch of a tensor, and its place in the fusion buffer, which may be the same.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// With 0, packing writes the neutral value, and unpacking nothing.
    pub tensor: u64,
    /// Where it lies in the fusion buffer.
    pub fused: u64,
    /// Its length in the tensor.
    pub bytes: u64,
}

/// What happens to the elements of every segment.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// Whether they go from the fusion buffer to the tensors.
    pub unpacks: bool,
    /// The type of the tensors. Only floats can be scaled or cast.
    pub dtype: DType,
    /// That of the fusion buffer. As `I32`, or `I64` for `F64`, a float is a key that sorts as it
    /// does, and NaN is the complement of `neutral`.
    pub wire: DType,
    /// Applies in the tensor's type: before packing's cast, or after unpacking's.
    pub factor: f64,
    /// The value that changes nothing in the reduction, repeated to fill 8 bytes.
    pub neutral: u64,
}

/// The kernel's one parameter. With the table in it, a launch needs no memory and no copy.
#[repr(C)]
struct Launch {
    factor: f64,
    neutral: u64,
    entries: u32,
    unpacks: u32,
    types: [u32; 2],
    table: [Entry; ENTRIES],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    tensor: u64,
    fused: u64,
    bytes: u32,
    /// The blocks that the entries before it take.
    first_tile: u32,
}

/// The kernel, loaded on one GPU.
pub struct Packer {
    device: Arc<Device>,
    module: usize,
    function: usize,
}

impl Packer {
    /// Has the driver compile the kernel for `device`, or take it from its cache.
    pub fn load(device: &Arc<Device>) -> Result<Packer> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the text ends with a NUL, and the other pointer is to a local.
        device.call("loading the packing kernel", || unsafe {
            interface::cuModuleLoadData(&mut module, PTX.as_ptr().cast())
        })?;
        let mut packer = Packer { device: device.clone(), module: module as usize, function: 0 };
        // SAFETY: as above.
        device.call("cuModuleGetFunction", || unsafe {
            interface::cuModuleGetFunction(&mut function, module, c"halay_pack".as_ptr())
        })?;
        packer.function = function as usize;
        Ok(packer)
    }

    /// Enqueues a `pass` over `segments`.
    ///
    /// # Safety
    /// Their memory must stay allocated, and free of other writers, until the kernels are done.
    pub unsafe fn launch(&self, stream: &Stream, pass: Pass, segments: &[Segment]) -> Result<()> {
        let mut entries = segments.iter().flat_map(|&segment| pass.entries(segment)).peekable();
        while entries.peek().is_some() {
            let (mut launch, mut tiles) = (pass.launch(), 0);
            for (slot, entry) in launch.table.iter_mut().zip(&mut entries) {
                *slot = Entry { first_tile: tiles, ..entry };
                tiles += entry.bytes.div_ceil(TILE_BYTES);
                launch.entries += 1;
            }
            let mut parameters = [(&raw mut launch).cast::<c_void>()];
            let (function, list) = (self.function as CUfunction, parameters.as_mut_ptr());
            let (on, extra) = (stream.handle(), ptr::null_mut());
            // SAFETY: the kernel takes one `Launch`, which the driver copies before it returns.
            self.device.call("cuLaunchKernel", || unsafe {
                interface::cuLaunchKernel(function, tiles, 1, 1, THREADS, 1, 1, 0, on, list, extra)
            })?;
        }
        Ok(())
    }
}

impl Pass {
    fn launch(self) -> Launch {
        let Pass { unpacks, dtype, wire, factor, neutral } = self;
        let (types, table) = ([dtype as u32, wire as u32], [Entry::default(); _]);
        Launch { factor, neutral, entries: 0, unpacks: unpacks.into(), types, table }
    }

    fn entries(self, Segment { tensor, fused, bytes }: Segment) -> impl Iterator<Item = Entry> {
        (0..bytes).step_by(ENTRY_BYTES as usize).map(move |start| Entry {
            tensor: if tensor == 0 { 0 } else { tensor + start },
            fused: fused + start / self.dtype.size() as u64 * self.wire.size() as u64,
            bytes: ENTRY_BYTES.min(bytes - start) as u32,
            first_tile: 0,
        })
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        // SAFETY: the module is ours.
        let unload = || unsafe { interface::cuModuleUnload(self.module as CUmodule) };
        let _ = self.device.call("cuModuleUnload", unload);
    }
}
