//! Shields kernels from the thread's floating-point mode.
//!
//! Training programs often turn on flush-to-zero, and on some ranks or threads only. Left alone,
//! it would give ranks different bits.

#![allow(unsafe_code)]

/// Runs `work` with subnormals kept, rounding to nearest even and no traps.
#[inline(always)]
pub(crate) fn in_default(work: impl FnMut()) {
    let mode = register::read();
    if register::is_default(mode) {
        return { work }();
    }
    switch_for(mode, &mut { work });
}

#[cold]
#[inline(never)]
fn switch_for(callers_mode: register::Mode, mut work: &mut dyn FnMut()) {
    /// Restores the mode even if the work panics.
    struct Restore(register::Mode);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: this is the mode that the thread was already running in.
            unsafe { register::write(self.0, &mut ()) }
        }
    }

    let _restore = Restore(callers_mode);
    // The optimiser thinks that arithmetic is independent of the mode, and would feel free to move
    // it across the switch. It must assume that the switch has replaced `work` with an unknown
    // function, though, which it can neither inline nor reorder.
    // SAFETY: the default mode is the one that Rust assumes.
    unsafe { register::write(register::DEFAULT, &mut work) };
    work();
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Mode = u32;
    pub(super) const DEFAULT: Mode = 0x1f80;
    /// These record past exceptions and steer nothing.
    const STATUS_FLAGS: Mode = 0x3f;

    #[inline(always)]
    pub(super) fn is_default(mode: Mode) -> bool {
        mode & !STATUS_FLAGS == DEFAULT
    }

    #[inline(always)]
    pub(super) fn read() -> Mode {
        let mut mode: Mode = 0;
        // SAFETY: stores four bytes to `mode`, and does nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    /// Sets the mode, and makes the optimiser forget what `hidden` holds.
    ///
    /// # Safety
    ///
    /// `mode` must be the default, or one that this thread was found in.
    pub(super) unsafe fn write<T>(mode: Mode, hidden: &mut T) {
        let hidden: *mut T = hidden;
        // SAFETY: loads four bytes from `mode`, whose value the caller vouches for.
        unsafe { asm!("ldmxcsr [{}] /* {} */", in(reg) &mode, in(reg) hidden, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Mode = u64;
    pub(super) const DEFAULT: Mode = 0;

    #[inline(always)]
    pub(super) fn is_default(mode: Mode) -> bool {
        mode == DEFAULT
    }

    #[inline(always)]
    pub(super) fn read() -> Mode {
        let mode;
        // SAFETY: reads a register that user code may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
        mode
    }

    /// Sets the mode, and makes the optimiser forget what `hidden` holds.
    ///
    /// # Safety
    ///
    /// `mode` must be the default, or one that this thread was found in.
    pub(super) unsafe fn write<T>(mode: Mode, hidden: &mut T) {
        let hidden: *mut T = hidden;
        // SAFETY: user code may write this register, and the caller vouches for the value.
        unsafe { asm!("msr fpcr, {} /* {} */", in(reg) mode, in(reg) hidden, options(nostack)) };
    }
}

/// Other architectures are taken to be in the default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Mode = u32;
    pub(super) const DEFAULT: Mode = 0;

    pub(super) fn is_default(_: Mode) -> bool {
        true
    }

    pub(super) fn read() -> Mode {
        DEFAULT
    }

    pub(super) unsafe fn write<T>(_: Mode, _: &mut T) {}
}
