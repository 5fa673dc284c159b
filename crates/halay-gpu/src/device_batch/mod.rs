//! A batch of GPU buffers, from agreement until it is enqueued.
//!
//! It first runs a few small calls on the CPU, over the host back end's own channel:
//!
//! 1. In a channel's first batch, the members compare cards and choose a path (`path`).
//! 2. For NCCL, they meet, and then agree on a stamp that places the batch in the job's order.
//!    Meeting first means that no rank's order is held up by one that is busy elsewhere.
//! 3. In an uneven call, they exchange row counts and allocate the outputs.
//!
//! Then the device queue issues it (`enqueue`), or it goes through host memory (`host_staging`).

mod batch_buffers;
mod enqueue;
mod host_staging;
mod path;
mod windows;

use std::sync::{Arc, Weak};

use halay_core::{DType, Op, Region};
use halay_engine::{Kind, Operation};
use halay_transport::{Fault, Progress};

use self::batch_buffers::BatchBuffers;
use self::host_staging::HostStaging;
use self::path::{Capabilities, Path, Terms};
pub use self::path::{check_demand, takes_nccl};
use super::device_queue::{DeviceQueue, Gpu, Origin, StreamAccess, Task};
use super::handover::StreamHandover;
use halay_runtime::backend::{Backend, Style};
use halay_runtime::call::Tensor;
use halay_runtime::context::Context;
use halay_runtime::host::HostBackend;
use halay_runtime::signature::Signature;

/// What a channel keeps between device batches.
pub struct ChannelState {
    pub host: HostBackend,
    gpu: Arc<Gpu>,
    context: Weak<Context>,
    channel: u64,
    /// For the batches that NCCL could carry. All members learn it in the same batch.
    path: Option<Path>,
}

pub struct DeviceBatch {
    origin: Origin,
    has_absentees: bool,
    /// Absent on a rank that has joined without ever using a GPU.
    device_queue: Option<Arc<DeviceQueue>>,
    path: Path,
    stage: Stage,
    /// Whether it holds a place in the device queue's order.
    is_placed: bool,
    /// The most bytes that any rank sends another, in an exchange.
    longest: usize,
    round: Round,
}

enum Stage {
    Cards,
    Terms,
    Meeting,
    Stamping,
    Counting,
    Issuing,
    Relaying(Box<HostStaging>),
}

/// A small call on the CPU, in which each rank gives pieces of so many words.
#[derive(Default)]
struct Round {
    outgoing: Vec<u64>,
    incoming: Vec<u64>,
    piece: usize,
}

impl ChannelState {
    pub fn new(gpu: Arc<Gpu>, context: Weak<Context>, channel: u64, host: HostBackend) -> Self {
        ChannelState { host, gpu, context, channel, path: None }
    }
}

impl DeviceBatch {
    #[cold]
    pub fn start(
        context: &Context,
        channel_state: &mut ChannelState,
        &signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<DeviceBatch, Fault> {
        let ChannelState { context: weak, channel, path, .. } = &*channel_state;
        let mut device_batch = DeviceBatch {
            origin: Origin { context: weak.clone(), set: context.id, channel: *channel, signature },
            has_absentees: style == Style::Batch { has_absentees: true },
            device_queue: channel_state.gpu.device_queue(),
            path: Path::Host,
            stage: Stage::Cards,
            is_placed: false,
            longest: 0,
            round: Round::default(),
        };
        let device_queue = device_batch.device_queue.as_deref();
        match Path::choose(
            context,
            device_queue,
            &signature.operation,
            device_batch.has_absentees,
            *path,
        ) {
            Some(path) => device_batch.set_out(context, channel_state, path, tensors)?,
            None => {
                let card = Capabilities::own(context, device_queue).map_err(Fault::Own)?;
                device_batch.begin(
                    context,
                    channel_state,
                    Stage::Cards,
                    Kind::Allgather,
                    card.into(),
                )?;
            }
        }
        Ok(device_batch)
    }

    pub fn advance(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        match (&mut self.stage, &self.device_queue) {
            (Stage::Relaying(host_staging), _) => {
                host_staging.advance(context, &mut channel_state.host)
            }
            (Stage::Issuing, Some(device_queue)) => {
                match device_queue.take_outcome(self.origin.channel) {
                    // The device queue has told the job already.
                    Some(outcome) => outcome.map(|()| Progress::Done).map_err(Fault::Unopened),
                    None => Ok(Progress::Blocked),
                }
            }
            _ => {
                let progress = channel_state.host.advance(context, &mut [self.round.tensor()])?;
                match progress {
                    Progress::Done => {
                        self.go_on(context, channel_state, tensors).map(|()| Progress::Moved)
                    }
                    _ => Ok(progress),
                }
            }
        }
    }

    /// Follows a round.
    fn go_on(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        tensors: &mut [Tensor],
    ) -> Result<(), Fault> {
        let (words, operation) = (std::mem::take(&mut self.round.incoming), self.operation());
        let device_queue = self.device_queue.clone();
        match self.stage {
            Stage::Cards => {
                match Terms::offer(context, device_queue.as_deref(), &words).map_err(Fault::Own)? {
                    Some(offer) => {
                        self.begin(context, channel_state, Stage::Terms, Kind::Allreduce, offer)
                    }
                    None => self.settle_on(context, channel_state, Path::Host, tensors),
                }
            }
            Stage::Terms => {
                self.settle_on(context, channel_state, Path::Nccl(Terms::read(&words)), tensors)
            }
            Stage::Meeting => {
                let stamp = device_queue
                    .map_or(0, |device_queue| device_queue.propose(self.origin.channel));
                self.is_placed = true;
                self.begin(context, channel_state, Stage::Stamping, Kind::Allreduce, vec![stamp])
            }
            Stage::Stamping => {
                match device_queue.filter(|_| self.is_placed) {
                    Some(device_queue) => device_queue.fix(self.origin.channel, words[0]),
                    None => self.longest = words[0] as usize,
                }
                if !operation.uneven {
                    return self.depart(context, tensors, &[]);
                }
                let (kind, counts) = batch_buffers::counts(context, &operation, tensors);
                self.begin(context, channel_state, Stage::Counting, kind, counts)
            }
            _ => self.depart(context, tensors, &words),
        }
    }

    fn settle_on(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        path: Path,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        channel_state.path = Some(path);
        self.set_out(context, channel_state, path, tensors)
    }

    /// Through host memory, a batch needs no stamp, and that round finds its length instead.
    fn set_out(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        path: Path,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.path = path;
        let (stage, word) = match path {
            Path::Host => {
                (Stage::Stamping, batch_buffers::longest(context, &self.operation(), tensors))
            }
            _ => (Stage::Meeting, 0),
        };
        self.begin(context, channel_state, stage, Kind::Allreduce, vec![word as u64])
    }

    fn depart(
        &mut self,
        context: &Context,
        tensors: &mut [Tensor],
        counts: &[u64],
    ) -> Result<(), Fault> {
        let (operation, origin) = (self.operation(), self.origin.clone());
        let batch_buffers =
            BatchBuffers::load(context, operation, self.has_absentees, tensors, counts);
        let batch_buffers = batch_buffers.map_err(Fault::Own)?;
        let handovers = StreamHandover::of(tensors);

        self.stage = match self.device_queue.as_ref().filter(|_| self.is_placed) {
            Some(device_queue) => {
                let terms = if let Path::Nccl(terms) = self.path { Some(terms) } else { None };
                let (id, capacity) = terms.map(|terms| (terms.id, terms.capacity)).unzip();
                let work = Box::new(move |issue: &mut StreamAccess| {
                    batch_buffers.enqueue(issue, capacity)
                });
                device_queue.enqueue(Task { origin, id, handovers, work });
                Stage::Issuing
            }
            None => {
                let device_queue = self.device_queue.clone();
                let host_staging = HostStaging::start(
                    device_queue,
                    origin,
                    handovers,
                    &batch_buffers,
                    self.longest,
                );
                Stage::Relaying(Box::new(host_staging.map_err(Fault::Own)?))
            }
        };
        Ok(())
    }

    /// An allreduce takes the greatest of each word.
    fn begin(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        stage: Stage,
        kind: Kind,
        outgoing: Vec<u64>,
    ) -> Result<(), Fault> {
        let piece = outgoing.len() / if kind == Kind::Alltoall { context.size() } else { 1 };
        let incoming = vec![0; piece * if kind == Kind::Allreduce { 1 } else { context.size() }];
        (self.stage, self.round) = (stage, Round { outgoing, incoming, piece });
        let operation = Operation { reduction: Op::Max.into(), ..Operation::new(kind, DType::U64) };
        channel_state.host.start_part(context, &operation, Style::Ordered, &[self.round.tensor()])
    }

    fn operation(&self) -> Operation {
        self.origin.signature.operation
    }
}

impl Round {
    fn tensor(&mut self) -> Tensor<'_> {
        Tensor::new(Region::apart(&self.outgoing, &mut self.incoming), self.piece, size_of::<u64>())
    }
}

impl Drop for DeviceBatch {
    fn drop(&mut self) {
        if let Some(device_queue) = self.device_queue.as_ref().filter(|_| self.is_placed) {
            device_queue.withdraw(self.origin.channel);
        }
    }
}
