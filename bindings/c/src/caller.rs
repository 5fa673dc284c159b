//! Reading and writing through the program's pointers.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::slice;

use crate::status::{Result, guard, halay_status, invalid};

/// The promise that the pointers which a function was given are as `halay.h` asks. It checks what
/// can be checked: that they are not null, are aligned, and leave room for their count.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'call> {
    function: &'call str,
}

/// Where a result goes.
pub(crate) struct Out<'call, T>(NonNull<T>, PhantomData<&'call mut T>);

impl<'call> Caller<'call> {
    /// # Safety
    ///
    /// Each pointer that this is shown, unless refused, must be valid for its count until the
    /// function returns. A named call's buffers must stay so until its handle is spent.
    pub unsafe fn of(function: &'call str) -> Self {
        Caller { function }
    }

    #[inline]
    pub fn run(self, body: impl FnOnce(Self) -> Result) -> halay_status {
        guard(self.function, || body(self))
    }

    pub fn array<T>(self, name: &str, start: *const T, count: u64) -> Result<&'call [T]> {
        if count == 0 {
            return Ok(&[]);
        }
        let count = check_extent(name, start.addr(), count, size_of::<T>(), align_of::<T>())?;
        // SAFETY: the extent was checked, and `of` vouches for the rest.
        Ok(unsafe { slice::from_raw_parts(start, count) })
    }

    /// An array of sizes.
    pub fn lengths(self, name: &str, start: *const u64, count: u64) -> Result<Vec<usize>> {
        // One that does not fit is too large for any buffer, and is refused as such.
        let fit = |&length| usize::try_from(length).unwrap_or(usize::MAX);
        Ok(self.array(name, start, count)?.iter().map(fit).collect())
    }

    pub fn text(self, name: &str, start: *const c_char) -> Result<&'call str> {
        check_extent(name, start.addr(), 1, 1, 1)?;
        // SAFETY: it is not null, and `of` vouches for the rest.
        let text = unsafe { CStr::from_ptr(start) };
        text.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
    }

    /// Check this before a call begins, so that a refusal does nothing.
    pub fn out<T>(self, name: &str, place: *mut T) -> Result<Out<'call, T>> {
        check_extent(name, place.addr(), 1, size_of::<T>(), align_of::<T>())?;
        Ok(Out(NonNull::new(place).expect("the extent was checked"), PhantomData))
    }

    pub fn outs<T>(self, name: &str, start: *mut T, count: usize) -> Result<Vec<Out<'call, T>>> {
        (0..count).map(|index| self.out(name, start.wrapping_add(index))).collect()
    }
}

impl<T> Out<'_, T> {
    pub fn put(self, value: T) {
        // SAFETY: a `Caller` checked it, and vouches for it.
        unsafe { self.0.write(value) }
    }
}

/// Returns `count`, if so many elements can be at `address`.
#[inline]
pub(crate) fn check_extent(
    name: &str,
    address: usize,
    count: u64,
    size: usize,
    alignment: usize,
) -> Result<usize> {
    if address == 0 {
        return Err(invalid(format!("{name} is a null pointer")));
    }
    if address & (alignment - 1) != 0 {
        return Err(invalid(format!("{name} is at {address:#x}; align it to {alignment} bytes")));
    }
    let bytes = count.checked_mul(size as u64).and_then(|bytes| isize::try_from(bytes).ok());
    match bytes.and_then(|bytes| address.checked_add_signed(bytes)) {
        Some(_) => Ok(count as usize),
        None => Err(invalid(format!("{name} cannot have {count} elements: no memory is so large"))),
    }
}

/// A rank, root or other index that C gave as a signed number.
pub(crate) fn index(name: &str, value: i32) -> Result<usize> {
    usize::try_from(value).map_err(|_| invalid(format!("{name} is {value}; ranks count from 0")))
}
