//! Data whose reduction is known, worked out without the library.
//!
//! After one call in place every rank holds the same values, so each further sum multiplies them by
//! the rank count and each further product raises them to it. A pattern follows those results for
//! as long as the type can tell one call's from the next, which sets the length of a burst. A
//! second minimum, maximum or average changes nothing, so there only the first call shows.

mod floats;
mod integers;
#[cfg(test)]
mod tests;

use std::array;

use halay::{DType, Element, Op, Reduction, bf16, f16};
use halay_core::quantisation::Format;

/// Values repeat after this many elements. It is prime, so a misplaced chunk lands out of phase.
const PERIOD: usize = 61;

type Table<T> = [T; PERIOD];

/// One rank's input, and what every element may be after each call.
pub struct Pattern<T> {
    input: Table<T>,
    /// The least and the greatest right values, after no call, one call, and so on.
    bounds: Vec<[Table<T>; 2]>,
    ranks: usize,
}

impl<T: Number> Pattern<T> {
    pub fn new(reduction: impl Into<Reduction>, rank: usize, ranks: usize) -> Self {
        let reduction = reduction.into();
        let bound = Format::of(reduction.compression, usize::MAX).error_bound();
        let plan = T::plan(reduction.wire_type(T::DTYPE), reduction.op, bound, rank, ranks);
        Pattern::planned(plan, ranks)
    }

    fn planned((input, results): Plan<T>, ranks: usize) -> Self {
        Pattern { input, bounds: [vec![[input; 2]], results].concat(), ranks }
    }

    /// Data that is only moved. It holds no zero, and different marks give different data.
    pub fn marked(mark: usize) -> Self
    where
        T: From<u8>,
    {
        let input = array::from_fn(|phase| T::from(1 + (scramble(mark, phase) % 255) as u8));
        Pattern { input, bounds: vec![[input; 2]], ranks: 1 }
    }

    /// The longest burst for any type and operation.
    pub fn burst_limit(&self) -> usize {
        burst_limit(self.ranks)
    }

    /// The most calls in place that can be checked.
    pub fn max_calls(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Writes the input. Buffers with different `offset`s hold different values.
    pub fn fill(&self, data: &mut [T], offset: usize) {
        let input = rotated(self.input, offset);
        for chunk in data.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&input[..chunk.len()]);
        }
    }

    /// How many elements differ from what `calls` calls in place make of the input.
    pub fn count_wrong(&self, data: &[T], offset: usize, calls: usize) -> u64 {
        let [least, greatest] = self.bounds[calls].map(|table| rotated(table, offset));
        let right = data.chunks(PERIOD).map(|chunk| {
            let bounded = chunk.iter().zip(least.iter().zip(&greatest));
            // NaN fails both tests. Without branches, the loop is vectorised.
            let right: u32 =
                bounded.map(|(x, (low, high))| u32::from((low <= x) & (x <= high))).sum();
            u64::from(right)
        });
        data.len() as u64 - right.sum::<u64>()
    }
}

impl Pattern<f32> {
    /// For named calls, whose error feedback can triple the error of each.
    pub fn named(reduction: Reduction, rank: usize, ranks: usize) -> Self {
        let bound = 3.0 * Format::of(reduction.compression, usize::MAX).error_bound();
        let plan = f32::plan(reduction.wire_type(DType::F32), reduction.op, bound, rank, ranks);
        Pattern::planned(plan, ranks)
    }
}

/// An element type that patterns can be made of.
pub trait Number: Element + Default + PartialOrd {
    /// A rank's input, and the bounds after one call or more, within the range and precision of
    /// `wire`. Quantisation may add an error of `bound` times the greatest values.
    fn plan(wire: DType, op: Op, bound: f64, rank: usize, ranks: usize) -> Plan<Self>;
}

type Plan<T> = (Table<T>, Vec<[Table<T>; 2]>);

fn converted<A, B>((input, bounds): Plan<A>, convert: fn(A) -> B) -> Plan<B> {
    let table = |table: Table<A>| table.map(convert);
    (table(input), bounds.into_iter().map(|pair| pair.map(table)).collect())
}

macro_rules! numbers {
    ($($type:ty => $plan:path, $convert:expr;)*) => {$(
        impl Number for $type {
            fn plan(wire: DType, op: Op, bound: f64, rank: usize, ranks: usize) -> Plan<Self> {
                converted($plan(wire, op, bound, rank, ranks), $convert)
            }
        }
    )*};
}

numbers! {
    f16 => floats::plan, f16::from_f64;
    bf16 => floats::plan, bf16::from_f64;
    f32 => floats::plan, |x| x as f32;
    f64 => floats::plan, |x| x;
    i8 => integers::plan, |x| x as i8;
    u8 => integers::plan, |x| x as u8;
    i16 => integers::plan, |x| x as i16;
    u16 => integers::plan, |x| x as u16;
    i32 => integers::plan, |x| x as i32;
    u32 => integers::plan, |x| x as u32;
    i64 => integers::plan, |x| x as i64;
    u64 => integers::plan, |x| x;
}

/// The calls in which a sum grows by at most 2^200.
pub fn burst_limit(ranks: usize) -> usize {
    200 / ranks.next_power_of_two().ilog2().max(1) as usize
}

/// Input for a minimum, maximum or average: a number from 1 to 127, which every type holds.
fn small_input(op: Op, rank: usize, ranks: usize, phase: usize) -> u64 {
    let base = phase as u64;
    let wins = scramble(ranks, phase) % ranks as u64 == rank as u64;
    let margin = if wins { 0 } else { 1 + scramble(rank, phase) % 20 };
    match op {
        Op::Min => 40 + base + margin,
        Op::Max => 40 + base - margin,
        // Two camps, so that no rank starts near the mean.
        _ => 1 + base + 60 * (rank as u64 % 2) + scramble(rank, phase) % 7,
    }
}

/// Bits that look unrelated for different arguments.
fn scramble(rank: usize, phase: usize) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = (rank * PERIOD + phase + 1) as u64;
    (0..3).fold(seed, |bits, _| (bits ^ bits >> 29).wrapping_mul(GOLDEN_RATIO)) >> 1
}

fn rotated<T: Copy>(table: Table<T>, offset: usize) -> Table<T> {
    array::from_fn(|phase| table[(phase + offset) % PERIOD])
}
