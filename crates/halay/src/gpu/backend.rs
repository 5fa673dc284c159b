//! The GPU as the back end of a channel.

use std::any::Any;
use std::sync::{Arc, Weak};

use halay_core::Result;
use halay_engine::Operation;
use halay_transport::{Channel, Fault, Progress};

use super::handover::{StreamHandover, raws};
use super::station::Port;
use super::voyage::{Berth, Voyage, check_demand};
use crate::backend::{Backend, Device, Handover, Style};
use crate::call::{DeviceMemory, Tensor};
use crate::context::{Context, Job};
use crate::runner::Runner;
use crate::signature::Signature;

struct GpuBackend {
    berth: Berth,
    voyage: Option<Voyage>,
}

impl Port {
    pub fn of(job: &Job) -> &Port {
        let device = job.device.as_deref().map(|device| device as &dyn Any);
        device
            .and_then(<dyn Any>::downcast_ref)
            .expect("with this module, every job is made with a GPU")
    }
}

impl Device for Port {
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

    fn backend(&self, context: Weak<Context>, channel: u64, host: Runner) -> Box<dyn Backend> {
        Box::new(GpuBackend { berth: Berth::new(context, channel, host), voyage: None })
    }

    fn synchronize(&self, sets: &[u64]) -> Result<()> {
        Port::synchronize(self, sets)
    }

    fn drain(&self, sets: &[u64]) {
        Port::drain(self, sets);
    }

    fn close(&self, job: &Job, sets: &[u64]) {
        Port::close(self, job, sets);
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
            return self.berth.host.start(context, signature, style, tensors);
        }
        self.berth.host.begin_call(signature, style);
        self.voyage = Some(Voyage::start(context, &mut self.berth, signature, style, tensors)?);
        Ok(())
    }

    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault> {
        let Some(voyage) = &mut self.voyage else {
            return self.berth.host.advance(context, tensors);
        };
        let progress = voyage.advance(context, &mut self.berth, tensors)?;
        self.voyage.take_if(|_| progress == Progress::Done);
        Ok(progress)
    }

    fn blocked_on(&mut self) -> &mut Channel {
        self.berth.host.blocked_on()
    }

    fn catch_up(&mut self) -> Result<(), Fault> {
        self.berth.host.catch_up()
    }

    fn close(&mut self) {
        self.berth.host.close();
        self.voyage = None;
    }
}
