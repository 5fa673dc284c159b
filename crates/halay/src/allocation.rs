//! Buffers that the transports can reach directly.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use halay_core::{Element, Result};
use halay_verbs::Memory;

use crate::call::out_of_memory;
use crate::{Buffer, BufferMut, World};

/// Elements from [`World::alloc`]. It is a slice like any other, and may outlive its world.
pub struct Allocation<T> {
    memory: Memory,
    element: PhantomData<T>,
}

impl World {
    /// `count` zeros, which RDMA links send from where they lie, and not by way of a copy.
    ///
    /// Other ranks need not call it. It is slow, and locks the memory, so keep the buffer for many
    /// calls. In a job with no RDMA, or beyond the limit on locked memory, it is ordinary memory.
    ///
    /// ```
    /// let world = halay::init()?;
    /// let mut gradient = world.alloc::<f32>(1 << 20)?;
    /// gradient.fill(0.5);
    /// world.allreduce(&mut gradient, halay::Op::Average)?;
    /// # assert_eq!((gradient.len(), gradient[7]), (1 << 20, 0.5));
    /// # assert!(world.alloc::<f64>(usize::MAX / 4).is_err());
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn alloc<T: Element>(&self, count: usize) -> Result<Allocation<T>> {
        let bytes = count.saturating_mul(size_of::<T>());
        let mut memory = Memory::new(bytes).map_err(|_| out_of_memory(bytes).during("alloc"))?;
        self.membership.job.session.register(&mut memory);
        Ok(Allocation { memory, element: PhantomData })
    }
}

impl<T> Allocation<T> {
    /// Whether it is registered with this rank's RDMA devices.
    pub fn is_registered(&self) -> bool {
        self.memory.is_registered()
    }
}

impl<T: Element> Deref for Allocation<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_slice(self.memory.bytes())
    }
}

impl<T: Element> DerefMut for Allocation<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(self.memory.bytes_mut())
    }
}

impl<T: Element> Buffer for Allocation<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        self
    }
}

impl<T: Element> BufferMut for Allocation<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element> fmt::Debug for Allocation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocation").field("len", &self.len()).finish_non_exhaustive()
    }
}
