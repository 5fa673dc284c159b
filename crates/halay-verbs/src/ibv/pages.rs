//! Whole pages of Halay's own, so that registering them pins nobody else's data.
#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// Zeroed memory. Its owner sees to it that accesses do not race.
pub struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: it gives out only a raw pointer.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let bytes = bytes.max(1).checked_next_multiple_of(rustix::param::page_size());
        let bytes = bytes.ok_or(io::ErrorKind::OutOfMemory)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }?;
        // SAFETY: advice on our own mapping. Large pages spare the device's translation cache.
        let _ = unsafe { madvise(start, bytes, Advice::LinuxHugepage) };
        Ok(Pages { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, bytes })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn hide_from_children(&self) -> io::Result<()> {
        // SAFETY: advice on our own mapping, which changes nothing for this process.
        Ok(unsafe { madvise(self.start().cast(), self.bytes, Advice::LinuxDontFork) }?)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every registration of it holds a reference to `self`.
        let _ = unsafe { munmap(self.start().cast(), self.bytes) };
    }
}
