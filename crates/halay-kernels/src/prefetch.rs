//! Asking for memory ahead of its use.
#![allow(unsafe_code)]

const LINE_BYTES: usize = 64;
/// Beyond this much, the processor's own prefetcher has caught on.
const HEAD_BYTES: usize = 1 << 10;

/// Starts the first bytes of `data` on their way to the cache.
#[inline]
pub fn prefetch(data: &[u8]) {
    for line in data[..data.len().min(HEAD_BYTES)].chunks(LINE_BYTES) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE, and a prefetch changes nothing that a program sees.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
                line.as_ptr().cast(),
            );
        }
        let _ = line;
    }
}

/// As [`prefetch`] for the `bytes` at `start`, and takes them away from other cores' caches.
#[inline]
pub fn prefetch_to_write(start: *const u8, bytes: usize) {
    for offset in (0..bytes.min(HEAD_BYTES)).step_by(LINE_BYTES) {
        let line = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch faults on no address, and processors that lack this one skip it. The
        // intrinsic would need a target feature.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        let _ = line;
    }
}

/// Starts fetching as much again, half a page further on. The processor's own prefetcher stops at
/// the end of each page.
#[inline(always)]
pub(crate) fn prefetch_beyond<T>(near: &T) {
    for offset in 0..size_of::<T>() / LINE_BYTES {
        let line = std::ptr::from_ref(near).cast::<i8>().wrapping_add(2048 + LINE_BYTES * offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE, and a prefetch faults on no address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
        }
        let _ = line;
    }
}
