//! The packing kernel against the CPU's kernels, bit for bit apart from which NaN.

use halay::gpu::cudarc::driver::{CudaSlice, DevicePtr};
use halay::{DType, Result, World};
use halay_cuda::packing::{Packer, Pass, Segment};
use halay_cuda::{Device, Stream};
use halay_kernels::Kernels;

use crate::bench::Bench;

/// The elements of each segment. The last has every 16-bit pattern.
const COUNTS: [usize; 7] = [1, 3, 2048, 4097, 300, 16_385, 65_536];
/// The segment that has no tensor.
const ABSENT: usize = 4;
const NEUTRAL: u64 = 0x3c00_3c00_3c00_3c00;

pub fn check(world: &World) -> Result<()> {
    use DType::*;
    let (bench, mut random) = (Bench::new(world), fastrand::Rng::with_seed(1));
    let device = Device::open(bench.gpu())?;
    let (packer, stream) = (Packer::load(&device)?, unsafe {
        Stream::borrow(&device, bench.stream.cu_stream() as usize)
    });
    let casts = [(F32, F16), (F32, BF16), (F64, F16), (F64, BF16)];
    for (dtype, wire) in DType::ALL.iter().map(|&dtype| (dtype, dtype)).chain(casts) {
        let factors = if dtype.is_float() { &[1.0, 0.5, 1.0 / 3.0, -1e-5][..] } else { &[1.0] };
        for (&factor, skew) in factors.iter().flat_map(|factor| [(factor, 0), (factor, 1)]) {
            let case =
                Case { bench: &bench, packer: &packer, stream: &stream, dtype, wire, factor };
            case.check(skew * dtype.size(), &mut random)?;
        }
    }
    Ok(())
}

struct Case<'a> {
    bench: &'a Bench,
    packer: &'a Packer,
    stream: &'a Stream,
    dtype: DType,
    wire: DType,
    factor: f64,
}

impl Case<'_> {
    /// Each tensor starts `skew` bytes after an aligned address. Nothing between them may change.
    fn check(&self, skew: usize, random: &mut fastrand::Rng) -> Result<()> {
        let (&Case { bench, dtype, wire, factor, .. }, kernels) = (self, Kernels::new(1));
        let total: usize = COUNTS.iter().map(|count| count.next_multiple_of(16) + 16).sum();
        let (tensors, fused) = (samples(dtype, total, random), samples(wire, total, random));
        let (mut packed, mut unpacked) = (fused.clone(), tensors.clone());
        let on_gpu = [&tensors, &fused, &fused, &tensors].map(|bytes| bench.up(bytes));
        let [input, pack_to, unpack_from, output] = on_gpu.each_ref().map(|one| self.address(one));

        let (mut packing, mut unpacking, mut at) = (Vec::new(), Vec::new(), 0);
        for (index, count) in COUNTS.into_iter().enumerate() {
            let (start, bytes) = (at * dtype.size() + skew, count * dtype.size());
            let (tensor, place) =
                (start..start + bytes, at * wire.size()..(at + count) * wire.size());
            let present = |address| if index == ABSENT { 0 } else { address + start as u64 };
            let segment = |tensor, fused: u64| Segment {
                tensor: present(tensor),
                fused: fused + place.start as u64,
                bytes: bytes as u64,
            };
            packing.push(segment(input, pack_to));
            unpacking.push(segment(output, unpack_from));
            at += count.next_multiple_of(16) + 16;
            if index == ABSENT {
                let pattern = NEUTRAL.to_le_bytes().into_iter().cycle();
                packed[place].iter_mut().zip(pattern).for_each(|(byte, value)| *byte = value);
                continue;
            }
            let mut scaled = tensors[tensor.clone()].to_vec();
            kernels.scale(dtype, factor, &mut scaled);
            kernels.cast(wire, &mut packed[place.clone()], dtype, &scaled);
            kernels.cast(dtype, &mut unpacked[tensor.clone()], wire, &fused[place]);
            kernels.scale(dtype, factor, &mut unpacked[tensor]);
        }
        self.launch(packing, false)?;
        self.launch(unpacking, true)?;
        self.compare("packing", wire, &bench.down(&on_gpu[1]), &packed);
        self.compare("unpacking", dtype, &bench.down(&on_gpu[3]), &unpacked);
        Ok(())
    }

    fn address(&self, slice: &CudaSlice<u8>) -> u64 {
        slice.device_ptr(&self.bench.stream).0
    }

    fn launch(&self, segments: Vec<Segment>, unpacks: bool) -> Result<()> {
        let &Case { dtype, wire, factor, .. } = self;
        let pass = Pass { unpacks, dtype, wire, factor, neutral: NEUTRAL };
        unsafe { self.packer.launch(self.stream, pass, &segments) }
    }

    fn compare(&self, what: &str, held: DType, found: &[u8], wanted: &[u8]) {
        let is_nan = |element: &[u8]| {
            let mut value = [0; 8];
            Kernels::new(1).cast(DType::F64, &mut value, held, element);
            f64::from_le_bytes(value).is_nan()
        };
        let mut pairs = found.chunks(held.size()).zip(wanted.chunks(held.size())).enumerate();
        let wrong = pairs.find(|(_, (a, b))| a != b && !(is_nan(a) && is_nan(b)));
        let Case { dtype, wire, factor, .. } = self;
        assert!(wrong.is_none(), "{what} {dtype} as {wire} by {factor}: {wrong:x?}");
    }
}

/// Any bits, and for long floats also values at and beside the ties of a 16-bit one.
fn samples(dtype: DType, count: usize, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(count * dtype.size());
    for at in 0..count {
        let (any, nudge) = (random.u64(..), random.u64(..3).wrapping_sub(1));
        let steps = f64::from(random.i32(-4096..4096) >> (at % 2 * 3));
        let tie = steps * 2f64.powi(random.i32(-38..8));
        let bits = match dtype {
            DType::F16 | DType::BF16 => at as u64,
            DType::F32 if at % 3 != 0 => u64::from((tie as f32).to_bits()).wrapping_add(nudge),
            DType::F64 if at % 3 != 0 => tie.to_bits().wrapping_add(nudge),
            _ => any,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]);
    }
    bytes
}
