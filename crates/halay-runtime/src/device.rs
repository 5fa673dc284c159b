//! A rank's accelerator, and the choice between its back end and the host's.

use std::any::Any;
use std::mem;
use std::sync::{Arc, Weak};

use halay_core::Result;
use halay_transport::{Channel, Fault, Progress};

use crate::backend::{Backend, Style};
use crate::call::{DeviceBuffers, Tensor, lack_of_device};
use crate::context::{Context, Job, Traffic};
use crate::host::HostBackend;
use crate::signature::Signature;

/// Absent from a program that was built with none.
pub type SharedDevice = Option<Arc<dyn Device>>;

/// Held by a call on a device that needs no stamp, since its rank has used no other channel there.
pub type Exemption = Arc<()>;

/// It costs nothing until a buffer lies on it.
pub trait Device: DeviceBuffers + Any {
    /// The back end of a channel. It passes calls in host memory on to `host`.
    fn backend(
        self: Arc<Self>,
        context: Weak<Context>,
        channel: u64,
        host: HostBackend,
    ) -> Box<dyn Backend>;

    /// Notes a call on `channel`, which is to keep any exemption until it has ended.
    fn exempt(&self, context: &Context, channel: u64) -> Option<Exemption>;

    /// Waits for the work that these `sets` have enqueued, unless that fails.
    fn synchronize(&self, sets: &[u64]) -> Result<()>;

    /// The same before leaving, which other ranks count on, even after a failure.
    fn drain(&self, sets: &[u64]);

    /// Frees what these `sets` hold, once they are drained.
    fn close(&self, job: &Job, sets: &[u64]);
}

/// The host's back end until a call is on a device, so that a job with none has it inlined.
pub(crate) struct Dispatcher {
    current: ActiveBackend,
    device: SharedDevice,
    context: Weak<Context>,
    channel: u64,
}

#[expect(clippy::large_enum_variant, reason = "a box would slow every call on the host")]
enum ActiveBackend {
    Host(HostBackend),
    Device(Box<dyn Backend>),
    Changing,
}

macro_rules! dispatch {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match &mut $self.current {
            ActiveBackend::Host(host) => host.$method($($argument),*),
            ActiveBackend::Device(device) => device.$method($($argument),*),
            ActiveBackend::Changing => unreachable!("the change cannot fail"),
        }
    };
}

impl Dispatcher {
    pub fn new(context: &Arc<Context>, device: &SharedDevice, traffic: Traffic) -> Self {
        let (current, channel) = (
            ActiveBackend::Host(HostBackend::new(context, traffic)),
            context.channel_number(traffic),
        );
        Dispatcher { current, device: device.clone(), context: Arc::downgrade(context), channel }
    }

    #[cold]
    fn change_to_device(&mut self) -> Result<()> {
        let device = self.device.clone().ok_or_else(lack_of_device)?;
        self.current = match mem::replace(&mut self.current, ActiveBackend::Changing) {
            ActiveBackend::Host(host) => {
                ActiveBackend::Device(device.backend(self.context.clone(), self.channel, host))
            }
            changed => changed,
        };
        Ok(())
    }
}

impl Backend for Dispatcher {
    #[inline(always)]
    fn start(
        &mut self,
        context: &Context,
        signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        if signature.operation.on_gpu && matches!(self.current, ActiveBackend::Host(_)) {
            self.change_to_device().map_err(Fault::Own)?;
        }
        dispatch!(self.start(context, signature, style, tensors))
    }

    #[inline(always)]
    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault> {
        dispatch!(self.advance(context, tensors))
    }

    fn blocked_on(&mut self) -> &mut Channel {
        dispatch!(self.blocked_on())
    }

    fn close(&mut self) {
        dispatch!(self.close())
    }
}
