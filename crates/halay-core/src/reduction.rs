//! An operation, with what happens to the elements before and after it.

use serde::{Deserialize, Serialize};

use crate::{DType, Op};

/// An [`Op`] with scaling and compression. All ranks must give the same.
///
/// The result is `postscale × op(prescale × input)`. A product is taken in `f64`; floats then round
/// once, and integers truncate toward zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
#[non_exhaustive]
pub struct Reduction {
    // The fields serve Halay's other crates, and are no part of the public interface.
    #[doc(hidden)]
    pub op: Op,
    #[doc(hidden)]
    pub prescale: f64,
    #[doc(hidden)]
    pub postscale: f64,
    #[doc(hidden)]
    pub compression: Option<Compression>,
}

/// How floats are made smaller for their way. Other types stay as they are.
///
/// The casts apply to `f32` and `f64`, which then travel and are combined in that type.
///
/// Quantisation applies to a sum or average of `f32`, `bf16` or `f16`, in an allreduce or a
/// reduce-scatter. Sums are taken in `f32`, and only what crosses between hosts is quantised. A
/// tensor of up to 4,096 elements is not. A named call adds what was dropped to the next of its name.
///
/// Let S be the sum, over the ranks, of the greatest magnitude within 63 places of an element. Its
/// error is at most S / 120 in 8 bits and S / 6.8 in 4. For named calls that bounds the total of any
/// number of calls, and one call's error can be three times as large. The Python class
/// `Compressions` documents the rest, which holds in every language.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compression {
    /// A cast to 11 significant bits, and nothing above 65,504.
    F16,
    /// A cast to 8 significant bits, and the range of `f32`.
    BF16,
    /// Quantisation to 255 levels, which span each block of 64 elements.
    Int8,
    /// The same with 15 levels.
    Int4,
}

impl Reduction {
    /// `op`, with no scaling or compression.
    #[inline]
    pub const fn new(op: Op) -> Self {
        Reduction { op, prescale: 1.0, postscale: 1.0, compression: None }
    }

    /// Multiplies each rank's input by a finite `factor`, on its way out.
    pub const fn prescale(self, factor: f64) -> Self {
        Reduction { prescale: factor, ..self }
    }

    /// Multiplies the result by a finite `factor`.
    pub const fn postscale(self, factor: f64) -> Self {
        Reduction { postscale: factor, ..self }
    }

    /// Compresses the elements after prescaling.
    pub const fn compress(self, compression: Compression) -> Self {
        Reduction { compression: Some(compression), ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn is_plain(&self) -> bool {
        *self == Reduction::new(self.op)
    }

    #[doc(hidden)]
    #[inline]
    pub fn quantises(&self) -> bool {
        matches!(self.compression, Some(Compression::Int8 | Compression::Int4))
    }

    /// Whether either factor is other than 1.
    #[inline]
    pub fn scales(&self) -> bool {
        self.prescale != 1.0 || self.postscale != 1.0
    }

    #[doc(hidden)]
    #[inline]
    pub fn wire_type(&self, dtype: DType) -> DType {
        match (self.compression, dtype) {
            (Some(Compression::F16), DType::F32 | DType::F64) => DType::F16,
            (Some(Compression::BF16), DType::F32 | DType::F64) => DType::BF16,
            _ => dtype,
        }
    }
}

impl From<Op> for Reduction {
    #[inline]
    fn from(op: Op) -> Self {
        Reduction::new(op)
    }
}
