//! The things on a GPU that collectives read and write.
#![allow(unsafe_code)]

use std::sync::Arc;

use halay_core::Result;

use halay_cuda::{Device, Memory};

use crate::raw::{Raw, bytes_in};

/// Contiguous elements on a GPU that a collective can read: a cudarc slice or view, a [`Raw`], a
/// `Shaped` one of those, or a pointer to one. A binding implements it for its framework's
/// tensor, so that outputs come from the framework's allocator.
///
/// # Safety
/// While the buffer lives, what [`raw`](Self::raw) returns must meet the terms of [`Raw::new`].
pub unsafe trait Buffer: Sync {
    /// What an output is, where a collective allocates one.
    type Owned: BufferMut + Send + 'static;

    /// Says where the elements are.
    ///
    /// # Safety
    /// The result may only be read through, and only while `self` is borrowed.
    unsafe fn raw(&self) -> Result<Raw>;

    /// Allocates a buffer of this `shape`, of the same type and on the same GPU. Its contents may
    /// be anything. For a named call, any thread may be the one that asks.
    fn allocate(&self, shape: &[usize]) -> Result<Self::Owned>;
}

/// A [`Buffer`] that a collective can also write.
///
/// # Safety
/// As for [`Buffer`], and no other buffer of a call may overlap this one.
pub unsafe trait BufferMut: Buffer {
    /// Says where the elements are.
    ///
    /// # Safety
    /// The result may be used only while `self` is borrowed.
    unsafe fn raw_mut(&mut self) -> Result<Raw>;
}

/// What a collective allocated on the GPU.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output<B> {
    /// The rows, in the order of the ranks that they came from.
    pub buffer: B,
    /// How many came from each rank. After a reduce-scatter, how many each rank got.
    pub rows: Vec<usize>,
}

// SAFETY: whoever made it agreed to the terms.
unsafe impl Buffer for Raw {
    type Owned = Raw;

    unsafe fn raw(&self) -> Result<Raw> {
        Ok(Raw { shape: self.shape.clone(), owner: self.owner.clone(), ..*self })
    }

    fn allocate(&self, shape: &[usize]) -> Result<Raw> {
        let memory = Memory::new(&Device::open(self.device)?, bytes_in(shape, self.dtype)?)?;
        let (address, shape) = (memory.address(), shape.into());
        Ok(Raw { address, shape, owner: Some(Arc::new(memory)), tracker: None, ..*self })
    }
}

// SAFETY: as above.
unsafe impl BufferMut for Raw {
    unsafe fn raw_mut(&mut self) -> Result<Raw> {
        // SAFETY: the borrow is exclusive, so writing is allowed too.
        unsafe { self.raw() }
    }
}

macro_rules! pointers {
    (read $($pointer:ty),*; write $($unique:ty),*) => {
        // SAFETY: what it points to lives as long as it does.
        $(unsafe impl<B: Buffer + Send> Buffer for $pointer {
            type Owned = B::Owned;

            unsafe fn raw(&self) -> Result<Raw> {
                // SAFETY: the caller keeps the same terms.
                unsafe { B::raw(self) }
            }

            fn allocate(&self, shape: &[usize]) -> Result<B::Owned> {
                B::allocate(self, shape)
            }
        })*

        // SAFETY: as above, and the pointer is unique.
        $(unsafe impl<B: BufferMut + Send> BufferMut for $unique {
            unsafe fn raw_mut(&mut self) -> Result<Raw> {
                // SAFETY: the caller keeps the same terms.
                unsafe { B::raw_mut(self) }
            }
        })*
    };
}

pointers!(read &B, &mut B, Box<B>, Arc<B>; write &mut B, Box<B>);
