//! The one untyped buffer that every layer below the API works on.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use crate::Element;

/// A tensor's memory, borrowed for `'a`: an input to read and an output to write, which are the
/// same bytes when the call is in place.
#[derive(Debug)]
pub struct Region<'a> {
    input: *const u8,
    output: *mut u8,
    bytes: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a region stands for `&'a mut [u8]` and perhaps `&'a [u8]`, which are both `Send`.
unsafe impl Send for Region<'_> {}

impl<'a> Region<'a> {
    /// A tensor whose result replaces its input.
    #[inline]
    pub fn in_place<T: Element>(elements: &'a mut [T]) -> Self {
        let bytes = size_of_val(elements);
        let output = elements.as_mut_ptr().cast::<u8>();
        Region { input: output, output, bytes, borrow: PhantomData }
    }

    /// A tensor whose input stays as it is, or `None` if the lengths differ.
    #[inline]
    pub fn out_of_place<T: Element>(input: &'a [T], output: &'a mut [T]) -> Option<Self> {
        (input.len() == output.len()).then(|| Region {
            input: input.as_ptr().cast(),
            output: output.as_mut_ptr().cast(),
            bytes: size_of_val(input),
            borrow: PhantomData,
        })
    }

    /// Forgets the borrow, so that another thread can finish the work.
    ///
    /// # Safety
    /// The memory must stay valid, and be used by nothing else, until the region is dropped.
    pub unsafe fn detach(self) -> Region<'static> {
        Region { input: self.input, output: self.output, bytes: self.bytes, borrow: PhantomData }
    }

    /// The length of the input, and of the output.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// This rank's contribution. In place, it lasts only until the output is written.
    #[inline]
    pub fn input(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the constructors borrowed `bytes` initialised bytes, and `&self` bars writers.
        unsafe { &slice::from_raw_parts(self.input, self.bytes)[range] }
    }

    /// What has been written so far.
    #[inline]
    pub fn output(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: as in `input`.
        unsafe { &slice::from_raw_parts(self.output, self.bytes)[range] }
    }

    /// The output, along with the input if that lies elsewhere.
    #[inline]
    pub fn split(&mut self, range: Range<usize>) -> (&mut [u8], Option<&[u8]>) {
        // SAFETY: the output was borrowed exclusively, and `&mut self` bars other users. Any bytes
        // make a valid `Element`.
        let output = unsafe { slice::from_raw_parts_mut(self.output, self.bytes) };
        let input = (self.input != self.output).then(|| {
            // SAFETY: a different address came from a shared borrow, so it cannot overlap the
            // output.
            unsafe { &slice::from_raw_parts(self.input, self.bytes)[range.clone()] }
        });
        (&mut output[range], input)
    }
}
