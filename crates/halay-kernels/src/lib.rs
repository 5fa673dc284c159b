//! Local arithmetic for collectives: reduce, copy, scale, cast and quantise.
//!
//! Data comes as byte slices at any alignment, each a whole number of elements long. A result's
//! bits depend on the operands alone: not on the instruction set, the thread count, an element's
//! place in its slice, or the caller's floating-point mode. Every NaN result is the positive quiet
//! NaN of its type.
//!
//! A kernel says what happens to one element. `loops` applies it to slices, and `isa` compiles
//! those loops once for each instruction set.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.

mod cast;
mod float_mode;
mod halves;
mod integer_mean;
mod isa;
mod loops;
mod number;
mod operands;
mod prefetch;
mod quantise;
mod reduce;
mod scale;
pub mod uncached;
mod whole_tensor;
mod workers;

use bytemuck::{cast_slice, cast_slice_mut};
use halay_core::quantisation::{BLOCK, Format};
use halay_core::{DType, Op};

pub use integer_mean::lanes_per_element;
pub use isa::Isa;
pub use prefetch::{prefetch, prefetch_to_write};
pub use quantise::{Block, Staleness};
pub use reduce::Weights;
pub use whole_tensor::Products;
pub use workers::{PARALLEL_FROM_BYTES, Workers};

use isa::Cpu;
use operands::Operands;

/// The kernels for one instruction set, and the threads that share large work.
///
/// Every method panics if its slices do not hold the same, whole number of elements.
#[derive(Debug)]
pub struct Kernels {
    cpu: Cpu,
    workers: Workers,
}

impl Kernels {
    /// The fastest kernels that this CPU runs, for a rank that may use `threads` cores.
    ///
    /// No thread starts until a call has [`PARALLEL_FROM_BYTES`] to work on.
    pub fn new(threads: usize) -> Self {
        Self::with_workers(Workers::new(threads))
    }

    /// As [`new`](Self::new), on threads that have other work too.
    pub fn with_workers(workers: Workers) -> Self {
        Self { cpu: Cpu::best(), workers }
    }

    /// The kernels for `isa`, or `None` if this CPU lacks it.
    pub fn with_isa(isa: Isa, threads: usize) -> Option<Self> {
        Some(Self { cpu: Cpu::with(isa)?, workers: Workers::new(threads) })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.cpu.isa()
    }

    /// Sets `out` to `own (op) incoming`, where `own` is `out` itself when `None`.
    ///
    /// Swapping the operands, along with their weights, gives the same bits. Only
    /// [`Op::Average`] reads `weights`:
    ///
    /// - `f32` and `f64` are summed, and divided by the total once the operands hold every rank.
    /// - `f16` and `bf16` operands are means, and so is the result.
    /// - Integers are only summed: average them with [`widen`](Self::widen) and
    ///   [`narrow_mean`](Self::narrow_mean).
    ///
    /// Panics on [`Op::Adasum`], which needs whole tensors.
    pub fn reduce(
        &self,
        dtype: DType,
        op: Op,
        weights: Weights,
        out: &mut [u8],
        own: Option<&[u8]>,
        incoming: &[u8],
    ) {
        assert_eq!(out.len(), incoming.len());
        assert_eq!(out.len(), own.map_or(out.len(), <[u8]>::len));
        self.workers.run(out, move |out, offset| {
            let own = own.map(|own| &own[offset..][..out.len()]);
            let incoming = &incoming[offset..][..out.len()];
            reduce::reduce(self.cpu, dtype, op, weights, Operands { out, own, incoming });
        });
    }

    /// As [`reduce`](Self::reduce), and leaves the result in `incoming` too.
    pub fn reduce_and_echo(
        &self,
        dtype: DType,
        op: Op,
        weights: Weights,
        out: &mut [u8],
        own: Option<&[u8]>,
        incoming: &mut [u8],
    ) {
        assert_eq!(out.len(), incoming.len());
        assert_eq!(out.len(), own.map_or(out.len(), <[u8]>::len));
        float_mode::in_default(|| {
            let operands = Operands { out: &mut *out, own, incoming: &mut *incoming };
            reduce::reduce_and_echo(self.cpu, dtype, op, weights, operands);
        });
    }

    /// Copies `incoming` to `out`, and `next` to `incoming`.
    pub fn copy_and_refill(&self, out: &mut [u8], incoming: &mut [u8], next: &[u8]) {
        assert_eq!([out.len(); 2], [incoming.len(), next.len()]);
        self.cpu.copy_and_refill(out, incoming, next);
    }

    /// Copies `from` to `out`.
    #[inline]
    pub fn copy(&self, out: &mut [u8], from: &[u8]) {
        assert_eq!(out.len(), from.len());
        self.workers.split(out, move |out, offset| {
            out.copy_from_slice(&from[offset..][..out.len()]);
        });
    }

    /// Multiplies every element by `factor`.
    ///
    /// The product is taken in `f64`. Floats then round once, to nearest even; integers truncate
    /// toward zero and saturate. A factor of 1 keeps every integer as it is, even one beyond the
    /// 53 bits of an `f64`.
    pub fn scale(&self, dtype: DType, factor: f64, data: &mut [u8]) {
        self.workers.run(data, |data, _| scale::scale(self.cpu, dtype, factor, data));
    }

    /// Converts each element of `input` as Rust's `as` would.
    ///
    /// Every type rounds once, to nearest even, on its way to `f16` or `bf16`.
    pub fn cast(&self, to: DType, out: &mut [u8], from: DType, input: &[u8]) {
        self.convert(out, to.size(), input, from.size(), |out, input| {
            cast::cast(self.cpu, to, out, from, input);
        });
    }

    /// Spreads each integer over [`lanes_per_element`] lanes, which ranks can sum as `i64` without
    /// overflow.
    ///
    /// Panics if `dtype` is a float.
    pub fn widen(&self, dtype: DType, lanes: &mut [i64], input: &[u8]) {
        self.convert(
            cast_slice_mut(lanes),
            lane_bytes(dtype),
            input,
            dtype.size(),
            |out, input| {
                integer_mean::widen(self.cpu, dtype, out, input);
            },
        );
    }

    /// Turns lanes from [`widen`](Self::widen), summed over `ranks` ranks, into the exact mean
    /// truncated toward zero.
    ///
    /// Panics if `dtype` is a float or `ranks` is not that of a job.
    pub fn narrow_mean(&self, dtype: DType, ranks: u32, out: &mut [u8], lanes: &[i64]) {
        self.convert(out, dtype.size(), cast_slice(lanes), lane_bytes(dtype), |out, lanes| {
            integer_mean::narrow_mean(self.cpu, dtype, ranks, out, lanes);
        });
    }

    /// Writes `blocks` to `wire`, with up to a step of any `residual`, which keeps what is dropped.
    ///
    /// A block with a NaN, or a magnitude of 2^127 or more, becomes all NaN and leaves its residual
    /// as it was. Panics on [`Format::Exact`].
    pub fn quantise(
        &self,
        format: Format,
        wire: &mut [u8],
        blocks: &[Block],
        mut residual: Option<&mut [Block]>,
    ) -> Staleness {
        assert!(format != Format::Exact && wire.len() == format.bytes(blocks.len() * BLOCK));
        let mut found = Staleness::default();
        float_mode::in_default(|| {
            found = self.cpu.quantise(format, wire, blocks, residual.as_deref_mut());
        });
        found
    }

    /// Sets `blocks` to what `wire` holds, or `adds` that to them. Panics on [`Format::Exact`].
    pub fn dequantise(&self, format: Format, blocks: &mut [Block], wire: &[u8], adds: bool) {
        assert!(format != Format::Exact && wire.len() == format.bytes(blocks.len() * BLOCK));
        float_mode::in_default(|| self.cpu.dequantise(format, blocks, wire, adds));
    }

    /// Runs `kernel` on matching parts of two slices whose elements differ in size.
    fn convert(
        &self,
        out: &mut [u8],
        out_size: usize,
        input: &[u8],
        input_size: usize,
        kernel: impl Fn(&mut [u8], &[u8]) + Copy + Sync,
    ) {
        let to_input = move |out_bytes: usize| out_bytes / out_size * input_size;
        assert_eq!(to_input(out.len()), input.len());
        self.workers.run(out, move |out, offset| {
            kernel(out, &input[to_input(offset)..to_input(offset + out.len())]);
        });
    }
}

const fn lane_bytes(dtype: DType) -> usize {
    lanes_per_element(dtype) * size_of::<i64>()
}
