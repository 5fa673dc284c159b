//! The kernels' contract, one element at a time and with none of their tricks.
//!
//! An element is its bits, in the low end of a `u64`.

use std::cmp::Ordering;
use std::sync::LazyLock;

use halay_core::{DType, Op, bf16, f16};
use halay_kernels::Weights;

pub fn reduce(dtype: DType, op: Op, weights: Weights, own: u64, incoming: u64) -> u64 {
    if !dtype.is_float() {
        let (a, b) = (integer(dtype, own), integer(dtype, incoming));
        let result = match op {
            Op::Product => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            _ => a + b,
        };
        return wrap(dtype, result);
    }
    // f64 has over twice the digits of f32, so rounding its result again is true f32 arithmetic.
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let (a, b) = (float(dtype, own), float(dtype, incoming));
    let ranks = weights.own + weights.incoming;
    let share = |weight: u32| round(f64::from(weight) / f64::from(ranks));
    let result = match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Product => a * b,
        Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
        Op::Average if dtype.size() == 2 => {
            round(share(weights.own) * a) + round(share(weights.incoming) * b)
        }
        Op::Average if ranks == weights.total => round(a + b) / f64::from(ranks),
        _ => a + b,
    };
    from_float(dtype, round(result))
}

pub fn scale(dtype: DType, factor: f64, bits: u64) -> u64 {
    match dtype.is_float() {
        true => from_float(dtype, float(dtype, bits) * factor),
        false if factor == 1.0 => bits,
        false => from_float(dtype, integer(dtype, bits) as f64 * factor),
    }
}

pub fn cast(to: DType, from: DType, bits: u64) -> u64 {
    if from.is_float() {
        return from_float(to, float(from, bits));
    }
    let value = integer(from, bits);
    match to {
        DType::F16 | DType::BF16 => nearest_half(to, value < 0, |bound| {
            // A bound with a fraction is small, and then f64 can settle the comparison.
            value.abs().cmp(&(bound as i128)).then((value.abs() as f64).total_cmp(&bound))
        }),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => (value as f64).to_bits(),
        _ => wrap(to, value),
    }
}

pub fn integer(dtype: DType, bits: u64) -> i128 {
    let (least, greatest) = limits(dtype);
    let value = i128::from(bits);
    if value > greatest { value + 2 * least } else { value }
}

pub fn wrap(dtype: DType, value: i128) -> u64 {
    value as u64 & u64::MAX >> (64 - 8 * dtype.size())
}

pub fn limits(dtype: DType) -> (i128, i128) {
    let values = 1 << (8 * dtype.size());
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => (-values / 2, values / 2 - 1),
        _ => (0, values - 1),
    }
}

pub fn float(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f64_const(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f64_const(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub fn from_float(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 if value.is_nan() => 0x7e00,
        DType::BF16 if value.is_nan() => 0x7fc0,
        DType::F32 if value.is_nan() => 0x7fc0_0000,
        DType::F64 if value.is_nan() => 0x7ff8_0000_0000_0000,
        DType::F16 | DType::BF16 => {
            nearest_half(dtype, value.is_sign_negative(), |bound| value.abs().total_cmp(&bound))
        }
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => value.to_bits(),
        _ => wrap(dtype, (value as i128).clamp(limits(dtype).0, limits(dtype).1)),
    }
}

/// The point halfway from each finite, positive half to the next, in order.
pub fn midpoints(dtype: DType) -> &'static [f64] {
    fn list(dtype: DType) -> Vec<f64> {
        let mut values: Vec<f64> =
            (0..).map(|bits| float(dtype, bits)).take_while(|value| value.is_finite()).collect();
        // For rounding, infinity stands one step past the largest finite value.
        values.push(2.0 * values[values.len() - 1] - values[values.len() - 2]);
        values.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect()
    }
    static F16: LazyLock<Vec<f64>> = LazyLock::new(|| list(DType::F16));
    static BF16: LazyLock<Vec<f64>> = LazyLock::new(|| list(DType::BF16));
    if dtype == DType::F16 { &F16 } else { &BF16 }
}

/// Rounds by searching, given a way to compare the exact magnitude with a bound.
fn nearest_half(dtype: DType, is_negative: bool, compare: impl Fn(f64) -> Ordering) -> u64 {
    let magnitude = match midpoints(dtype).binary_search_by(|&bound| compare(bound).reverse()) {
        Ok(tie) => tie.next_multiple_of(2),
        Err(nearest) => nearest,
    };
    magnitude as u64 | u64::from(is_negative) << 15
}
