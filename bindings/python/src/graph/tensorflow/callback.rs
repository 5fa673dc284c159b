//! Keeping a kernel's callback for later, where TensorFlow does not.
//!
//! TensorFlow 2.15 points a kernel to a `std::function` that dies when the kernel returns, and 2.22
//! to one that lives until it is run. All builds between them use libstdc++, whose layout is fixed.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

const DESTROY: c_int = 3;

/// libstdc++'s `std::function<void()>`, which may be moved by copying its bytes.
#[repr(C)]
pub struct Callback {
    captures: [usize; 2],
    manage: unsafe extern "C" fn(*mut Callback, *const Callback, c_int) -> bool,
    invoke: unsafe extern "C" fn(*const Callback),
}

impl Callback {
    /// Leaves one that does nothing in its place.
    ///
    /// # Safety
    /// `function` must point to such a function, which is not empty and may be run on any thread.
    pub unsafe fn take(function: *mut c_void) -> Self {
        extern "C" fn manage(_: *mut Callback, _: *const Callback, _: c_int) -> bool {
            false
        }
        extern "C" fn invoke(_: *const Callback) {}
        // SAFETY: by the caller's terms.
        unsafe {
            function.cast::<Callback>().replace(Callback { captures: [0; 2], manage, invoke })
        }
    }

    pub fn run(mut self) {
        let (manage, invoke, own) = (self.manage, self.invoke, &raw mut self);
        // SAFETY: this is what calling and then destroying it would do in C++.
        unsafe {
            invoke(own);
            manage(own, own, DESTROY);
        }
    }
}
