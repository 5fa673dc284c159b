use halay_core::DType;
use halay_kernels::Kernels;
use proptest::prelude::*;

use crate::reference;
use crate::samples::{self, Buffer, LENGTHS, OFFSETS};

crate::tests![
    edge_values_by_edge_factors,
    any_length_at_any_address,
    every_half_value,
    random_cases
];

pub fn check(kernels: &Kernels, dtype: DType, factor: f64, input: &[u64], offset: usize) {
    let expected: Vec<u64> =
        input.iter().map(|&bits| reference::scale(dtype, factor, bits)).collect();
    let mut data = Buffer::new(dtype, input, offset);
    kernels.scale(dtype, factor, data.bytes_mut());
    data.assert_holds(&expected, |index| (dtype, factor, input[index]));
}

fn edge_values_by_edge_factors(kernels: &Kernels) {
    for factor_type in [DType::BF16, DType::F32, DType::F64] {
        for factor in samples::edges(factor_type) {
            let factor = reference::float(factor_type, factor);
            for &dtype in DType::ALL {
                check(kernels, dtype, factor, &samples::edges(dtype).repeat(5), 0);
            }
        }
    }
}

fn any_length_at_any_address(kernels: &Kernels) {
    for &dtype in DType::ALL {
        for &count in LENGTHS {
            let input = samples::mixed(dtype, count, 1);
            for factor in [0.25, -1.0 / 3.0] {
                OFFSETS.iter().for_each(|&offset| check(kernels, dtype, factor, &input, offset));
            }
        }
    }
}

fn every_half_value(kernels: &Kernels) {
    // The last gives products just past a tie, which f32 would round onto the tie.
    let factors = [1.0, 0.125, 255.0 / 1048576.0, 0.7, 0.7f32.into(), 1.5 + 1e-12];
    for dtype in [DType::F16, DType::BF16] {
        for factor in factors {
            check(kernels, dtype, factor, &samples::every_half(), 0);
        }
    }
}

fn random_cases(kernels: &Kernels) {
    let factor = prop_oneof![-4.0..4.0, any::<f64>(), any::<f32>().prop_map(f64::from)];
    let cases = (samples::any_dtype(), factor, 0..600usize, 0..64usize, any::<u64>());
    samples::for_all(cases, |(dtype, factor, count, offset, seed)| {
        check(kernels, dtype, factor, &samples::mixed(dtype, count, seed), offset);
    });
}
