//! What fusion needs on the GPU.

use std::sync::Arc;

use halay_core::Result;
use halay_cuda::Memory;
use halay_cuda::packing::{Packer, Segment};

use super::DeviceQueue;
use halay_runtime::context::Context;

/// The most in one launch, unless a job has more ranks.
const SEGMENTS: usize = 16_384;
const LEAST_FUSION_BYTES: usize = 1 << 20;
/// Every rank of a reduce-scatter needs a piece of the fusion buffer.
const LEAST_BYTES_PER_RANK: usize = 64;

/// All of it is used on the main stream alone, so one batch at a time.
pub struct Workspace {
    pub packer: Packer,
    pub table: Memory,
    pub fusion: Memory,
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
        let table = Memory::new(device, SEGMENTS.max(ranks) * size_of::<Segment>())?;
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
        Ok(workspace.insert(Arc::new(Workspace { packer, table, fusion })).clone())
    }
}

impl Workspace {
    /// How many segments fit every rank's table.
    pub fn segments(&self) -> usize {
        self.table.bytes() / size_of::<Segment>()
    }
}
