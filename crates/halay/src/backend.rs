//! What carries out calls, below the ordered and the named queues.

use std::any::Any;
use std::mem;
use std::sync::{Arc, Weak};

use halay_core::Result;
use halay_engine::Operation;
use halay_transport::{Channel, Fault, Progress};

use crate::call::{DeviceMemory, Tensor};
use crate::context::{Context, Job, Traffic};
use crate::host::HostBackend;
use crate::signature::Signature;

/// How a call came to be run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Nobody has checked that all ranks make it.
    Ordered,
    /// The ranks agreed on it, and timing decided what it holds.
    Batch { has_absentees: bool },
}

/// Runs one call at a time on one channel, and never blocks.
pub trait Backend: Send {
    fn start(
        &mut self,
        context: &Context,
        signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault>;

    /// `tensors` are those that [`start`](Self::start) was given.
    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault>;

    /// The channel, set to watch what the call waits for.
    fn blocked_on(&mut self) -> &mut Channel;

    /// See [`Executor::catch_up`](halay_transport::Executor::catch_up).
    fn catch_up(&mut self) -> Result<(), Fault>;

    /// Abandons any call, and closes the links.
    fn close(&mut self);
}

/// A rank's accelerator. It costs nothing until a buffer lies on it.
pub trait Device: Any + Send + Sync {
    /// Checks the buffers of a call, and takes them from the program's streams.
    fn borrow(
        &self,
        context: &Context,
        operation: &Operation,
        buffers: &[&DeviceMemory],
    ) -> Result<Arc<dyn Handover>>;

    /// The back end of a channel. It passes calls in host memory on to `host`.
    fn backend(&self, context: Weak<Context>, channel: u64, host: HostBackend) -> Box<dyn Backend>;

    /// Waits for the work that these `sets` have enqueued, unless that fails.
    fn synchronize(&self, sets: &[u64]) -> Result<()>;

    /// The same before leaving, which other ranks count on, even after a failure.
    fn drain(&self, sets: &[u64]);

    /// Frees what these `sets` hold, once they are drained.
    fn close(&self, job: &Job, sets: &[u64]);
}

/// A call's buffers on a device, between the program's streams and Halay's.
pub trait Handover: Any + Send + Sync {
    /// Checks more `buffers` and takes them in. They must outlast [`complete`](Self::complete), or
    /// never be worked on.
    fn add(&self, buffers: &[&DeviceMemory]) -> Result<()>;

    /// Has the program's streams wait for the work. Only the first call does anything.
    fn complete(&self) -> Result<()>;
}

/// The host's back end until a call is on a device, so that a job with none has it inlined.
pub struct Dispatcher {
    current: ActiveBackend,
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
    pub fn new(context: &Arc<Context>, traffic: Traffic) -> Self {
        let (current, channel) = (
            ActiveBackend::Host(HostBackend::new(context, traffic)),
            context.channel_number(traffic),
        );
        Dispatcher { current, context: Arc::downgrade(context), channel }
    }

    #[cold]
    fn change_to(&mut self, device: &dyn Device) {
        self.current = match mem::replace(&mut self.current, ActiveBackend::Changing) {
            ActiveBackend::Host(host) => {
                ActiveBackend::Device(device.backend(self.context.clone(), self.channel, host))
            }
            changed => changed,
        };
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
            self.change_to(context.job.device().map_err(Fault::Own)?);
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

    fn catch_up(&mut self) -> Result<(), Fault> {
        dispatch!(self.catch_up())
    }

    fn close(&mut self) {
        dispatch!(self.close())
    }
}
