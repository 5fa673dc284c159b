use halay_core::DType;
use halay_kernels::{Kernels, lanes_per_element};
use proptest::prelude::*;

use crate::reference;
use crate::samples::{self, Buffer};

crate::tests![edge_values_on_few_and_many_ranks, random_cases];

/// Some ranks that all hold the same elements.
type Group<'a> = (u32, &'a [u64]);

pub fn check(kernels: &Kernels, dtype: DType, groups: &[Group], offset: usize) {
    let count = groups[0].1.len();
    let ranks = groups.iter().map(|(ranks, _)| ranks).sum();
    let mut lane_sums = vec![0; count * lanes_per_element(dtype)];
    let mut sums = vec![0; count];
    for &(ranks, elements) in groups {
        let mut lanes = vec![-1; lane_sums.len()];
        kernels.widen(dtype, &mut lanes, Buffer::new(dtype, elements, offset).bytes());
        for (sum, lane) in lane_sums.iter_mut().zip(lanes) {
            *sum += lane.strict_mul(ranks.into());
        }
        for (sum, &bits) in sums.iter_mut().zip(elements) {
            *sum += reference::integer(dtype, bits) * i128::from(ranks);
        }
    }
    let means: Vec<u64> =
        sums.iter().map(|sum| reference::wrap(dtype, sum / i128::from(ranks))).collect();
    let mut out = Buffer::output(dtype, count, offset);
    kernels.narrow_mean(dtype, ranks, out.bytes_mut(), &lane_sums);
    out.assert_holds(&means, |index| (dtype, ranks, sums[index]));
}

fn integer_types() -> Vec<DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_float()).collect()
}

fn edge_values_on_few_and_many_ranks(kernels: &Kernels) {
    for dtype in integer_types() {
        let (a, b) = samples::edge_pairs(dtype);
        for (first, second) in [(1, 0), (1, 1), (2, 1), (3, 4), (32_768, 32_768), (65_535, 1)] {
            check(kernels, dtype, &[(first, &a), (second, &b)], 1);
        }
    }
}

fn random_cases(kernels: &Kernels) {
    let dtype = prop::sample::select(integer_types());
    let cases = (dtype, 1..99u32, 1..99u32, 0..300usize, 0..64usize, any::<u64>());
    samples::for_all(cases, |(dtype, first, second, count, offset, seed)| {
        let (a, b) = (samples::mixed(dtype, count, seed), samples::mixed(dtype, count, !seed));
        check(kernels, dtype, &[(first, &a), (second, &b)], offset);
    });
}
