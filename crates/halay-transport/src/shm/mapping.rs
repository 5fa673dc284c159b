//! A shared mapping of a file.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

pub struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: it gives out only a pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd, offset: usize, bytes: usize) -> io::Result<Self> {
        let (access, offset) = (ProtFlags::READ | ProtFlags::WRITE, offset as u64);
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, offset)? };
        Ok(Mapping { start: start.cast(), bytes })
    }

    /// It is aligned to a page.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.cast(), self.bytes) };
    }
}
