//! Buffers that the transports can reach directly.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use halay_core::{Element, Result};
use halay_transport::shm::{Arena, SharedBuffer};
use halay_verbs::Memory;

use crate::{Buffer, BufferMut, World};
use halay_runtime::call::out_of_memory;

/// Elements from [`World::alloc`]. It is a slice like any other, and may outlive its world.
pub struct Allocation<T> {
    memory: Backing,
    element: PhantomData<T>,
}

enum Backing {
    Private(Memory),
    Shared(SharedBuffer),
}

impl World {
    /// `count` zeros that travel with fewer copies. Ranks on one host reduce them where they lie,
    /// and they stay registered for RDMA.
    ///
    /// It is slow, so keep the buffer for many calls. Other ranks need not call it, and where it
    /// cannot help it is ordinary memory.
    ///
    /// Ranks reduce such buffers directly when all of these hold:
    ///
    /// - The call is an allreduce in place, ordered or named, of 16 KiB or more in all.
    /// - It has no scaling, compression, integer average or joined rank, and `HALAY_ALGO` is unset.
    /// - The set has up to 64 ranks, all on one host, and belongs to the world that made the
    ///   buffer.
    /// - The tensor lies in such a buffer on every rank. A slice will do, so one allocation can
    ///   hold all gradients.
    ///
    /// Anything else is copied as usual, and [`counters`](crate::ProcessSet::counters) says in
    /// `shared_bytes` how much was not. After 16 large calls with nothing shared, ranks check only
    /// every 16th call. A named call gives the same bits either way, and an ordered call sums as
    /// the `circulant` algorithm does.
    ///
    /// Ranks map each other's buffers through `/proc`, so they need one user and one PID namespace.
    /// Otherwise they warn once, and copy. What a forked child writes to a buffer stays in the
    /// child.
    ///
    /// When a call fails, its buffer is made private before the call returns, so that no rank can
    /// write to it later. The old pages stay in use until the world and all its buffers are gone.
    /// If the system refuses to make it private, the process says so and ends.
    ///
    /// Halay's adapters do not move gradients into such buffers. PyTorch, TensorFlow, candle and
    /// burn allocate them afresh in each backward pass, and the copy would cost more than it saves.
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
        if !self.context().shares_memory_with_all() {
            self.job().session.register(&mut memory);
        }
        let shared = if memory.is_registered() { None } else { self.allocate_shared(bytes) };
        let memory = shared.map_or(Backing::Private(memory), Backing::Shared);
        Ok(Allocation { memory, element: PhantomData })
    }

    fn allocate_shared(&self, bytes: usize) -> Option<SharedBuffer> {
        let job = self.job();
        if self.local_size() == 1 || job.check_process().is_err() {
            return None;
        }
        let arena = job.arena.get_or_init(|| Arena::new(getrandom::u64().ok()?).ok());
        arena.as_ref()?.allocate(bytes).ok()
    }
}

impl<T> Allocation<T> {
    /// Whether it is registered with this rank's RDMA devices.
    pub fn is_registered(&self) -> bool {
        matches!(&self.memory, Backing::Private(memory) if memory.is_registered())
    }
}

impl<T: Element> Deref for Allocation<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_slice(match &self.memory {
            Backing::Private(memory) => memory.bytes(),
            Backing::Shared(buffer) => buffer.bytes(),
        })
    }
}

impl<T: Element> DerefMut for Allocation<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(match &mut self.memory {
            Backing::Private(memory) => memory.bytes_mut(),
            Backing::Shared(buffer) => buffer.bytes_mut(),
        })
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
