//! The GPU as the back end of a channel.

use std::any::Any;
use std::sync::{Arc, Weak};

use halay_core::Result;
use halay_engine::Operation;
use halay_transport::{Channel, Fault, Progress};

use super::device_batch::{ChannelState, DeviceBatch, check_demand};
use super::device_queue::Gpu;
use super::handover::{StreamHandover, raws};
use crate::backend::{Backend, Device, Handover, Style};
use crate::call::{DeviceMemory, Tensor};
use crate::context::{Context, Job};
use crate::host::HostBackend;
use crate::signature::Signature;

struct GpuBackend {
    channel_state: ChannelState,
    device_batch: Option<DeviceBatch>,
}

impl Gpu {
    pub fn of(job: &Job) -> &Gpu {
        let device = job.device.as_deref().map(|device| device as &dyn Any);
        device
            .and_then(<dyn Any>::downcast_ref)
            .expect("with this module, every job is made with a GPU")
    }
}

impl Device for Gpu {
    fn borrow(
        &self,
        context: &Context,
        operation: &Operation,
        buffers: &[&DeviceMemory],
    ) -> Result<Arc<dyn Handover>> {
        check_demand(context, operation)?;
        let number = raws(buffers).next().map_or(0, |first| first.device);
        let handover = StreamHandover::new(&self.open(number)?.device);
        handover.add(buffers)?;
        Ok(handover)
    }

    fn backend(&self, context: Weak<Context>, channel: u64, host: HostBackend) -> Box<dyn Backend> {
        Box::new(GpuBackend {
            channel_state: ChannelState::new(context, channel, host),
            device_batch: None,
        })
    }

    fn synchronize(&self, sets: &[u64]) -> Result<()> {
        Gpu::synchronize(self, sets)
    }

    fn drain(&self, sets: &[u64]) {
        Gpu::drain(self, sets);
    }

    fn close(&self, job: &Job, sets: &[u64]) {
        Gpu::close(self, job, sets);
    }
}

impl Backend for GpuBackend {
    fn start(
        &mut self,
        context: &Context,
        signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        if !signature.operation.on_gpu {
            return self.channel_state.host.start(context, signature, style, tensors);
        }
        self.channel_state.host.begin_call(signature, style);
        self.device_batch =
            Some(DeviceBatch::start(context, &mut self.channel_state, signature, style, tensors)?);
        Ok(())
    }

    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault> {
        let Some(device_batch) = &mut self.device_batch else {
            return self.channel_state.host.advance(context, tensors);
        };
        let progress = device_batch.advance(context, &mut self.channel_state, tensors)?;
        self.device_batch.take_if(|_| progress == Progress::Done);
        Ok(progress)
    }

    fn blocked_on(&mut self) -> &mut Channel {
        self.channel_state.host.blocked_on()
    }

    fn catch_up(&mut self) -> Result<(), Fault> {
        self.channel_state.host.catch_up()
    }

    fn close(&mut self) {
        self.channel_state.host.close();
        self.device_batch = None;
    }
}
