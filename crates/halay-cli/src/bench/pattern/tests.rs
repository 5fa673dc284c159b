//! Runs each pattern through a plain reduction in the type's own arithmetic.

use std::ops::{Add, Mul};

use halay::DType;

use super::*;

const COUNT: usize = 2 * PERIOD + 3;
const OFFSET: usize = 5;

trait Arithmetic: Number {
    const ADD: fn(Self, Self) -> Self;
    const MULTIPLY: fn(Self, Self) -> Self;
    fn mean(values: &[Self]) -> Self;
    fn with_bit_flipped(self, bit: usize) -> Self;
}

macro_rules! arithmetic {
    ($add:ident, $multiply:ident, $widen:expr, $narrow:expr; $($type:ty),*) => {$(
        impl Arithmetic for $type {
            const ADD: fn(Self, Self) -> Self = Self::$add;
            const MULTIPLY: fn(Self, Self) -> Self = Self::$multiply;

            fn mean(values: &[Self]) -> Self {
                $narrow(values.iter().copied().map($widen).sum::<f64>() / values.len() as f64)
            }

            fn with_bit_flipped(self, bit: usize) -> Self {
                let mut bytes = self.to_le_bytes();
                bytes[bit / 8] ^= 1 << (bit % 8);
                Self::from_le_bytes(bytes)
            }
        }
    )*};
}

arithmetic!(add, mul, Self::to_f64, Self::from_f64; f16, bf16);
arithmetic!(add, mul, f64::from, |x| x as Self; f32, f64);
arithmetic!(wrapping_add, wrapping_mul, |x| x as f64, |x| x as Self;
    i8, u8, i16, u16, i32, u32, i64, u64);

fn reduce<T: Arithmetic>(op: Op, buffers: &[Vec<T>]) -> Vec<T> {
    let combine = match op {
        Op::Sum => T::ADD,
        Op::Product => T::MULTIPLY,
        Op::Min => |a, b| if b < a { b } else { a },
        _ => |a, b| if b > a { b } else { a },
    };
    let element = |index: usize| {
        let values: Vec<T> = buffers.iter().map(|buffer| buffer[index]).collect();
        if op == Op::Average {
            T::mean(&values)
        } else {
            values.into_iter().reduce(combine).unwrap()
        }
    };
    (0..COUNT).map(element).collect()
}

fn inputs<T: Number>(op: Op, ranks: usize) -> Vec<Vec<T>> {
    let input = |rank| {
        let mut data = vec![T::default(); COUNT];
        Pattern::new(op, rank, ranks).fill(&mut data, OFFSET);
        data
    };
    (0..ranks).map(input).collect()
}

fn follow<T: Arithmetic>(op: Op, ranks: usize) {
    let case = format!("{} {op} on {ranks} ranks", T::DTYPE);
    let pattern = Pattern::<T>::new(op, 0, ranks);
    let wrong = |data: &[T], calls| pattern.count_wrong(data, OFFSET, calls) as usize;
    let accumulates = matches!(op, Op::Sum | Op::Product);

    let mut buffers = inputs::<T>(op, ranks);
    assert_eq!(wrong(&buffers[0], 0), 0, "{case}");
    assert!(wrong(&buffers[0], 1) > COUNT / 4, "{case}: no call at all passes");
    if accumulates {
        assert!(wrong(&reduce(op, &buffers[1..]), 1) > 0, "{case}: a rank may be left out");
    }
    for calls in 1..=pattern.max_calls() {
        let case = format!("{case}, call {calls}");
        let mut result = reduce(op, &buffers);
        assert_eq!(wrong(&result, calls), 0, "{case}");
        assert_eq!(wrong(&[T::default(); COUNT], calls), COUNT, "{case}: zeros pass");
        assert!(wrong(&result[1..], calls) > 0, "{case}: misplaced data passes");
        if accumulates && calls > 1 {
            assert_eq!(wrong(&buffers[0], calls), COUNT, "{case}: a skipped call passes");
        }
        buffers.fill(result.clone());

        // The lowest bit, or where rounding is allowed for, one of the exponent's.
        let [least, greatest] = &pattern.bounds[calls];
        let bit = if least == greatest { 0 } else { 8 * size_of::<T>() - 3 };
        result[COUNT - 1] = result[COUNT - 1].with_bit_flipped(bit);
        assert_eq!(wrong(&result, calls), 1, "{case}: a corrupt element passes");
    }
}

#[test]
fn right_results_pass_and_wrong_ones_do_not() {
    for &dtype in DType::ALL {
        for &op in Op::ELEMENTWISE {
            for ranks in [2, 3, 5, 8, 17, 64] {
                halay_core::with_element!(dtype, T => follow::<T>(op, ranks));
            }
        }
    }
}

#[test]
fn bytes_and_halves_can_be_checked_on_more_ranks_than_they_can_count() {
    for op in [Op::Sum, Op::Product] {
        for ranks in [256, 257] {
            follow::<u8>(op, ranks);
            follow::<bf16>(op, ranks);
        }
    }
}

#[test]
fn f32_sums_run_in_the_same_bursts_as_the_peers() {
    for (ranks, calls) in [(1, 200), (2, 200), (3, 100), (8, 66), (4096, 16)] {
        assert_eq!(Pattern::<f32>::new(Op::Sum, 0, ranks).max_calls(), calls);
    }
}

#[test]
fn nan_is_wrong() {
    assert_eq!(Pattern::<f32>::new(Op::Sum, 0, 3).count_wrong(&[f32::NAN], 0, 1), 1);
}

#[test]
fn a_quantised_sum_may_err_by_its_bound_and_no_more() {
    let how = halay::Reduction::new(Op::Sum).compress(halay::Compression::Int8);
    let patterns = [0, 1].map(|rank| Pattern::<f32>::new(how, rank, 2));
    let sums: Table<f32> =
        array::from_fn(|phase| patterns[0].input[phase] + patterns[1].input[phase]);
    let bound = sums[PERIOD - 1] / 120.0;
    for (error, wrong) in [(0.99, 0), (-0.99, 0), (1.01, 61), (-1.01, 61)] {
        assert_eq!(patterns[0].count_wrong(&sums.map(|sum| sum + error * bound), 0, 1), wrong);
    }
}
