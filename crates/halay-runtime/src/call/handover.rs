//! A call's buffers on a device, between the program's streams and Halay's.

use std::any::Any;
use std::sync::Arc;

use halay_core::Result;
use halay_engine::Operation;

use super::DeviceMemory;
use crate::context::Context;

/// A device, as the check of a call's arguments needs it.
pub trait DeviceBuffers: Send + Sync {
    /// Checks the buffers of a call, and takes them from the program's streams.
    fn borrow(
        &self,
        context: &Context,
        operation: &Operation,
        buffers: &[&DeviceMemory],
    ) -> Result<Arc<dyn Handover>>;
}

pub trait Handover: Any + Send + Sync {
    /// Checks more `buffers` and takes them in. They must outlast [`complete`](Self::complete), or
    /// never be worked on.
    fn add(&self, buffers: &[&DeviceMemory]) -> Result<()>;

    /// Has the program's streams wait for the work. Only the first call does anything.
    fn complete(&self) -> Result<()>;

    /// Makes [`complete`](Self::complete) do nothing, for a caller that chooses a stream at each
    /// wait. Until it has, the buffers' owners alone keep them.
    fn leave_to_caller(&self);

    /// Has `stream` wait for the work of a call that has ended, and lets go of the buffers' owners.
    ///
    /// # Safety
    /// It must be a stream of the device, and the buffers be freed only in its order.
    #[allow(unsafe_code)]
    unsafe fn complete_on(&self, stream: usize) -> Result<()>;

    /// Whether the device has done the work of a call that has ended. It changes no stream.
    fn has_finished(&self) -> Result<bool>;
}
