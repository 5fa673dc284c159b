//! Patterns for integers, worked out in 64 wrapping bits, of which a type keeps the lowest.

use std::collections::BTreeSet;
use std::{array, iter};

use halay::{DType, Op};

use super::{Plan, Table, burst_limit, scramble, small_input};

/// Sums gather low zero bits and powers tend to 1. A burst ends before fewer values remain.
const MIN_DISTINCT_VALUES: usize = 8;

pub fn plan(dtype: DType, op: Op, _: f64, rank: usize, ranks: usize) -> Plan<u64> {
    let first: Table<u64> = array::from_fn(|phase| {
        let inputs = (0..ranks).map(|rank| input(op, rank, ranks, phase));
        match op {
            Op::Sum => inputs.fold(0, u64::wrapping_add),
            Op::Product => inputs.fold(1, u64::wrapping_mul),
            Op::Min => inputs.fold(u64::MAX, u64::min),
            Op::Max => inputs.fold(0, u64::max),
            _ => inputs.sum::<u64>() / ranks as u64,
        }
    });
    let mask = u64::MAX >> (64 - 8 * dtype.size());
    let results = iter::successors(Some(first), |&last| {
        let next = match op {
            Op::Sum if ranks > 1 => last.map(|x| x.wrapping_mul(ranks as u64)),
            Op::Product if ranks > 1 => last.map(|x| x.wrapping_pow(ranks as u32)),
            _ => return Some(last),
        };
        let all_change = iter::zip(last, next).all(|(old, new)| (old ^ new) & mask != 0);
        let distinct = BTreeSet::from(next.map(|x| x & mask)).len();
        (all_change && distinct >= MIN_DISTINCT_VALUES).then_some(next)
    });
    let bounds = results.take(burst_limit(ranks)).map(|exact| [exact; 2]).collect();
    (array::from_fn(|phase| input(op, rank, ranks, phase)), bounds)
}

fn input(op: Op, rank: usize, ranks: usize, phase: usize) -> u64 {
    let bits = scramble(rank, phase);
    match (op, rank) {
        // The sum is odd, so it lasts longest. No rank's part is zero in the lowest byte.
        (Op::Sum, 0) => bits << 1 | 1,
        (Op::Sum, _) => bits << 2 | 2,
        // The product is 3 or 5 modulo 8, whose powers take longest to reach 1. No part is 1.
        (Op::Product, 0) => bits << 3 | 3,
        (Op::Product, _) => bits << 3 | 7,
        _ => small_input(op, rank, ranks, phase),
    }
}
