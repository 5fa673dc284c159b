//! The things that collectives read and write.

use std::slice;
use std::sync::Arc;

use halay_core::{Element, bf16, f16};
use smallvec::SmallVec;

/// Contiguous elements that a collective can read: a number, slice, array or `Vec`, or a pointer to
/// one. Implement it to pass a tensor type of your own.
///
/// ```
/// struct Matrix {
///     values: Vec<f32>,
///     shape: [usize; 2],
/// }
///
/// impl halay::Buffer for Matrix {
///     type Element = f32;
///
///     fn elements(&self) -> &[f32] {
///         &self.values
///     }
///
///     fn shape(&self) -> Option<&[usize]> {
///         Some(&self.shape)
///     }
/// }
///
/// impl halay::BufferMut for Matrix {
///     fn elements_mut(&mut self) -> &mut [f32] {
///         &mut self.values
///     }
/// }
///
/// let mut matrix = Matrix { values: vec![1.0; 6], shape: [2, 3] };
/// halay::init()?.allreduce(&mut matrix, halay::Op::Sum)?;
/// # Ok::<(), halay::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that a collective can read",
    note = "give a number, slice, array or `Vec` of f16, bf16, f32, f64 or an integer of 8 to 64 bits, and wrap it in `halay::Shaped` for a shape",
    note = "for any other value, use the `_value` calls; for a tensor type of your own, implement `halay::Buffer` and `halay::BufferMut`"
)]
pub trait Buffer {
    /// The type of the elements.
    type Element: Element;

    /// The elements.
    fn elements(&self) -> &[Self::Element];

    /// The dimensions, outermost first. With none, it has one: its length.
    fn shape(&self) -> Option<&[usize]> {
        None
    }
}

/// A [`Buffer`] that a collective can also write. [`Buffer`] has an example.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that a collective can write",
    note = "give a number, slice, array or `Vec` of f16, bf16, f32, f64 or an integer of 8 to 64 bits, and wrap it in `halay::Shaped` for a shape",
    note = "for any other value, use the `_value` calls; for a tensor type of your own, implement `halay::Buffer` and `halay::BufferMut`",
    note = "a named call takes its buffer, unless it is made in `world.scope`, where it may borrow `&mut`"
)]
pub trait BufferMut: Buffer {
    /// The elements.
    fn elements_mut(&mut self) -> &mut [Self::Element];
}

/// A buffer with a shape, which all ranks must then agree on. Collectives that cut or join tensors
/// do so by rows: along the first dimension.
///
/// ```
/// use halay::Shaped;
///
/// halay::testing::run(2, |world| {
///     let rows = 1 + world.rank();
///     let points = Shaped::new(vec![0.5f32; rows * 3], [rows, 3]);
///     assert_eq!(world.allgather(&points).unwrap().rows(), [1, 2]);
/// });
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Shaped<B> {
    pub(crate) buffer: B,
    pub(crate) shape: SmallVec<[usize; 4]>,
}

impl<B> Shaped<B> {
    /// A call refuses a `shape` of over 64 dimensions, or one that does not fit the buffer.
    pub fn new(buffer: B, shape: impl AsRef<[usize]>) -> Self {
        Shaped { buffer, shape: shape.as_ref().into() }
    }

    /// The buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: Buffer> Buffer for Shaped<B> {
    type Element = B::Element;

    fn elements(&self) -> &[B::Element] {
        self.buffer.elements()
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(&self.shape)
    }
}

impl<B: BufferMut> BufferMut for Shaped<B> {
    fn elements_mut(&mut self) -> &mut [B::Element] {
        self.buffer.elements_mut()
    }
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

            fn shape(&self) -> Option<&[usize]> {
                B::shape(self)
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

/// An array that is not dense and row-major shows no elements, so calls refuse it.
#[cfg(feature = "ndarray")]
impl<T: Element, S: ndarray::Data<Elem = T>, D: ndarray::Dimension> Buffer
    for ndarray::ArrayBase<S, D>
{
    type Element = T;

    fn elements(&self) -> &[T] {
        self.as_slice().unwrap_or_default()
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(ndarray::ArrayBase::shape(self))
    }
}

#[cfg(feature = "ndarray")]
impl<T: Element, S: ndarray::DataMut<Elem = T>, D: ndarray::Dimension> BufferMut
    for ndarray::ArrayBase<S, D>
{
    fn elements_mut(&mut self) -> &mut [T] {
        self.as_slice_mut().unwrap_or_default()
    }
}
