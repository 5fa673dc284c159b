//! The things that collectives read and write.

use std::slice;
use std::sync::Arc;

use halay_core::{Element, Error, ErrorKind, Region, Result, bf16, f16};

/// Contiguous elements that a collective can read: a number, slice, array or `Vec`, or a pointer to
/// one. Implement it to pass a tensor type of your own.
pub trait Buffer {
    /// The type of the elements.
    type Element: Element;

    /// The elements.
    fn elements(&self) -> &[Self::Element];
}

/// A [`Buffer`] that a collective can also write.
pub trait BufferMut: Buffer {
    /// The elements.
    fn elements_mut(&mut self) -> &mut [Self::Element];
}

pub(crate) fn out_of_place<'a, T: Element>(
    input: &'a [T],
    output: &'a mut [T],
) -> Result<Region<'a>> {
    let (inputs, outputs) = (input.len(), output.len());
    Region::out_of_place(input, output).ok_or_else(|| {
        let message = format!(
            "the input has {inputs} elements but the output has {outputs}; make them equal"
        );
        Error::new(ErrorKind::InvalidCall, message)
    })
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Buffer for $number {
            type Element = Self;

            fn elements(&self) -> &[Self] {
                slice::from_ref(self)
            }
        }

        impl BufferMut for $number {
            fn elements_mut(&mut self) -> &mut [Self] {
                slice::from_mut(self)
            }
        }
    )*};
}

macro_rules! sequences {
    ($([$($generics:tt)*] $sequence:ty),*) => {$(
        impl<$($generics)*> Buffer for $sequence {
            type Element = T;

            fn elements(&self) -> &[T] {
                self
            }
        }

        impl<$($generics)*> BufferMut for $sequence {
            fn elements_mut(&mut self) -> &mut [T] {
                self
            }
        }
    )*};
}

macro_rules! pointers {
    (read $($pointer:ty),*; write $($unique:ty),*) => {
        $(impl<B: Buffer + ?Sized> Buffer for $pointer {
            type Element = B::Element;

            fn elements(&self) -> &[B::Element] {
                B::elements(self)
            }
        })*

        $(impl<B: BufferMut + ?Sized> BufferMut for $unique {
            fn elements_mut(&mut self) -> &mut [B::Element] {
                B::elements_mut(self)
            }
        })*
    };
}

numbers!(f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64);
sequences!([T: Element] [T], [T: Element] Vec<T>, [T: Element, const N: usize] [T; N]);
pointers!(read &B, &mut B, Box<B>, Arc<B>; write &mut B, Box<B>);
