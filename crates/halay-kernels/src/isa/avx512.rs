//! The loops for AVX-512. Its `bf16` conversions go unused, because they flush subnormals.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{BLOCK, F16Converter};
use crate::number::F32_NAN;

compile_loops!(
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    Some(Converter(()))
);

pub(super) fn is_detected() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// Made only by the loops above, so having one proves that the CPU has their features.
#[derive(Clone, Copy)]
struct Converter(());

impl F16Converter for Converter {
    #[inline(always)]
    fn to_f32(self, halves: [u16; BLOCK]) -> [f32; BLOCK] {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        cast(unsafe { _mm512_cvtph_ps(cast(halves)) })
    }

    #[inline(always)]
    fn to_f16(self, values: [f32; BLOCK]) -> [u16; BLOCK] {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        cast(unsafe { vector_to_f16(cast(values)) })
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn vector_to_f16(values: __m512) -> __m256i {
    let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(values, values);
    let values = _mm512_mask_mov_ps(values, is_nan, _mm512_set1_ps(f32::from_bits(F32_NAN)));
    _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)
}
