use halay_core::DType;
use halay_kernels::Kernels;
use proptest::prelude::*;

use crate::reference;
use crate::samples::{self, Buffer, LENGTHS, OFFSETS};

crate::tests![
    edge_values_between_every_pair_of_types,
    any_length_at_any_address,
    every_half_value_to_every_type,
    either_side_of_every_tie_between_halves,
    random_cases,
];

pub fn check(kernels: &Kernels, to: DType, from: DType, input: &[u64], offset: usize) {
    let expected: Vec<u64> = input.iter().map(|&bits| reference::cast(to, from, bits)).collect();
    let mut out = Buffer::output(to, input.len(), offset);
    kernels.cast(to, out.bytes_mut(), from, Buffer::new(from, input, 3 * offset).bytes());
    out.assert_holds(&expected, |index| (to, from, input[index]));
}

fn edge_values_between_every_pair_of_types(kernels: &Kernels) {
    for &from in DType::ALL {
        let edges = samples::edges(from);
        for &to in DType::ALL {
            check(kernels, to, from, &edges.repeat(15), 0);
            edges.chunks(1).for_each(|edge| check(kernels, to, from, edge, 0));
        }
    }
}

fn any_length_at_any_address(kernels: &Kernels) {
    for &from in DType::ALL {
        for (&count, &offset) in LENGTHS.iter().zip(OFFSETS.iter().cycle()) {
            let input = samples::mixed(from, count, 1);
            DType::ALL.iter().for_each(|&to| check(kernels, to, from, &input, offset));
        }
    }
}

fn every_half_value_to_every_type(kernels: &Kernels) {
    for from in [DType::F16, DType::BF16] {
        DType::ALL.iter().for_each(|&to| check(kernels, to, from, &samples::every_half(), 0));
    }
}

/// Catches rounding twice, which takes a near tie for a tie.
fn either_side_of_every_tie_between_halves(kernels: &Kernels) {
    for to in [DType::F16, DType::BF16] {
        for from in [DType::F32, DType::F64, DType::I32, DType::U32, DType::I64, DType::U64] {
            let ties = reference::midpoints(to).iter().flat_map(|&tie| [tie, -tie]);
            let mut ties: Vec<u64> = ties.map(|tie| reference::from_float(from, tie)).collect();
            ties.sort_unstable();
            ties.dedup();
            let around = |tie| [-1, 0, 1].map(|step| reference::wrap(from, i128::from(tie) + step));
            check(kernels, to, from, &ties.into_iter().flat_map(around).collect::<Vec<_>>(), 0);
        }
    }
}

fn random_cases(kernels: &Kernels) {
    let cases = (samples::any_dtype(), samples::any_dtype(), 0..600usize, 0..64usize, any::<u64>());
    samples::for_all(cases, |(to, from, count, offset, seed)| {
        check(kernels, to, from, &samples::mixed(from, count, seed), offset);
    });
}
