//! The packing kernel: a model of it, or its own source built for the host.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;
use std::{env, slice};

use halay_core::DType;
use halay_kernels::Kernels;
use libloading::Library;

use super::memory::access;
use super::streams::{Moment, enqueue, resolve};
use super::{INVALID_VALUE, SUCCESS, Status, current, give};
use crate::{trace, violation};

const TILE_BYTES: u64 = 16 << 10;

static SOURCE: LazyLock<Option<Library>> = LazyLock::new(|| {
    env::var_os("DOUBLE_KERNEL").map(|path| unsafe { Library::new(path) }.unwrap())
});

#[derive(Clone, Copy)]
#[repr(C)]
struct Pass {
    table: u64,
    factor: f64,
    neutral: u64,
    segments: u32,
    unpacks: u32,
    types: [u32; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Segment {
    tensor: [u64; 2],
    fused: u64,
    bytes: u64,
    first_tile: u64,
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: *mut usize, image: *const c_char) -> Status {
    let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    if text.contains(".entry halay_pack(") { give(module, current() + 1) } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(_module: usize) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(
    function: *mut usize,
    module: usize,
    name: *const c_char,
) -> Status {
    if unsafe { CStr::from_ptr(name) } == c"halay_pack" {
        give(function, module)
    } else {
        INVALID_VALUE
    }
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cuLaunchKernel(
    function: usize, blocks: u32, _: u32, _: u32, threads: u32, _: u32, _: u32,
    _shared: u32, stream: usize, parameters: *const *const Pass, _extra: usize,
) -> Status {
    if function != current() + 1 || blocks == 0 {
        return INVALID_VALUE;
    }
    let pass = unsafe { **parameters };
    trace(format_args!("{} {} segments", ["pack", "unpack"][pass.unpacks as usize], pass.segments));
    enqueue(resolve(stream), move |moment| run(moment, pass, blocks, threads));
    SUCCESS
}

fn run(moment: &Moment, pass: Pass, blocks: u32, threads: u32) {
    let count = pass.segments as usize;
    let table = access(moment, pass.table, count * size_of::<Segment>(), false);
    let mut table =
        unsafe { slice::from_raw_parts(table.as_ptr().cast::<Segment>(), count) }.to_vec();
    let ([dtype, wire], unpacks) =
        (pass.types.map(|code| DType::ALL[code as usize]), pass.unpacks == 1);
    let mut tiles = 0;
    for segment in &mut table {
        let (address, bytes) = (&mut segment.tensor[usize::from(unpacks)], segment.bytes as usize);
        if segment.first_tile != tiles || bytes == 0 || segment.fused % 16 != 0 {
            violation("a segment is empty, misnumbered or misaligned");
        }
        tiles += segment.bytes.div_ceil(TILE_BYTES);
        let fused = access(moment, segment.fused, bytes / dtype.size() * wire.size(), !unpacks);
        let tensor = (*address != 0).then(|| access(moment, *address, bytes, unpacks));
        *address = tensor.as_ref().map_or(0, |tensor| tensor.as_ptr() as u64);
        segment.fused = fused.as_ptr() as u64;
        if SOURCE.is_none() {
            model(pass, [dtype, wire], tensor, fused);
        }
    }
    if tiles != blocks.into() {
        violation("the grid does not fit the segments");
    }
    if let Some(source) = &*SOURCE {
        let launch = unsafe { source.get::<extern "C" fn(&Pass, u32, u32)>("launch") }.unwrap();
        launch(&Pass { table: table.as_ptr() as u64, ..pass }, blocks, threads);
    }
}

fn model(pass: Pass, [dtype, wire]: [DType; 2], tensor: Option<&mut [u8]>, fused: &mut [u8]) {
    let kernels = Kernels::new(1);
    let scale = |data: &mut [u8]| match dtype.is_float() {
        _ if pass.factor == 1.0 => {}
        true => kernels.scale(dtype, pass.factor, data),
        false => violation("the kernel scales only floats"),
    };
    let cast = |to, out: &mut [u8], from, input: &[u8]| match to == from {
        true => out.copy_from_slice(input),
        false => kernels.cast(to, out, from, input),
    };
    match (tensor, pass.unpacks == 1) {
        (None, true) => {}
        (None, false) => {
            let pattern = pass.neutral.to_le_bytes().into_iter().cycle();
            fused.iter_mut().zip(pattern).for_each(|(byte, value)| *byte = value);
        }
        (Some(tensor), false) => {
            let mut scaled = tensor.to_vec();
            scale(&mut scaled);
            cast(wire, fused, dtype, &scaled);
        }
        (Some(tensor), true) => {
            cast(dtype, tensor, wire, fused);
            scale(tensor);
        }
    }
}
