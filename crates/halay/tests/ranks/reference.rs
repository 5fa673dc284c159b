//! Inputs for every type and operation, and their results worked out the plain way.

use std::fmt::Debug;

use halay::{Element, Op, bf16, f16};

pub trait Number: Element + PartialEq + Debug {
    /// An input whose result under `op` does not depend on the order of combining.
    fn input(op: Op, random: u64) -> Self;
    fn is_result(self, op: Op, inputs: &[Self]) -> bool;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn input(op: Op, random: u64) -> Self {
                // Even factors would soon wrap a product to zero.
                random as Self | (op == Op::Product) as Self
            }

            fn is_result(self, op: Op, inputs: &[Self]) -> bool {
                let each = inputs.iter().copied();
                self == match op {
                    Op::Sum => each.fold(0, Self::wrapping_add),
                    Op::Product => each.fold(1, Self::wrapping_mul),
                    Op::Min => each.min().unwrap(),
                    Op::Max => each.max().unwrap(),
                    _ => (each.map(i128::from).sum::<i128>() / inputs.len() as i128) as Self,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $narrow:expr, $hop_error:expr;)*) => {$(
        impl Number for $type {
            fn input(op: Op, random: u64) -> Self {
                let factors = [1.0, -1.0, 2.0, -2.0, 0.5];
                $narrow(if op == Op::Product { factors[random as usize % 5] } else { (random % 17) as f64 - 8.0 })
            }

            fn is_result(self, op: Op, inputs: &[Self]) -> bool {
                let (each, ranks) = (inputs.iter().map(|&input| f64::from(input)), inputs.len() as f64);
                let (exact, slack) = match op {
                    Op::Sum => (each.sum(), 0.0),
                    Op::Product => (each.product(), 0.0),
                    Op::Min => (each.fold(f64::INFINITY, f64::min), 0.0),
                    Op::Max => (each.fold(f64::NEG_INFINITY, f64::max), 0.0),
                    _ => (each.sum::<f64>() / ranks, ranks * $hop_error),
                };
                (f64::from(self) - f64::from($narrow(exact))).abs() <= slack
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);
// A running mean below 8 is off by at most half a unit in its last place at each hop.
floats! {
    f16: f16::from_f64, 0.5f64.powi(9);
    bf16: bf16::from_f64, 0.5f64.powi(6);
    f32: |value| value as f32, 0.0;
    f64: |value: f64| value, 0.0;
}

/// Each rank's input repeats with a prime period, so that a long result is quick to check and a
/// misplaced chunk still shows.
pub struct Case<T> {
    op: Op,
    periods: Vec<Vec<T>>,
}

const PERIOD: usize = 509;

impl<T: Number> Case<T> {
    pub fn new(op: Op, size: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(op as u64);
        let period = |_| (0..PERIOD).map(|_| T::input(op, random.u64(..))).collect();
        Case { op, periods: (0..size).map(period).collect() }
    }

    pub fn input(&self, rank: usize, length: usize) -> Vec<T> {
        let mut input = self.periods[rank].repeat(length.div_ceil(PERIOD));
        input.truncate(length);
        input
    }

    pub fn check(&self, result: &[T], context: impl Debug) {
        let bytes = bytemuck::cast_slice::<T, u8>;
        for (index, period) in result.chunks(PERIOD).enumerate() {
            // A half-precision mean may round otherwise in another block.
            if index > 0 && bytes(period) == bytes(&result[(index - 1) * PERIOD..][..period.len()])
            {
                continue;
            }
            for (at, element) in period.iter().enumerate() {
                let inputs: Vec<_> = self.periods.iter().map(|period| period[at]).collect();
                let right = element.is_result(self.op, &inputs);
                assert!(
                    right,
                    "{context:?}: {element:?} at {} from {inputs:?}",
                    index * PERIOD + at
                );
            }
        }
    }
}

/// A quick digest, by which ranks compare their bytes without the library's help.
pub fn digest<T: Element>(previous: u64, elements: &[T]) -> u64 {
    let (words, rest) = bytemuck::cast_slice::<T, u8>(elements).as_chunks();
    let words = words
        .iter()
        .map(|&word| u64::from_le_bytes(word))
        .chain(rest.iter().map(|&byte| byte.into()));
    words.fold(previous, |digest, word| {
        (digest.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}
