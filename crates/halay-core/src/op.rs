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
    /// Adaptive summation, for an allreduce of floats: orthogonal tensors add, and equal ones
    /// come back unchanged.
    ///
    /// Two tensors `a` and `b` give `(1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b`. Ranks combine in
    /// pairs at distances 1, 2, 4 and so on, and one without a partner waits for the next round.
    Adasum,
    /// The bits that all ranks set, of integers.
    BitAnd,
    /// The bits that any rank sets, of integers.
    BitOr,
    /// The bits that an odd number of ranks set, of integers.
    BitXor,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Op] = &[
        Op::Sum,
        Op::Product,
        Op::Min,
        Op::Max,
        Op::Average,
        Op::Adasum,
        Op::BitAnd,
        Op::BitOr,
        Op::BitXor,
    ];

    /// The operations that apply to every type and collective, element by element.
    pub const ELEMENTWISE: &[Op] = &[Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average];

    /// Whether it works on bits, and so only on integers that are not scaled.
    #[inline]
    pub const fn is_bitwise(self) -> bool {
        matches!(self, Op::BitAnd | Op::BitOr | Op::BitXor)
    }

    /// The operation's name, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Op::Sum => "sum",
            Op::Product => "product",
            Op::Min => "min",
            Op::Max => "max",
            Op::Average => "average",
            Op::Adasum => "adasum",
            Op::BitAnd => "bitand",
            Op::BitOr => "bitor",
            Op::BitXor => "bitxor",
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
