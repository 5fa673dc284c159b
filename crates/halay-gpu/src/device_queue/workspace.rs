//! What fusion needs on the GPU.

use std::sync::Arc;

use halay_core::Result;
use halay_cuda::packing::Packer;
use halay_cuda::{Event, Memory, Stream};
use parking_lot::Mutex;

use super::DeviceQueue;
use halay_runtime::context::Context;

const LEAST_FUSION_BYTES: usize = 1 << 20;
/// Every rank of a reduce-scatter needs a piece of the fusion buffer.
const LEAST_BYTES_PER_RANK: usize = 64;

pub struct Workspace {
    pub packer: Packer,
    pub fusion: Memory,
    /// The stream that last had the fusion buffer, and when it is done with that.
    last_use: Mutex<Option<(usize, Arc<Event>)>>,
}

impl DeviceQueue {
    /// Makes it on first use. The fusion buffer shrinks to leave at least half of what is free.
    pub fn workspace(&self, context: &Context) -> Result<Arc<Workspace>> {
        let mut workspace = self.workspace.lock();
        if let Some(workspace) = &*workspace {
            return Ok(workspace.clone());
        }
        let (device, ranks) = (&self.device, context.job.session.topology().size());
        let packer = Packer::load(device)?;
        let least = LEAST_FUSION_BYTES.max(ranks * LEAST_BYTES_PER_RANK);
        let wanted = least.max(context.fusion_bytes as usize);
        let mut bytes = wanted.min(device.room()?.free / 2).max(least);
        let fusion = loop {
            match Memory::new(device, bytes) {
                Err(_) if bytes > least => bytes = least.max(bytes / 2),
                outcome => break outcome?,
            }
        };
        if bytes < wanted {
            let message = format_args!(
                "{} shrank its fusion buffer from {wanted} to {bytes} bytes, as {device} is short \
                 of memory; free some, or lower HALAY_FUSION_BYTES",
                context.own_label()
            );
            self.announce(context, "memory", message);
        }
        Ok(workspace
            .insert(Arc::new(Workspace { packer, fusion, last_use: Mutex::default() }))
            .clone())
    }
}

impl Workspace {
    /// Holds the later work of `stream` until no other has the fusion buffer.
    pub(super) fn await_fusion_buffer(&self, stream: &Stream) -> Result<()> {
        match self.last_use.lock().clone() {
            Some((user, done)) if user != stream.handle() as usize => stream.follow(&done),
            _ => Ok(()),
        }
    }

    pub(super) fn free_fusion_buffer_at(&self, stream: &Stream, done: &Arc<Event>) {
        *self.last_use.lock() = Some((stream.handle() as usize, done.clone()));
    }
}
