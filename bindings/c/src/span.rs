//! The program's buffers, as the library reads and writes them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

use halay::{Buffer, BufferMut, DType, Element};

use crate::caller::{Caller, check_extent};
use crate::status::Result;

/// Checked elements of a type that is known at run time.
pub(crate) struct Span<const WRITABLE: bool> {
    start: NonNull<u8>,
    count: usize,
    dtype: DType,
    shape: Option<Vec<usize>>,
}

pub(crate) type Input = Span<false>;
pub(crate) type Output = Span<true>;

/// A [`Span`] of `T`.
pub(crate) struct Typed<T, const WRITABLE: bool>(Span<WRITABLE>, PhantomData<T>);

// SAFETY: the program leaves the memory to the call, whichever thread runs that.
unsafe impl<const WRITABLE: bool> Send for Span<WRITABLE> {}

impl<const WRITABLE: bool> Span<WRITABLE> {
    /// Only a [`Call`](crate::call::Call) makes these, since it keeps them from overlapping.
    #[inline]
    pub fn new(
        _: Caller,
        name: &str,
        start: *const c_void,
        count: u64,
        dtype: DType,
    ) -> Result<Self> {
        let (start, count) = match count {
            0 => (ptr::dangling_mut::<u64>().cast(), 0),
            _ => (
                start.cast_mut().cast(),
                check_extent(name, start.addr(), count, dtype.size(), dtype.size())?,
            ),
        };
        let start = NonNull::new(start).expect("the extent was checked");
        Ok(Span { start, count, dtype, shape: None })
    }

    pub fn shaped(self, shape: Option<Vec<usize>>) -> Self {
        Span { shape, ..self }
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.count * self.dtype.size()
    }

    pub fn of<T: Element>(self) -> Typed<T, WRITABLE> {
        assert!(self.dtype == T::DTYPE);
        Typed(self, PhantomData)
    }
}

impl<T: Element, const WRITABLE: bool> Buffer for Typed<T, WRITABLE> {
    type Element = T;

    fn elements(&self) -> &[T] {
        // SAFETY: the extent was checked for this type, a `Caller` vouched for the memory, and no
        // span that overlaps this one is writable.
        unsafe { slice::from_raw_parts(self.0.start.cast().as_ptr(), self.0.count) }
    }

    fn shape(&self) -> Option<&[usize]> {
        self.0.shape.as_deref()
    }
}

impl<T: Element> BufferMut for Typed<T, true> {
    fn elements_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `elements`, and no span overlaps a writable one.
        unsafe { slice::from_raw_parts_mut(self.0.start.cast().as_ptr(), self.0.count) }
    }
}
