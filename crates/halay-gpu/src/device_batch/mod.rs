//! A batch of GPU buffers, from agreement until it is enqueued.
//!
//! It may first run small calls on the CPU, over the host back end's own channel:
//!
//! 1. In a channel's first batch, the members compare cards and choose a path (`path`).
//! 2. In an ordered call they meet, which checks its signature. Negotiation has done that for a
//!    named batch.
//! 3. If any member has used another channel, they agree on a stamp that places the batch in the
//!    job's order. Meeting first means that no rank's order is held up by one that is busy elsewhere.
//! 4. In an uneven call, they exchange row counts and allocate the outputs.
//!
//! Then the device queue issues it (`steps`), or it goes through host memory (`host_staging`).

mod batch_buffers;
mod encoding;
mod host_staging;
mod path;
mod steps;
mod windows;

use std::sync::{Arc, Weak};

use halay_core::{DType, Op, Region};
use halay_cuda::Event;
use halay_engine::{Kind, Operation};
use halay_transport::{Fault, Progress};

use self::batch_buffers::BatchBuffers;
use self::host_staging::HostStaging;
use self::path::{Capabilities, Path, Terms};
pub use self::path::{check_demand, takes_nccl};
use self::steps::Plan;
use super::device_queue::{DeviceQueue, Gpu, Origin, Task};
use super::handover::StreamHandover;
use halay_runtime::backend::{Backend, Style};
use halay_runtime::call::Tensor;
use halay_runtime::context::Context;
use halay_runtime::device::{Device, Exemption};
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
    /// Whether the last batch went through host memory, and where its work ends.
    was_staged: bool,
    last_done: Option<Arc<Event>>,
}

pub struct DeviceBatch {
    origin: Origin,
    style: Style,
    /// Absent on a rank that has joined without ever using a GPU.
    device_queue: Option<Arc<DeviceQueue>>,
    path: Path,
    stage: Stage,
    /// Whether it holds a place in the device queue's order.
    is_placed: bool,
    exemption: Option<Exemption>,
    /// The most bytes that any rank sends another, in an exchange.
    longest: usize,
    round: Round,
}

enum Stage {
    Cards,
    Terms,
    Meeting,
    Stamping,
    /// Through host memory, a batch needs no stamp, but the length of an exchange.
    Measuring,
    /// It needs no round to take its place.
    Exempt,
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
        ChannelState { host, gpu, context, channel, path: None, was_staged: false, last_done: None }
    }
}

impl DeviceBatch {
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
            style,
            device_queue: channel_state.gpu.device_queue(),
            path: Path::Host,
            stage: Stage::Cards,
            is_placed: false,
            exemption: None,
            longest: 0,
            round: Round::default(),
        };
        let device_queue = device_batch.device_queue.as_deref();
        match Path::choose(
            context,
            device_queue,
            &signature.operation,
            style.has_absentees(),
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
        if matches!(self.stage, Stage::Exempt) {
            return self.go_on(context, channel_state, tensors);
        }
        let progress = match (&mut self.stage, &self.device_queue) {
            (Stage::Relaying(host_staging), _) => {
                host_staging.advance(context, &mut channel_state.host)?
            }
            (Stage::Issuing, Some(device_queue)) => {
                let Some(outcome) = device_queue.advance(self.origin.channel) else {
                    return Ok(Progress::Blocked);
                };
                self.is_placed = false;
                // The device queue has told the job already.
                outcome.map(|()| Progress::Done).map_err(Fault::Unopened)?
            }
            _ => {
                let progress = channel_state.host.advance(context, &mut [self.round.tensor()])?;
                if progress == Progress::Done {
                    return self.go_on(context, channel_state, tensors);
                }
                progress
            }
        };
        if progress == Progress::Done {
            channel_state.was_staged = matches!(self.path, Path::Host);
            channel_state.last_done = StreamHandover::of(tensors).first().and_then(|it| it.done());
        }
        Ok(progress)
    }

    /// Its driver is about to sleep.
    pub fn leave_to_issuer(&self) {
        if let (Stage::Issuing, Some(device_queue)) = (&self.stage, &self.device_queue) {
            device_queue.summon();
        }
    }

    /// Follows a round.
    fn go_on(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let (words, channel) = (std::mem::take(&mut self.round.incoming), self.origin.channel);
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
            Stage::Meeting if words[0] != 0 => self.stamp(context, channel_state, tensors),
            Stage::Meeting | Stage::Exempt => {
                device_queue.inspect(|device_queue| _ = device_queue.propose(channel));
                self.is_placed = true;
                self.count(context, channel_state, tensors)
            }
            Stage::Stamping => {
                let [stamp, is_barred, longest] = [0, 1, 2].map(|place| words[place]);
                match device_queue {
                    Some(device_queue) if is_barred == 0 => device_queue.fix(channel, stamp),
                    _ => self.fall_back(context, longest as usize),
                }
                self.count(context, channel_state, tensors)
            }
            Stage::Measuring => {
                self.longest = words[0] as usize;
                self.count(context, channel_state, tensors)
            }
            _ => self.depart(context, channel_state, tensors, &words),
        }
        .map(|()| Progress::Moved)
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

    fn set_out(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        path: Path,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.path = path;
        let (stage, word) = match (path, self.style) {
            (Path::Host, _) => {
                (Stage::Measuring, batch_buffers::longest(context, &self.operation(), tensors))
            }
            (Path::Alone, _) | (_, Style::Batch { has_absentees: false, needs_stamp: false }) => {
                self.stage = Stage::Exempt;
                return Ok(());
            }
            (_, Style::Ordered) => {
                self.exemption = channel_state.gpu.exempt(context, self.origin.channel);
                (Stage::Meeting, self.exemption.is_none().into())
            }
            // A member may still be in that batch, and waiting for its GPU.
            _ if channel_state.was_staged => (Stage::Meeting, 1),
            _ => return self.stamp(context, channel_state, tensors),
        };
        self.begin(context, channel_state, stage, Kind::Allreduce, vec![word as u64])
    }

    fn stamp(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        let (channel, longest) =
            (self.origin.channel, batch_buffers::longest(context, &self.operation(), tensors));
        let allowed = self.device_queue.as_ref().filter(|it| it.sole_channel.allows(channel));
        let stamp = allowed.map(|device_queue| device_queue.propose(channel));
        (self.is_placed, self.exemption) = (stamp.is_some(), None);
        let words = vec![stamp.unwrap_or(0), stamp.is_none().into(), longest as u64];
        self.begin(context, channel_state, Stage::Stamping, Kind::Allreduce, words)
    }

    /// A member has a call pending on another channel, which will take no stamp.
    fn fall_back(&mut self, context: &Context, longest: usize) {
        self.withdraw();
        (self.path, self.longest) = (Path::Host, longest);
        if let Some(device_queue) = self.device_queue.as_ref().filter(|_| context.rank == 0) {
            let message = "a GPU call goes through host memory, since the first calls of another \
                           set or style are still pending";
            device_queue.inform(context, "order", message);
        }
    }

    fn count(
        &mut self,
        context: &Context,
        channel_state: &mut ChannelState,
        tensors: &mut [Tensor],
    ) -> Result<(), Fault> {
        if !self.operation().uneven {
            return self.depart(context, channel_state, tensors, &[]);
        }
        let (kind, counts) = batch_buffers::counts(context, &self.operation(), tensors);
        self.begin(context, channel_state, Stage::Counting, kind, counts)
    }

    fn depart(
        &mut self,
        context: &Context,
        channel_state: &ChannelState,
        tensors: &mut [Tensor],
        counts: &[u64],
    ) -> Result<(), Fault> {
        let (operation, origin) = (self.operation(), self.origin.clone());
        let batch_buffers =
            BatchBuffers::load(context, operation, self.style.has_absentees(), tensors, counts);
        let batch_buffers = batch_buffers.map_err(Fault::Own)?;
        let handovers = StreamHandover::of(tensors);
        // Started calls may share a buffer, and each path has streams of its own.
        let changes_stream = channel_state.was_staged || !self.is_placed;
        if let Some(done) = &channel_state.last_done
            && let Some(first) = handovers.first().filter(|_| self.style == Style::Ordered)
            && changes_stream
        {
            first.start_after(done);
        }

        self.stage = match self.device_queue.as_ref().filter(|_| self.is_placed) {
            Some(device_queue) => {
                let terms = if let Path::Nccl(terms) = self.path { Some(terms) } else { None };
                let Plan { steps, is_fused } =
                    batch_buffers.plan(context, device_queue, terms).map_err(Fault::Own)?;
                let (id, steps) = (terms.map(|terms| terms.id), steps.into_iter());
                device_queue.enqueue(Task { origin, id, handovers, steps, is_fused });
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

    fn withdraw(&mut self) {
        if let Some(device_queue) = &self.device_queue
            && std::mem::take(&mut self.is_placed)
        {
            device_queue.withdraw(self.origin.channel);
        }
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
        self.withdraw();
    }
}
