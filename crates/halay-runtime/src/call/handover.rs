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
}
