//! How each type of element is read from memory and written back.

use bytemuck::{Pod, cast};
use halay_core::{bf16, f16};

use crate::halves;
use crate::isa::{BLOCK, F16Converter};

pub(crate) const F32_NAN: u32 = 0x7fc0_0000;
pub(crate) const F64_NAN: u64 = 0x7ff8_0000_0000_0000;

/// A type of element, as the loops see it.
pub(crate) trait Number {
    /// An element in memory, at any alignment.
    type Bytes: Pod;
    /// The type that arithmetic is done in.
    type Value: Pod;
    /// Whether the block methods are faster than a vectorised loop over single elements.
    const PREFERS_BLOCKS: bool = false;

    fn load(bytes: Self::Bytes) -> Self::Value;

    /// Rounds to nearest even, and writes any NaN as the positive quiet one.
    fn store(value: Self::Value) -> Self::Bytes;

    #[inline(always)]
    fn load_block(_: impl F16Converter, bytes: [Self::Bytes; BLOCK]) -> [Self::Value; BLOCK] {
        block_of(|lane| Self::load(bytes[lane]))
    }

    #[inline(always)]
    fn store_block(_: impl F16Converter, values: [Self::Value; BLOCK]) -> [Self::Bytes; BLOCK] {
        block_of(|lane| Self::store(values[lane]))
    }
}

/// Like `array::from_fn`, but sure to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
pub(crate) fn block_of<T: Pod>(element: impl Fn(usize) -> T) -> [T; BLOCK] {
    let mut block = [T::zeroed(); BLOCK];
    for (lane, slot) in block.iter_mut().enumerate() {
        *slot = element(lane);
    }
    block
}

/// Evaluates `$body` with `$alias` naming the type that `$dtype` stands for.
macro_rules! with_type {
    (any $alias:ident = $dtype:expr => $body:expr) => {
        $crate::number::with_type!([
            F16 halay_core::f16, BF16 halay_core::bf16, F32 f32, F64 f64,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64
        ] $alias = $dtype => $body)
    };
    (integer $alias:ident = $dtype:expr => $body:expr) => {
        $crate::number::with_type!([
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64
        ] $alias = $dtype => $body)
    };
    ([$($variant:ident $type:ty),*] $alias:ident = $dtype:expr => $body:expr) => {
        match $dtype {
            $(halay_core::DType::$variant => {
                type $alias = $type;
                $body
            })*
            other => $crate::number::no_kernel_for(other),
        }
    };
}
pub(crate) use with_type;

#[cold]
#[track_caller]
pub(crate) fn no_kernel_for(dtype: halay_core::DType) -> ! {
    panic!("this kernel does not take {dtype}")
}

macro_rules! stored_as_is {
    ($($type:ty),*) => {$(
        impl Number for $type {
            type Bytes = [u8; size_of::<$type>()];
            type Value = $type;

            #[inline(always)]
            fn load(bytes: Self::Bytes) -> $type {
                cast(bytes)
            }

            #[inline(always)]
            fn store(value: $type) -> Self::Bytes {
                cast(value)
            }
        }
    )*};
}
stored_as_is!(i8, u8, i16, u16, i32, u32, i64, u64, [i64; 2]);

macro_rules! stored_with_one_nan {
    ($($type:ty: $nan:expr),*) => {$(
        impl Number for $type {
            type Bytes = [u8; size_of::<$type>()];
            type Value = $type;

            #[inline(always)]
            fn load(bytes: Self::Bytes) -> $type {
                <$type>::from_ne_bytes(bytes)
            }

            #[inline(always)]
            fn store(value: $type) -> Self::Bytes {
                if value.is_nan() { $nan } else { value.to_bits() }.to_ne_bytes()
            }
        }
    )*};
}
stored_with_one_nan!(f32: F32_NAN, f64: F64_NAN);

impl Number for bf16 {
    type Bytes = [u8; 2];
    type Value = f32;

    #[inline(always)]
    fn load(bytes: [u8; 2]) -> f32 {
        halves::bf16_to_f32(u16::from_ne_bytes(bytes))
    }

    #[inline(always)]
    fn store(value: f32) -> [u8; 2] {
        halves::f32_to_bf16(value).to_ne_bytes()
    }
}

impl Number for f16 {
    type Bytes = [u8; 2];
    type Value = f32;
    const PREFERS_BLOCKS: bool = true;

    #[inline(always)]
    fn load(bytes: [u8; 2]) -> f32 {
        halves::f16_to_f32(u16::from_ne_bytes(bytes))
    }

    #[inline(always)]
    fn store(value: f32) -> [u8; 2] {
        halves::f32_to_f16(value).to_ne_bytes()
    }

    #[inline(always)]
    fn load_block(converter: impl F16Converter, bytes: [[u8; 2]; BLOCK]) -> [f32; BLOCK] {
        converter.to_f32(cast(bytes))
    }

    #[inline(always)]
    fn store_block(converter: impl F16Converter, values: [f32; BLOCK]) -> [[u8; 2]; BLOCK] {
        cast(converter.to_f16(values))
    }
}
