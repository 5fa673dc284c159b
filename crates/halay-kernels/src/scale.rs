//! Multiplication by a constant.

use halay_core::{DType, bf16, f16};

use crate::halves::f32_for_rounding;
use crate::isa::Cpu;
use crate::number::{Number, with_type};

pub(crate) fn scale(cpu: Cpu, dtype: DType, factor: f64, data: &mut [u8]) {
    match dtype {
        DType::F16 => scale_half::<f16>(cpu, factor, data),
        DType::BF16 => scale_half::<bf16>(cpu, factor, data),
        DType::F32 => match exactly_f32(factor) {
            // The product would be exact in f64, so f32 alone gives the same bits.
            Some(factor) => cpu.update::<f32>(data, move |value| value * factor),
            None => cpu.update::<f32>(data, move |value| (f64::from(value) * factor) as f32),
        },
        DType::F64 => cpu.update::<f64>(data, move |value| value * factor),
        // A trip through f64 would cost 64-bit integers their low bits.
        _ if factor == 1.0 => {}
        _ => with_type!(integer T = dtype => {
            cpu.update::<T>(data, move |value| (value as f64 * factor) as T)
        }),
    }
}

fn scale_half<T: Number<Value = f32>>(cpu: Cpu, factor: f64, data: &mut [u8]) {
    // A factor as short as a bf16, such as a power of two, leaves f32 nothing to round.
    match exactly_f32(factor).filter(|factor| factor.to_bits().trailing_zeros() >= 16) {
        Some(factor) => cpu.update::<T>(data, move |value| value * factor),
        None => cpu.update::<T>(data, move |value| f32_for_rounding(f64::from(value) * factor)),
    }
}

fn exactly_f32(value: f64) -> Option<f32> {
    Some(value as f32).filter(|&narrow| f64::from(narrow) == value)
}
