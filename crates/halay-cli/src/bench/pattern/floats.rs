//! Patterns for floating-point types, worked out in `f64`.
//!
//! Inputs are chosen so that the first call is exact where it can be. Otherwise the bounds allow
//! the worst rounding that any order of operations could give.

use std::{array, iter};

use halay::{DType, Op, bf16, f16};

use super::{PERIOD, Plan, Table, burst_limit, scramble, small_input};

/// A burst ends before the relative error allowed passes this.
const MAX_ERROR: f64 = 1.0 / 16.0;
/// Every whole number up to this is exact in the 16-bit types.
const EXACT_IN_16_BITS: usize = 256;

pub fn plan(dtype: DType, op: Op, bound: f64, rank: usize, ranks: usize) -> Plan<f64> {
    let case = Case { format: Format::of(dtype), op, ranks };
    let input = array::from_fn(|phase| case.input(rank, phase));
    if bound > 0.0 {
        return (input, vec![case.quantised_bounds(bound)]);
    }
    let results = iter::successors(Some(case.first_result()), |last| case.next_result(last));
    let bounds = results.take(burst_limit(ranks)).map(|Estimate { values, error }| {
        [-error, error].map(|error| values.map(|x| x + x.abs() * error))
    });
    (input, bounds.collect())
}

struct Format {
    is_16_bit: bool,
    /// The greatest relative error of one operation.
    roundoff: f64,
    /// Where sums start: clear of the subnormals, which are slow, and with room to grow.
    tiny: f64,
    max: f64,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let (roundoff, tiny, max) = match dtype {
            DType::F16 => (-11, -14, f16::MAX.to_f64()),
            DType::BF16 => (-8, -100, bf16::MAX.to_f64()),
            DType::F32 => (-24, -100, f64::from(f32::MAX)),
            // Wider than the type's own, since the reference rounds too.
            _ => (-50, -100, f64::MAX),
        };
        let [roundoff, tiny] = [roundoff, tiny].map(|exponent| 2_f64.powi(exponent));
        Format { is_16_bit: dtype.size() == 2, roundoff, tiny, max }
    }
}

/// The true results, and the relative error that a right answer may have.
struct Estimate {
    values: Table<f64>,
    error: f64,
}

struct Case {
    format: Format,
    op: Op,
    ranks: usize,
}

impl Case {
    fn input(&self, rank: usize, phase: usize) -> f64 {
        let bits = scramble(rank, phase) as usize;
        // The ranks take turns at the parts that only a few can have.
        let turn = (rank + phase) % self.ranks;
        match self.op {
            Op::Sum if self.format.is_16_bit => {
                let parts = self.ranks.min(32);
                let part = if turn < parts { 1 + bits % (EXACT_IN_16_BITS / parts) } else { 0 };
                self.format.tiny * part as f64
            }
            Op::Sum => self.format.tiny * (rank + 1 + phase) as f64,
            // Two factors of four bits give an exact product. A missing -1 shows in the sign.
            Op::Product if turn < 2 => (9 + bits % 7) as f64 / 8.0,
            Op::Product => -1.0,
            op => small_input(op, rank, self.ranks, phase) as f64,
        }
    }

    fn first_result(&self) -> Estimate {
        let values = array::from_fn(|phase| {
            let inputs = (0..self.ranks).map(|rank| self.input(rank, phase));
            match self.op {
                Op::Sum => inputs.sum(),
                Op::Product => inputs.product(),
                Op::Min => inputs.fold(f64::INFINITY, f64::min),
                Op::Max => inputs.fold(0.0, f64::max),
                _ => inputs.sum::<f64>() / self.ranks as f64,
            }
        });
        let roundings = match (self.op, self.format.is_16_bit) {
            (Op::Sum, false) => self.roundings_in_sum(),
            (Op::Average, false) => self.ranks,
            // Means are rounded once for each level of the schedule.
            (Op::Average, true) => self.ranks.min(32),
            _ => 0,
        };
        Estimate { values, error: self.rounded(0.0, roundings) }
    }

    /// A block of the quantisation is longer than the pattern, so it has each rank's greatest input.
    fn quantised_bounds(&self, bound: f64) -> [Table<f64>; 2] {
        let greatest = |rank| (0..PERIOD).map(|phase| self.input(rank, phase)).fold(0.0, f64::max);
        let divisor = if self.op == Op::Average { self.ranks } else { 1 } as f64;
        let slack = bound * (0..self.ranks).map(greatest).sum::<f64>() / divisor;
        let Estimate { values, error } = self.first_result();
        let error = self.rounded(error, 1);
        [-1.0, 1.0].map(|side| values.map(|x| x + side * (slack + (x + slack) * error)))
    }

    /// The result of one more call, if it can still be checked.
    fn next_result(&self, last: &Estimate) -> Option<Estimate> {
        let (values, error, ranks) = (last.values, last.error, self.ranks);
        let (values, error) = match self.op {
            Op::Sum => {
                (values.map(|x| x * ranks as f64), self.rounded(error, self.roundings_in_sum()))
            }
            Op::Product => (
                values.map(|x| x.powi(ranks as i32)),
                self.rounded((1.0 + error).powi(ranks as i32) - 1.0, ranks - 1),
            ),
            Op::Average if !self.format.is_16_bit => (values, self.rounded(error, ranks)),
            _ => return Some(Estimate { values, error }),
        };
        let in_range = values.iter().all(|x| x.abs() * (1.0 + error) < self.format.max);
        (in_range && error <= MAX_ERROR).then_some(Estimate { values, error })
    }

    fn roundings_in_sum(&self) -> usize {
        // Two ranks add small whole numbers, and from then on only double.
        if self.ranks == 2 { 0 } else { self.ranks - 1 }
    }

    fn rounded(&self, error: f64, roundings: usize) -> f64 {
        (1.0 + error) * (1.0 + self.format.roundoff).powi(roundings as i32) - 1.0
    }
}
