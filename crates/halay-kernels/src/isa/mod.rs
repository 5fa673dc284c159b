//! Instruction sets: which the CPU has, and the loops compiled for each.

#![allow(unsafe_code)]

use halay_core::quantisation::Format;

use crate::number::Number;
use crate::quantise::{Block, Staleness};

/// An instruction set that the kernels are compiled for. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Whatever the build's target guarantees, such as SSE2 or NEON.
    Portable,
    /// AVX2 and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl Isa {
    /// Every instruction set, slowest first.
    pub const ALL: &[Isa] = &[Isa::Portable, Isa::Avx2, Isa::Avx512];

    /// The instruction set's name, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::Avx512 => "avx512",
        }
    }
}

/// The elements that an [`F16Converter`] takes at once.
pub(crate) const BLOCK: usize = 16;

/// Hardware that converts `f16`, with the same results as `halves`.
pub(crate) trait F16Converter: Copy {
    fn to_f32(self, halves: [u16; BLOCK]) -> [f32; BLOCK];
    fn to_f16(self, values: [f32; BLOCK]) -> [u16; BLOCK];
}

/// Compiles the loops with the given attributes. Slices are separate parameters because only then
/// does the optimiser know that they do not overlap.
macro_rules! compile_loops {
    (#[$attribute:meta] $converter:expr) => {
        use halay_core::quantisation::Format;
        use $crate::quantise::{self, Block, Staleness};
        use $crate::{loops, number::Number};

        #[$attribute]
        pub(super) fn quantise(
            format: Format,
            wire: &mut [u8],
            blocks: &[Block],
            residual: Option<&mut [Block]>,
        ) -> Staleness {
            quantise::quantise(format, wire, blocks, residual)
        }

        #[$attribute]
        pub(super) fn dequantise(format: Format, blocks: &mut [Block], wire: &[u8], adds: bool) {
            quantise::dequantise(format, blocks, wire, adds);
        }

        #[$attribute]
        pub(super) fn combine<T: Number>(
            out: &mut [u8],
            own: Option<&[u8]>,
            incoming: &[u8],
            kernel: impl Fn(T::Value, T::Value) -> T::Value,
        ) {
            loops::combine::<T>($converter, out, own, incoming, kernel);
        }

        #[$attribute]
        pub(super) fn combine_and_echo<T: Number>(
            out: &mut [u8],
            own: Option<&[u8]>,
            incoming: &mut [u8],
            kernel: impl Fn(T::Value, T::Value) -> T::Value,
        ) {
            loops::combine_and_echo::<T>($converter, out, own, incoming, kernel);
        }

        #[$attribute]
        pub(super) fn copy_and_refill(out: &mut [u8], incoming: &mut [u8], next: &[u8]) {
            loops::copy_and_refill(out, incoming, next);
        }

        #[$attribute]
        pub(super) fn map<In: Number, Out: Number>(
            out: &mut [u8],
            input: &[u8],
            kernel: impl Fn(In::Value) -> Out::Value,
        ) {
            loops::map::<In, Out>($converter, out, input, kernel);
        }

        #[$attribute]
        pub(super) fn update<T: Number>(data: &mut [u8], kernel: impl Fn(T::Value) -> T::Value) {
            loops::update::<T>($converter, data, kernel);
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpu(Isa);

macro_rules! dispatch {
    ($cpu:expr, $($call:tt)*) => {
        match $cpu.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Cpu` holds only an instruction set that was detected.
            Isa::Avx512 => unsafe { avx512::$($call)* },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Isa::Avx2 => unsafe { avx2::$($call)* },
            _ => portable::$($call)*,
        }
    };
}

impl Cpu {
    pub(crate) fn best() -> Self {
        Isa::ALL.iter().rev().find_map(|&isa| Self::with(isa)).unwrap_or(Self(Isa::Portable))
    }

    pub(crate) fn with(isa: Isa) -> Option<Self> {
        let detected = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => avx512::is_detected(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::is_detected(),
            _ => isa == Isa::Portable,
        };
        detected.then_some(Self(isa))
    }

    pub(crate) fn isa(self) -> Isa {
        self.0
    }

    /// `out[i] = kernel(own[i], incoming[i])`
    #[inline(always)]
    pub(crate) fn combine<T: Number>(
        self,
        out: &mut [u8],
        own: Option<&[u8]>,
        incoming: &[u8],
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    ) {
        dispatch!(self, combine::<T>(out, own, incoming, kernel));
    }

    /// As [`combine`](Self::combine), and `incoming[i] = out[i]`.
    #[inline(always)]
    pub(crate) fn combine_and_echo<T: Number>(
        self,
        out: &mut [u8],
        own: Option<&[u8]>,
        incoming: &mut [u8],
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    ) {
        dispatch!(self, combine_and_echo::<T>(out, own, incoming, kernel));
    }

    /// `out[i] = incoming[i]`, and then `incoming[i] = next[i]`.
    pub(crate) fn copy_and_refill(self, out: &mut [u8], incoming: &mut [u8], next: &[u8]) {
        dispatch!(self, copy_and_refill(out, incoming, next));
    }

    /// `out[i] = kernel(input[i])`
    #[inline(always)]
    pub(crate) fn map<In: Number, Out: Number>(
        self,
        out: &mut [u8],
        input: &[u8],
        kernel: impl Fn(In::Value) -> Out::Value,
    ) {
        dispatch!(self, map::<In, Out>(out, input, kernel));
    }

    pub(crate) fn quantise(
        self,
        format: Format,
        wire: &mut [u8],
        blocks: &[Block],
        residual: Option<&mut [Block]>,
    ) -> Staleness {
        dispatch!(self, quantise(format, wire, blocks, residual))
    }

    pub(crate) fn dequantise(self, format: Format, blocks: &mut [Block], wire: &[u8], adds: bool) {
        dispatch!(self, dequantise(format, blocks, wire, adds));
    }

    /// `data[i] = kernel(data[i])`
    #[inline(always)]
    pub(crate) fn update<T: Number>(self, data: &mut [u8], kernel: impl Fn(T::Value) -> T::Value) {
        dispatch!(self, update::<T>(data, kernel));
    }
}
