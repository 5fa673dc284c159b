use halay_core::{DType, Op};
use halay_kernels::{Kernels, Weights};
use proptest::prelude::*;

use crate::reference;
use crate::samples::{self, Buffer, LENGTHS, OFFSETS};

crate::tests![
    every_pair_of_edge_values,
    any_length_at_any_address,
    every_half_value,
    the_mean_of_equal_halves_is_that_half,
    random_cases,
    a_refill_moves_both_ways,
];

/// A step on the way, then last steps over a power of two and over other counts.
pub const WEIGHTS: [Weights; 4] = [
    Weights { own: 2, incoming: 3, total: 8 },
    Weights { own: 1, incoming: 1, total: 2 },
    Weights { own: 1, incoming: 2, total: 3 },
    Weights { own: 48, incoming: 1, total: 49 },
];

/// Checks a reduction in place, out of place, with its operands swapped, and with an echo.
pub fn check(
    kernels: &Kernels,
    (dtype, op, weights): (DType, Op, Weights),
    (a, b): (&[u64], &[u64]),
    offset: usize,
) {
    let expected: Vec<u64> =
        a.iter().zip(b).map(|(&a, &b)| reference::reduce(dtype, op, weights, a, b)).collect();
    let case = |how| move |index: usize| (how, dtype, op, weights, a[index], b[index]);
    let (mut own, incoming) = (Buffer::new(dtype, a, offset), Buffer::new(dtype, b, 3 * offset));

    let mut out = Buffer::output(dtype, a.len(), 2 * offset);
    kernels.reduce(dtype, op, weights, out.bytes_mut(), Some(own.bytes()), incoming.bytes());
    out.assert_holds(&expected, case("out of place"));

    let mut out = Buffer::output(dtype, a.len(), offset);
    let swapped = Weights { own: weights.incoming, incoming: weights.own, ..weights };
    kernels.reduce(dtype, op, swapped, out.bytes_mut(), Some(incoming.bytes()), own.bytes());
    out.assert_holds(&expected, case("swapped"));

    for (first, own) in [(a, None), (b, Some(own.bytes()))] {
        let (mut out, mut echo) = (Buffer::new(dtype, first, offset), Buffer::new(dtype, b, 0));
        kernels.reduce_and_echo(dtype, op, weights, out.bytes_mut(), own, echo.bytes_mut());
        out.assert_holds(&expected, case("echoed"));
        echo.assert_holds(&expected, case("the echo"));
    }

    kernels.reduce(dtype, op, weights, own.bytes_mut(), None, incoming.bytes());
    own.assert_holds(&expected, case("in place"));
}

/// Every way to reduce `dtype`.
pub fn reductions(dtype: DType) -> impl Iterator<Item = (DType, Op, Weights)> {
    let averages = WEIGHTS[1..].iter().map(move |&weights| (dtype, Op::Average, weights));
    Op::ELEMENTWISE.iter().map(move |&op| (dtype, op, WEIGHTS[0])).chain(averages)
}

fn every_pair_of_edge_values(kernels: &Kernels) {
    for &dtype in DType::ALL {
        let (a, b) = samples::edge_pairs(dtype);
        for reduction in reductions(dtype) {
            check(kernels, reduction, (&a, &b), 0);
            // Alone, a pair takes the path of a loop's last few elements.
            for pair in a.chunks(1).zip(b.chunks(1)) {
                check(kernels, reduction, pair, 0);
            }
        }
    }
}

fn any_length_at_any_address(kernels: &Kernels) {
    for &dtype in DType::ALL {
        for &count in LENGTHS {
            let (a, b) = (samples::mixed(dtype, count, 1), samples::mixed(dtype, count, 2));
            for reduction in reductions(dtype) {
                OFFSETS.iter().for_each(|&offset| check(kernels, reduction, (&a, &b), offset));
            }
        }
    }
}

fn a_refill_moves_both_ways(kernels: &Kernels) {
    for &count in LENGTHS {
        let [arrived, next] =
            [1, 2].map(|seed| Vec::from_iter((0..count).map(|at| (at % 251 + seed) as u8)));
        let (mut out, mut slot) = (vec![0; count], arrived.clone());
        kernels.copy_and_refill(&mut out, &mut slot, &next);
        assert!((out, slot) == (arrived, next), "{count} bytes");
    }
}

fn every_half_value(kernels: &Kernels) {
    let halves = samples::every_half();
    for dtype in [DType::F16, DType::BF16] {
        let others = samples::mixed(dtype, halves.len(), 3);
        reductions(dtype).for_each(|reduction| check(kernels, reduction, (&halves, &others), 0));
    }
}

fn the_mean_of_equal_halves_is_that_half(kernels: &Kernels) {
    for dtype in [DType::F16, DType::BF16] {
        let mut halves = samples::every_half();
        halves.retain(|&bits| !reference::float(dtype, bits).is_nan());
        let input = Buffer::new(dtype, &halves, 0);
        for (own, incoming) in [(1, 1), (1, 2), (3, 4), (6, 1), (127, 128), (1, 65_535)] {
            let weights = Weights { own, incoming, total: 65_536 };
            let mut out = Buffer::new(dtype, &halves, 0);
            kernels.reduce(dtype, Op::Average, weights, out.bytes_mut(), None, input.bytes());
            out.assert_holds(&halves, |_| (dtype, weights));
        }
    }
}

fn random_cases(kernels: &Kernels) {
    let weights = (1..300u32, 1..300u32, 0..2u32).prop_map(|(own, incoming, others)| Weights {
        own,
        incoming,
        total: own + incoming + others,
    });
    let reduction = (samples::any_dtype(), prop::sample::select(Op::ELEMENTWISE), weights);
    let cases = (reduction, 0..2000usize, 0..64usize, any::<u64>());
    samples::for_all(cases, |(reduction @ (dtype, ..), count, offset, seed)| {
        let (a, b) = (samples::mixed(dtype, count, seed), samples::mixed(dtype, count, !seed));
        check(kernels, reduction, (&a, &b), offset);
    });
}
