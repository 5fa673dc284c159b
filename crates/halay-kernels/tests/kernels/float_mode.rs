//! The caller's floating-point mode changes no result, and is left as it was.

#![allow(unsafe_code)]

use std::hint::black_box;

use halay_core::{DType, Op};
use halay_kernels::Kernels;

use crate::samples::{self, Buffer};
use crate::{reduce, threads};

crate::tests![on_the_callers_thread, on_threads_that_inherit_it];

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

fn on_the_callers_thread(kernels: &Kernels) {
    for dtype in FLOATS {
        let (a, b) = samples::edge_pairs(dtype);
        let (own, incoming) = (Buffer::new(dtype, &a, 0), Buffer::new(dtype, &b, 0));
        for (_, op, weights) in reduce::reductions(dtype) {
            same_in_every_mode(own.bytes(), |out| {
                kernels.reduce(dtype, op, weights, out, None, incoming.bytes());
            });
        }
        for factor in [0.5, 0.3, 1e30, f64::from(f32::from_bits(1 << 16))] {
            same_in_every_mode(own.bytes(), |data| kernels.scale(dtype, factor, data));
        }
        for to in FLOATS {
            same_in_every_mode(&vec![0; a.len() * to.size()], |out| {
                kernels.cast(to, out, dtype, own.bytes());
            });
        }
    }
}

fn on_threads_that_inherit_it(kernels: &Kernels) {
    let dtype = DType::F32;
    let input = Buffer::new(dtype, &samples::mixed(dtype, threads::large_count(dtype), 1), 0);
    same_in_every_mode(input.bytes(), |out| {
        // A new pool each time, so that its threads start in the mode under test.
        let kernels = threads::with_threads(kernels);
        kernels.reduce(dtype, Op::Average, reduce::WEIGHTS[2], out, None, input.bytes());
    });
}

fn same_in_every_mode(initial: &[u8], kernel: impl Fn(&mut [u8])) {
    let mut expected = initial.to_vec();
    kernel(&mut expected);
    let default_probe = probe();
    for mode in register::UNUSUAL_MODES {
        let mut actual = initial.to_vec();
        let default = register::swap(mode);
        let mode_took_effect = probe() != default_probe;
        kernel(black_box(&mut actual));
        let left_as = register::swap(default);
        assert!(mode_took_effect, "mode {mode:#x} does nothing");
        assert_eq!(left_as, mode, "the caller's mode was not restored");
        assert!(actual == expected, "mode {mode:#x} changed the result");
    }
}

/// Results that flushing and rounding change.
fn probe() -> [u32; 3] {
    let products = black_box([(f32::MIN_POSITIVE, 0.5), (f32::from_bits(1), 1e30), (0.1, 0.1)]);
    black_box(products.map(|(a, b)| (a * b).to_bits()))
}

#[cfg(target_arch = "x86_64")]
mod register {
    /// Flush to zero, denormals are zero, round toward zero, and all three.
    pub const UNUSUAL_MODES: [u32; 4] = [0x9f80, 0x1fc0, 0x7f80, 0xffc0];

    /// Sets MXCSR, and returns its old value without the status flags.
    pub fn swap(mode: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: touches only the two integers, and no mode here unmasks an exception.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &mode)
        };
        old & !0x3f
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    /// Flush to zero, round toward zero, and both.
    pub const UNUSUAL_MODES: [u64; 3] = [1 << 24, 3 << 22, 7 << 22];

    /// Sets FPCR, and returns its old value.
    pub fn swap(mode: u64) -> u64 {
        let old;
        // SAFETY: touches no memory, and no mode here enables a trap.
        unsafe { std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) mode) };
        old
    }
}
