//! What each operation does to a pair of elements.

use halay_core::{DType, Op, bf16, f16};

use crate::halves::{BF16_INFINITY, BF16_NAN, F16_INFINITY, F16_NAN};
use crate::isa::Cpu;
use crate::number::{F32_NAN, F64_NAN, Number, with_type};
use crate::operands::{Incoming, Operands};

/// How many ranks' contributions each operand holds, and how many there are in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weights {
    /// The ranks in this rank's operand: at least one.
    pub own: u32,
    /// The ranks in the operand that arrived: at least one.
    pub incoming: u32,
    /// The ranks in the whole reduction.
    pub total: u32,
}

impl Weights {
    fn combined(self) -> u32 {
        self.own + self.incoming
    }
}

const CACHE_LINE_BYTES: usize = 64;
/// The least output that repays a separate call for the elements before its first cache line.
const ALIGN_FROM_BYTES: usize = 4096;

#[inline]
pub(crate) fn reduce(cpu: Cpu, dtype: DType, op: Op, weights: Weights, operands: Operands<&[u8]>) {
    aligned(dtype, operands, |part| apply(cpu, dtype, op, weights, part));
}

/// Only what gradients use is compiled a second time, to do both in one pass.
pub(crate) fn reduce_and_echo(
    cpu: Cpu,
    dtype: DType,
    op: Op,
    weights: Weights,
    operands: Operands<&mut [u8]>,
) {
    aligned(dtype, operands, |part| match op {
        Op::Sum => sum(cpu, dtype, part),
        Op::Average => average(cpu, dtype, weights, part),
        _ => {
            let Operands { out, own, incoming } = part;
            apply(cpu, dtype, op, weights, Operands { out, own, incoming });
            incoming.copy_from_slice(out);
        }
    });
}

/// Allocators align to 16 bytes, which would have wide stores straddle cache lines.
#[inline(always)]
fn aligned<I: Incoming>(dtype: DType, mut operands: Operands<I>, work: impl Fn(Operands<I>)) {
    let head_bytes = operands.out.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES;
    if operands.out.len() >= ALIGN_FROM_BYTES && head_bytes.is_multiple_of(dtype.size()) {
        let head;
        (head, operands) = operands.split_at(head_bytes);
        work(head);
    }
    work(operands);
}

fn apply(cpu: Cpu, dtype: DType, op: Op, weights: Weights, operands: Operands<&[u8]>) {
    match op {
        Op::Sum => sum(cpu, dtype, operands),
        Op::Product => product(cpu, dtype, operands),
        Op::Min => extreme::<false>(cpu, dtype, operands),
        Op::Max => extreme::<true>(cpu, dtype, operands),
        Op::Average => average(cpu, dtype, weights, operands),
        Op::BitAnd => operands.combine::<u8>(cpu, |a, b| a & b),
        Op::BitOr => operands.combine::<u8>(cpu, |a, b| a | b),
        Op::BitXor => operands.combine::<u8>(cpu, |a, b| a ^ b),
        _ => unreachable!("no kernel for this operation"),
    }
}

macro_rules! arithmetic {
    ($name:ident, $operator:tt, $wrapping:ident) => {
        #[inline]
        fn $name(cpu: Cpu, dtype: DType, operands: Operands<impl Incoming>) {
            match dtype {
                DType::F16 => operands.combine::<f16>(cpu, |a, b| a $operator b),
                DType::BF16 => operands.combine::<bf16>(cpu, |a, b| a $operator b),
                DType::F32 => operands.combine::<f32>(cpu, |a, b| a $operator b),
                DType::F64 => operands.combine::<f64>(cpu, |a, b| a $operator b),
                _ => with_type!(integer T = dtype => operands.combine::<T>(cpu, T::$wrapping)),
            }
        }
    };
}
arithmetic!(sum, +, wrapping_add);
arithmetic!(product, *, wrapping_mul);

/// The maximum if `GREATEST`, else the minimum.
fn extreme<const GREATEST: bool>(cpu: Cpu, dtype: DType, operands: Operands<impl Incoming>) {
    // Floats are compared as signed integers, which puts -0 below +0 and spares halves their
    // conversions. That order is right unless both are negative, when it is reversed.
    macro_rules! by_bits {
        ($bits:ty, $infinity:expr, $nan:expr) => {
            operands.combine::<$bits>(cpu, |a, b| {
                let is_nan = (a & <$bits>::MAX).max(b & <$bits>::MAX) > $infinity as $bits;
                let number = if (a & b < 0) == GREATEST { a.min(b) } else { a.max(b) };
                if is_nan { $nan as $bits } else { number }
            })
        };
    }
    match dtype {
        DType::F16 => by_bits!(i16, F16_INFINITY, F16_NAN),
        DType::BF16 => by_bits!(i16, BF16_INFINITY, BF16_NAN),
        DType::F32 => by_bits!(i32, f32::INFINITY.to_bits(), F32_NAN),
        DType::F64 => by_bits!(i64, f64::INFINITY.to_bits(), F64_NAN),
        _ => with_type!(integer T = dtype => {
            operands.combine::<T>(cpu, |a, b| if GREATEST { a.max(b) } else { a.min(b) })
        }),
    }
}

#[inline]
fn average(cpu: Cpu, dtype: DType, weights: Weights, operands: Operands<impl Incoming>) {
    macro_rules! sum_and_divide {
        ($float:ty) => {{
            let total = weights.total as $float;
            if weights.total.is_power_of_two() {
                // The reciprocal is exact, so multiplying gives the same bits, sooner.
                let reciprocal = 1.0 / total;
                operands.combine::<$float>(cpu, move |a, b| (a + b) * reciprocal);
            } else {
                operands.combine::<$float>(cpu, move |a, b| (a + b) / total);
            }
        }};
    }
    let holds_every_rank = weights.combined() == weights.total;
    match dtype {
        DType::F16 => running_mean::<f16>(cpu, weights, operands),
        DType::BF16 => running_mean::<bf16>(cpu, weights, operands),
        DType::F32 if holds_every_rank => sum_and_divide!(f32),
        DType::F64 if holds_every_rank => sum_and_divide!(f64),
        _ => sum(cpu, dtype, operands),
    }
}

fn running_mean<T: Number<Value = f32>>(
    cpu: Cpu,
    weights: Weights,
    operands: Operands<impl Incoming>,
) {
    // Neither share is derived from the other, so that swapping the operands changes no bit.
    let own_share = weights.own as f32 / weights.combined() as f32;
    let incoming_share = weights.incoming as f32 / weights.combined() as f32;
    operands.combine::<T>(cpu, move |own, incoming| own_share * own + incoming_share * incoming);
}
