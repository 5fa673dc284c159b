//! The GPU as the back end of a channel.
//!
//! It takes over from the host's back end at the channel's first call on a GPU, and passes calls in
//! host memory on to that one.

use std::any::Any;
use std::sync::{Arc, Weak};

use halay_core::settings::GpuPath;
use halay_core::{DType, Op, Result};
use halay_engine::{Kind, Operation};
use halay_transport::{Channel, Fault, Progress};

use crate::device_batch::{ChannelState, DeviceBatch, check_demand, takes_nccl};
use crate::device_queue::Gpu;
use crate::handover::{StreamHandover, raws};
use halay_runtime::Set;
use halay_runtime::backend::{Backend, Style};
use halay_runtime::call::{DeviceBuffers, DeviceMemory, Handover, Tensor};
use halay_runtime::context::{Context, Job};
use halay_runtime::device::{Device, Exemption};
use halay_runtime::host::HostBackend;
use halay_runtime::route::{self, Route};
use halay_runtime::signature::Signature;

struct GpuBackend {
    channel_state: ChannelState,
    device_batch: Option<DeviceBatch>,
}

/// How a set's allreduces of this type and operation travel.
pub fn route(set: &Set, dtype: DType, op: Op) -> Route {
    let operation = Operation { reduction: op.into(), ..Operation::new(Kind::Allreduce, dtype) };
    let gpu = set.device().and_then(|device| (device as &dyn Any).downcast_ref::<Gpu>());
    let by_nccl = gpu.is_some_and(|gpu| takes_nccl(gpu, set.context(), &operation));
    route::on_gpu(set.context(), dtype, op, by_nccl)
}

impl DeviceBuffers for Gpu {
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
}

impl Device for Gpu {
    fn backend(
        self: Arc<Self>,
        context: Weak<Context>,
        channel: u64,
        host: HostBackend,
    ) -> Box<dyn Backend> {
        Box::new(GpuBackend {
            channel_state: ChannelState::new(self, context, channel, host),
            device_batch: None,
        })
    }

    /// Under `HALAY_GPU=nccl` there are none, since they can send a batch through host memory.
    fn exempt(&self, context: &Context, channel: u64) -> Option<Exemption> {
        let may = context.job.settings.gpu == GpuPath::Auto && context.size() > 1;
        self.device_queue().filter(|_| may)?.sole_channel.exempt(channel)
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
        self.device_batch.iter().for_each(DeviceBatch::leave_to_issuer);
        self.channel_state.host.blocked_on()
    }

    fn close(&mut self) {
        self.channel_state.host.close();
        self.device_batch = None;
    }
}
