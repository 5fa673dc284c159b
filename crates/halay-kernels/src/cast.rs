//! Conversion between any two types.

use halay_core::{DType, bf16, f16};

use crate::halves::{f32_for_rounding, f64_for_rounding};
use crate::isa::Cpu;
use crate::number::{Number, with_type};

pub(crate) fn cast(cpu: Cpu, to: DType, out: &mut [u8], from: DType, input: &[u8]) {
    with_type!(any In = from => with_type!(any Out = to => {
        cpu.map::<In, Out>(out, input, |value| Out::from_exact(value.into()))
    }));
}

/// Any element, unrounded. The variant is known at compile time, so this costs nothing.
enum Exact {
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
}

macro_rules! sources {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Exact {
            #[inline(always)]
            fn from(value: $type) -> Self {
                Exact::$variant(value.into())
            }
        }
    )*)*};
}
sources! {
    Signed: i8, i16, i32, i64;
    Unsigned: u8, u16, u32, u64;
    Single: f32;
    Double: f64;
}

trait Target: Number {
    fn from_exact(value: Exact) -> Self::Value;
}

macro_rules! primitive_targets {
    ($($type:ty),*) => {$(
        impl Target for $type {
            #[inline(always)]
            fn from_exact(value: Exact) -> $type {
                match value {
                    Exact::Signed(value) => value as $type,
                    Exact::Unsigned(value) => value as $type,
                    Exact::Single(value) => value as $type,
                    Exact::Double(value) => value as $type,
                }
            }
        }
    )*};
}
primitive_targets!(f32, f64, i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! half_targets {
    ($($type:ty),*) => {$(
        impl Target for $type {
            /// Leaves the one rounding to [`Number::store`].
            #[inline(always)]
            fn from_exact(value: Exact) -> f32 {
                match value {
                    Exact::Signed(value) => {
                        let magnitude = f32_for_rounding(f64_for_rounding(value.unsigned_abs()));
                        if value < 0 { -magnitude } else { magnitude }
                    }
                    Exact::Unsigned(value) => f32_for_rounding(f64_for_rounding(value)),
                    Exact::Single(value) => value,
                    Exact::Double(value) => f32_for_rounding(value),
                }
            }
        }
    )*};
}
half_targets!(f16, bf16);
