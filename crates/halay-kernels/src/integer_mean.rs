//! Exact integer averages.
//!
//! Each rank widens its integers to `i64` lanes, the ranks sum the lanes, and each narrows the sums
//! to means. A lane starts with at most 32 bits, so it has room for the sum of 2³¹ ranks.

use halay_core::DType;

use crate::isa::Cpu;
use crate::number::with_type;

/// The `i64` lanes that an integer is widened to: one up to 32 bits, and for 64 bits two, which
/// hold its high and its low 32 bits.
pub const fn lanes_per_element(dtype: DType) -> usize {
    dtype.size().div_ceil(4)
}

pub(crate) fn widen(cpu: Cpu, dtype: DType, lanes: &mut [u8], input: &[u8]) {
    match lanes_per_element(dtype) {
        1 => with_type!([I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32] T = dtype => {
            cpu.map::<T, i64>(lanes, input, i64::from)
        }),
        _ => with_type!([I64 i64, U64 u64] T = dtype => {
            cpu.map::<T, [i64; 2]>(lanes, input, |value| split(value.into()))
        }),
    }
}

pub(crate) fn narrow_mean(cpu: Cpu, dtype: DType, ranks: u32, out: &mut [u8], lanes: &[u8]) {
    assert!(ranks > 0);
    match lanes_per_element(dtype) {
        1 => with_type!([I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32] T = dtype => {
            cpu.map::<i64, T>(out, lanes, move |sum| (sum / i64::from(ranks)) as T)
        }),
        _ => with_type!([I64 i64, U64 u64] T = dtype => {
            cpu.map::<[i64; 2], T>(out, lanes, move |sums| (join(sums) / i128::from(ranks)) as T)
        }),
    }
}

/// The high lane carries the sign.
#[inline(always)]
fn split(value: i128) -> [i64; 2] {
    [(value >> 32) as i64, i64::from(value as u32)]
}

#[inline(always)]
fn join([high, low]: [i64; 2]) -> i128 {
    (i128::from(high) << 32) + i128::from(low)
}
