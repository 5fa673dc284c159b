//! Memory for large results. TensorFlow's comes from malloc, which may map fresh pages each time,
//! and faulting those in costs more than an allreduce.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use halay_runtime::call::out_of_memory;
use parking_lot::Mutex;

/// From this size, malloc may map pages.
pub const LEAST_POOLED_BYTES: usize = 128 << 10;
/// TensorFlow would copy memory that is less aligned.
const ALIGNMENT: usize = 64;

/// By size.
static SPARE: Mutex<BTreeMap<usize, Vec<Block>>> = Mutex::new(BTreeMap::new());

pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory.
unsafe impl Send for Block {}

impl Block {
    /// The blocks never add up to more than was once in use at the same time.
    pub fn take(bytes: usize) -> halay::Result<Block> {
        let (mut spare, mut freed) = (SPARE.lock(), 0);
        if let Some(block) = spare.get_mut(&bytes).and_then(Vec::pop) {
            return Ok(block);
        }
        while freed < bytes
            && let Some((size, blocks)) = spare.pop_first()
        {
            freed += size * blocks.len();
        }
        let allocate = |layout| {
            // SAFETY: its size is not 0.
            Some(Block { start: NonNull::new(unsafe { alloc_zeroed(layout) })?, layout })
        };
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT);
        layout.ok().and_then(allocate).ok_or_else(|| out_of_memory(bytes))
    }

    pub fn give_back(self) {
        SPARE.lock().entry(self.bytes()).or_default().push(self);
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.start(), self.layout) }
    }
}
