//! The operations that a reduction applies.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a reduction combines the ranks' elements.
///
/// Integer sums and products wrap, in debug and release builds alike. Every NaN that a reduction
/// over two ranks or more yields is the positive quiet one.
// The order numbers the operations on the wire: add new ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least. Any NaN gives NaN, and -0 is less than +0.
    Min,
    /// The greatest. Any NaN gives NaN, and +0 is greater than -0.
    Max,
    /// The mean.
    ///
    /// For `f32` and `f64` it is the sum divided by the rank count. `f16` and `bf16` travel as
    /// running means, so they cannot overflow on the way. For integers it is the exact sum, which
    /// never overflows, divided by the rank count and truncated toward zero.
    Average,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Op] = &[Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average];

    /// The operation's name, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Op::Sum => "sum",
            Op::Product => "product",
            Op::Min => "min",
            Op::Max => "max",
            Op::Average => "average",
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
