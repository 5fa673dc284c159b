//! Conversions for `f16` and `bf16`, as bits.
//!
//! Unlike those of the `half` crate, these vectorise and yield one NaN. Each computes all its
//! cases and then picks one, so that the compiler has no branch to keep.

pub(crate) const F16_INFINITY: u16 = 0x7c00;
pub(crate) const F16_NAN: u16 = 0x7e00;
pub(crate) const BF16_INFINITY: u16 = 0x7f80;
pub(crate) const BF16_NAN: u16 = 0x7fc0;

/// How many more fraction bits `f32` has than `f16`.
const F16_SHIFT: u32 = 13;
/// The difference between the exponent biases of `f32` and `f16`, in `f32`'s exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
const F16_LEAST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
const F16_LEAST_SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;

#[inline(always)]
pub(crate) fn f16_to_f32(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let magnitude = u32::from(half & 0x7fff);
    let subnormal = (magnitude as f32 * F16_LEAST_SUBNORMAL).to_bits();
    let normal = (magnitude << F16_SHIFT) + F16_REBIAS;
    let not_finite = normal | f32::INFINITY.to_bits();
    let finite = if half & F16_INFINITY == 0 { subnormal } else { normal };
    f32::from_bits(sign | if magnitude >= u32::from(F16_INFINITY) { not_finite } else { finite })
}

#[inline(always)]
pub(crate) fn f32_to_f16(value: f32) -> u16 {
    let sign = (value.to_bits() >> 16) & 0x8000;
    let magnitude = value.abs();
    // From 0.5 up, f32 steps by f16's least subnormal, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = shift_to_nearest_even(magnitude.to_bits().wrapping_sub(F16_REBIAS), F16_SHIFT);
    let normal = normal.min(F16_INFINITY.into());
    let number = sign | if magnitude < F16_LEAST_NORMAL { subnormal } else { normal };
    (if value.is_nan() { F16_NAN.into() } else { number }) as u16
}

#[inline(always)]
pub(crate) fn bf16_to_f32(half: u16) -> f32 {
    f32::from_bits(u32::from(half) << 16)
}

#[inline(always)]
pub(crate) fn f32_to_bf16(value: f32) -> u16 {
    let number = shift_to_nearest_even(value.to_bits(), 16);
    (if value.is_nan() { BF16_NAN.into() } else { number }) as u16
}

/// An `f32` that rounds to the same `f16` and `bf16` as `value` does.
///
/// The nearest `f32` would not do: it may be a tie between two halves when `value` is not. This
/// rounds to odd at 14 significant bits, which `f32` holds exactly wherever a half is not zero.
#[inline(always)]
pub(crate) fn f32_for_rounding(value: f64) -> f32 {
    f64::from_bits(round_to_odd(value.to_bits(), f64::MANTISSA_DIGITS - 14)) as f32
}

/// An `f64` that rounds to the same `f16` and `bf16` as `value` does.
#[inline(always)]
pub(crate) fn f64_for_rounding(value: u64) -> f64 {
    let fits = value < 1 << f64::MANTISSA_DIGITS;
    (if fits { value } else { round_to_odd(value, u64::BITS - f64::MANTISSA_DIGITS) }) as f64
}

#[inline(always)]
fn shift_to_nearest_even(bits: u32, dropped: u32) -> u32 {
    let odd = (bits >> dropped) & 1;
    bits.wrapping_add((1 << (dropped - 1)) - 1 + odd) >> dropped
}

/// Clears the lowest `dropped` bits, and sets the next one if any of them was set.
#[inline(always)]
fn round_to_odd(bits: u64, dropped: u32) -> u64 {
    let mask = (1 << dropped) - 1;
    (bits | ((bits & mask) + mask)) & !mask
}
