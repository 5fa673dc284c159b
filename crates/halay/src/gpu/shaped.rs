//! A buffer on a GPU with a shape.
#![allow(unsafe_code)]

use halay_core::Result;
use halay_gpu::operands::reshape;

use super::{Buffer, BufferMut, Raw};
use crate::Shaped;

// SAFETY: the elements are those of the buffer, since the shape is checked to fit them.
unsafe impl<B: Buffer> Buffer for Shaped<B> {
    type Owned = B::Owned;

    unsafe fn raw(&self) -> Result<Raw> {
        // SAFETY: the caller keeps the same terms.
        reshape(unsafe { self.buffer.raw() }?, &self.shape)
    }

    fn allocate(&self, shape: &[usize]) -> Result<B::Owned> {
        self.buffer.allocate(shape)
    }
}

// SAFETY: as above.
unsafe impl<B: BufferMut> BufferMut for Shaped<B> {
    unsafe fn raw_mut(&mut self) -> Result<Raw> {
        // SAFETY: the caller keeps the same terms.
        let raw = unsafe { self.buffer.raw_mut() }?;
        reshape(raw, &self.shape)
    }
}
