//! Work that is split over threads gives the same bits.

use halay_core::{DType, Op};
use halay_kernels::{Kernels, PARALLEL_FROM_BYTES};

use crate::samples::{self, Buffer};
use crate::{cast, integer_mean, reduce, scale};

crate::tests![reduce_and_scale, copy, changes_of_width];

pub fn with_threads(kernels: &Kernels) -> Kernels {
    Kernels::with_isa(kernels.isa(), 3).unwrap()
}

/// Enough elements to be split, with a short last part.
pub fn large_count(dtype: DType) -> usize {
    PARALLEL_FROM_BYTES / dtype.size() + 37
}

fn reduce_and_scale(kernels: &Kernels) {
    let kernels = &with_threads(kernels);
    for dtype in [DType::F16, DType::F32, DType::I64] {
        let [a, b] = [1, 2].map(|seed| samples::mixed(dtype, large_count(dtype), seed));
        reduce::check(kernels, (dtype, Op::Average, reduce::WEIGHTS[2]), (&a, &b), 1);
        scale::check(kernels, dtype, 0.3, &a, 1);
    }
}

fn copy(kernels: &Kernels) {
    let kernels = with_threads(kernels);
    for count in [0, 1, 4099, large_count(DType::U8)] {
        let bytes = samples::mixed(DType::U8, count, 1);
        let mut out = Buffer::output(DType::U8, count, 1);
        kernels.copy(out.bytes_mut(), Buffer::new(DType::U8, &bytes, 2).bytes());
        out.assert_holds(&bytes, |_| "copy");
    }
}

fn changes_of_width(kernels: &Kernels) {
    let kernels = &with_threads(kernels);
    for (to, from) in [(DType::F64, DType::F16), (DType::BF16, DType::F32)] {
        cast::check(kernels, to, from, &samples::mixed(from, large_count(to), 1), 1);
    }
    for dtype in [DType::I32, DType::U64] {
        let [a, b] = [1, 2].map(|seed| samples::mixed(dtype, large_count(dtype), seed));
        integer_mean::check(kernels, dtype, &[(1, &a), (2, &b)], 1);
    }
}
