//! The one untyped buffer that every layer below the API works on.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Element;

/// A tensor's memory, borrowed for `'a`: an input to read and an output to write, which are the
/// same bytes when the call is in place.
#[derive(Debug)]
pub struct Region<'a> {
    input: *const [u8],
    output: *mut [u8],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a region stands for `&'a mut [u8]` and perhaps `&'a [u8]`, which are both `Send`.
unsafe impl Send for Region<'_> {}

impl<'a> Region<'a> {
    /// A tensor whose result replaces its input.
    #[inline]
    pub fn in_place<T: Element>(elements: &'a mut [T]) -> Self {
        let output = ptr::from_mut(cast_slice_mut(elements));
        Region { input: output, output, borrow: PhantomData }
    }

    /// A tensor whose input stays as it is. The lengths may differ.
    #[inline]
    pub fn apart<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Region { input: cast_slice(input), output: cast_slice_mut(output), borrow: PhantomData }
    }

    /// Gives the region an output that was allocated late.
    pub fn set_output(&mut self, output: &'a mut [u8]) {
        self.output = output;
    }

    /// The length of the input.
    #[inline]
    pub fn input_bytes(&self) -> usize {
        self.input.len()
    }

    /// The length of the output.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.output.len()
    }

    /// This rank's contribution. In place, it lasts only until the output is written.
    #[inline]
    pub fn input(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the constructors borrowed these bytes, and `&self` bars writers.
        unsafe { &(&*self.input)[range] }
    }

    /// What has been written so far.
    #[inline]
    pub fn output(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: as in `input`.
        unsafe { &(&*self.output)[range] }
    }

    /// The whole output, along with the input if that lies elsewhere.
    #[inline]
    pub fn split(&mut self) -> (&mut [u8], Option<&[u8]>) {
        let input = (!ptr::eq(self.input, self.output)).then(|| {
            // SAFETY: a different slice came from another borrow, so it cannot overlap the output.
            unsafe { &*self.input }
        });
        // SAFETY: the output was borrowed exclusively, and `&mut self` bars other users. Any bytes
        // make a valid `Element`.
        (unsafe { &mut *self.output }, input)
    }
}
