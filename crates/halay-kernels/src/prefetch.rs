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
