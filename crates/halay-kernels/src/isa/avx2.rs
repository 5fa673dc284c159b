//! The loops for AVX2.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{BLOCK, F16Converter};
use crate::number::F32_NAN;

compile_loops!(
    #[target_feature(enable = "avx2,f16c")]
    Some(Converter(()))
);

pub(super) fn is_detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Made only by the loops above, so having one proves that the CPU has their features.
#[derive(Clone, Copy)]
struct Converter(());

impl F16Converter for Converter {
    #[inline(always)]
    fn to_f32(self, halves: [u16; BLOCK]) -> [f32; BLOCK] {
        let [low, high]: [__m128i; 2] = cast(halves);
        // SAFETY: `self` proves that the CPU has F16C.
        cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }

    #[inline(always)]
    fn to_f16(self, values: [f32; BLOCK]) -> [u16; BLOCK] {
        let [low, high]: [__m256; 2] = cast(values);
        // SAFETY: `self` proves that the CPU has AVX2 and F16C.
        cast(unsafe { [vector_to_f16(low), vector_to_f16(high)] })
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn vector_to_f16(values: __m256) -> __m128i {
    let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(values, values);
    let values = _mm256_blendv_ps(values, _mm256_set1_ps(f32::from_bits(F32_NAN)), is_nan);
    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)
}
