//! The packing kernel: a model of it, or its own source built for the host.

use std::env;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use halay_core::DType;
use halay_kernels::Kernels;
use libloading::Library;

use super::memory::access;
use super::streams::{Moment, enqueue, resolve};
use super::{INVALID_VALUE, SUCCESS, Status, current, give};
use crate::{trace, violation};

const TILE_BYTES: u32 = 16 << 10;

static SOURCE: LazyLock<Option<Library>> = LazyLock::new(|| {
    env::var_os("DOUBLE_KERNEL").map(|path| unsafe { Library::new(path) }.unwrap())
});

#[derive(Clone, Copy)]
#[repr(C)]
struct Launch {
    factor: f64,
    neutral: u64,
    entries: u32,
    unpacks: u32,
    types: [u32; 2],
    table: [Entry; 168],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Entry {
    tensor: u64,
    fused: u64,
    bytes: u32,
    first_tile: u32,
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
    _shared: u32, stream: usize, parameters: *const *const Launch, _extra: usize,
) -> Status {
    if function != current() + 1 || blocks == 0 {
        return INVALID_VALUE;
    }
    let launch = unsafe { **parameters };
    let verb = ["pack", "unpack"][launch.unpacks as usize];
    trace(format_args!("{verb} {} segments", launch.entries));
    enqueue(resolve(stream), move |moment| run(moment, launch, blocks, threads));
    SUCCESS
}

fn run(moment: &Moment, mut launch: Launch, blocks: u32, threads: u32) {
    let ([dtype, wire], unpacks) =
        (launch.types.map(|code| DType::ALL[code as usize]), launch.unpacks == 1);
    let (model, mut tiles) =
        (Model { dtype, wire, factor: launch.factor, neutral: launch.neutral }, 0);
    for entry in &mut launch.table[..launch.entries as usize] {
        let bytes = entry.bytes as usize;
        if entry.first_tile != tiles || bytes == 0 || entry.fused % wire.size() as u64 != 0 {
            violation("a segment is empty, misnumbered or misaligned");
        }
        tiles += entry.bytes.div_ceil(TILE_BYTES);
        let fused = access(moment, entry.fused, bytes / dtype.size() * wire.size(), !unpacks);
        let before = if unpacks { fused.to_vec() } else { Vec::new() };
        let tensor = (entry.tensor != 0).then(|| access(moment, entry.tensor, bytes, unpacks));
        entry.tensor = tensor.as_ref().map_or(0, |tensor| tensor.as_ptr() as u64);
        entry.fused = fused.as_ptr() as u64;
        match (tensor, unpacks) {
            _ if SOURCE.is_some() => {}
            (Some(tensor), true) => model.unpack(tensor, &before),
            (Some(tensor), false) => model.pack(fused, tensor),
            (None, true) => {}
            (None, false) => {
                let pattern = model.neutral.to_le_bytes().into_iter().cycle();
                fused.iter_mut().zip(pattern).for_each(|(byte, value)| *byte = value);
            }
        }
    }
    if tiles != blocks {
        violation("the grid does not fit the segments");
    }
    if let Some(source) = &*SOURCE {
        let run = unsafe { source.get::<extern "C" fn(&Launch, u32, u32)>("launch") }.unwrap();
        run(&launch, blocks, threads);
    }
}

struct Model {
    dtype: DType,
    wire: DType,
    factor: f64,
    neutral: u64,
}

impl Model {
    fn pack(&self, fused: &mut [u8], tensor: &[u8]) {
        let mut scaled = tensor.to_vec();
        self.scale(&mut scaled);
        let Some(float) = self.float_of_keys() else {
            return cast(self.wire, fused, self.dtype, &scaled);
        };
        cast(float, fused, self.dtype, &scaled);
        for key in fused.chunks_exact_mut(float.size()) {
            let mut value = [0; 8];
            cast(DType::F64, &mut value, float, key);
            match f64::from_le_bytes(value).is_nan() {
                true => key.copy_from_slice(&(!self.neutral).to_le_bytes()[..float.size()]),
                false => flip_negative(key),
            }
        }
    }

    fn unpack(&self, tensor: &mut [u8], fused: &[u8]) {
        let (mut values, float) = (fused.to_vec(), self.float_of_keys());
        for key in values.chunks_exact_mut(self.wire.size()).filter(|_| float.is_some()) {
            flip_negative(key);
        }
        cast(self.dtype, tensor, float.unwrap_or(self.wire), &values);
        self.scale(tensor);
    }

    /// The type whose bits a key is made of, if the floats travel as keys.
    fn float_of_keys(&self) -> Option<DType> {
        let float = if self.wire == DType::I64 { DType::F64 } else { DType::F32 };
        (self.dtype.is_float() && !self.wire.is_float()).then_some(float)
    }

    fn scale(&self, data: &mut [u8]) {
        match self.dtype.is_float() {
            _ if self.factor == 1.0 => {}
            true => Kernels::new(1).scale(self.dtype, self.factor, data),
            false => violation("the kernel scales only floats"),
        }
    }
}

fn cast(to: DType, output: &mut [u8], from: DType, input: &[u8]) {
    match to == from {
        true => output.copy_from_slice(input),
        false => Kernels::new(1).cast(to, output, from, input),
    }
}

fn flip_negative(bits: &mut [u8]) {
    if bits[bits.len() - 1] >= 0x80 {
        bits.iter_mut().for_each(|byte| *byte = !*byte);
        bits[bits.len() - 1] |= 0x80;
    }
}
