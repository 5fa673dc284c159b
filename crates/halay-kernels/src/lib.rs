//! SIMD reduce, scale and cast.
