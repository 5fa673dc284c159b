//! Exact integer averages.
//!
//! Each rank widens its integers to `i64` lanes, the ranks sum the lanes, and each narrows the sums
//! to means. A lane starts with at most 32 bits, so the sum of all ranks has at most 48.

use halay_core::DType;
use halay_core::settings::MAX_RANKS;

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
    assert!((1..=MAX_RANKS).contains(&(ranks as usize)));
    let divisor = Divisor::new(ranks);
    match lanes_per_element(dtype) {
        1 => with_type!([I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32] T = dtype => {
            cpu.map::<i64, T>(out, lanes, move |sum| {
                let magnitude = divisor.divide(sum.wrapping_abs());
                (if sum < 0 { magnitude.wrapping_neg() } else { magnitude }) as T
            })
        }),
        _ => with_type!([I64 i64, U64 u64] T = dtype => {
            cpu.map::<[i64; 2], T>(out, lanes, move |sums| divisor.divide_lanes(sums) as T)
        }),
    }
}

/// The high lane carries the sign.
#[inline(always)]
fn split(value: i128) -> [i64; 2] {
    [(value >> 32) as i64, i64::from(value as u32)]
}

/// Divides by a number of ranks in `f64`, since no CPU has a vector instruction for integers.
#[derive(Clone, Copy)]
struct Divisor {
    ranks: i64,
    reciprocal: f64,
}

impl Divisor {
    /// Adding this rounds a small number to an integer, which the low bits then hold.
    const ROUNDER: f64 = (3u64 << 51) as f64;

    fn new(ranks: u32) -> Self {
        Divisor { ranks: ranks.into(), reciprocal: f64::from(ranks).recip() }
    }

    /// The floor of the quotient, for a `sum` from 0 to 2⁴⁸.
    #[inline(always)]
    fn divide(self, sum: i64) -> i64 {
        let bits = Self::ROUNDER.to_bits() as i64;
        let sum = f64::from_bits(bits.wrapping_add(sum) as u64) - Self::ROUNDER;
        // This is within (ranks - 1) / 2 of a multiple, so the product's error cannot tip it over.
        let centred = sum - (self.ranks - 1) as f64 / 2.0;
        ((centred * self.reciprocal + Self::ROUNDER).to_bits() as i64).wrapping_sub(bits)
    }

    /// The low 64 bits of the quotient, truncated toward zero, by long division of the magnitude.
    #[inline(always)]
    fn divide_lanes(self, [high, low]: [i64; 2]) -> i64 {
        let is_negative = high.wrapping_add(low >> 32) < 0;
        let signed = |value: i64| if is_negative { value.wrapping_neg() } else { value };
        let (high, low) = (signed(high).wrapping_add(signed(low) >> 32), signed(low) & 0xffff_ffff);
        let upper = self.divide(high);
        let rest = high.wrapping_sub(upper.wrapping_mul(self.ranks));
        signed((upper << 32).wrapping_add(self.divide(rest << 32 | low)))
    }
}
