//! The types of element that collectives carry.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A number type that collectives carry: `f16`, `bf16`, `f32`, `f64`, or an integer of 8 to 64
/// bits.
#[diagnostic::on_unimplemented(
    message = "Halay cannot carry elements of type `{Self}`",
    note = "use f16, bf16, f32, f64 or an integer of 8 to 64 bits: cast a `usize` to `u64` and a `bool` to `u8`, and flatten arrays with `as_flattened_mut()`"
)]
pub trait Element: bytemuck::Pod + PartialEq + Send + Sync + sealed::Sealed {
    /// This type, as a value.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident $type:ident),*) => {
        /// An [`Element`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(DType::$variant => size_of::<$type>()),*
                }
            }

            /// The type's name in Rust.
            pub const fn name(self) -> &'static str {
                match self {
                    $(DType::$variant => stringify!($type)),*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

// The order numbers the types on the wire: add new ones last.
element_types!(
    F16 f16, BF16 bf16, F32 f32, F64 f64,
    I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64
);

/// Evaluates `$body` with `$T` as the [`Element`] type that `$dtype` stands for.
///
/// The body is compiled twelve times, so it should hold the one call that needs the type.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!($dtype, $T, $body,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => unreachable!("{other:?} is missing from with_element"),
        }
    };
}

impl DType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}
