//! The thread that hands batches to NCCL, and makes each set's communicator with its first.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{DType, Error, ErrorKind, Log, Op, Result};
use halay_cuda::Pinned;
use halay_cuda::nccl::{Communicator, Transfer, UniqueId};
use parking_lot::MutexGuard;

use super::{DeviceQueue, Origin};
use crate::handover::StreamHandover;
use halay_runtime::context::Context;

/// NCCL enqueues on a thread of its own, which mostly takes less than this.
const AWAKE: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(200);
const PROOF_WORDS: usize = 256;

/// A batch that is ready for its turn.
pub struct Task {
    pub origin: Origin,
    /// Absent in a set of one, which needs no NCCL.
    pub id: Option<UniqueId>,
    pub handovers: Vec<Arc<StreamHandover>>,
    pub work: Work,
}

type Work = Box<dyn FnOnce(&mut StreamAccess) -> Result<()> + Send>;

/// A batch's turn at the main stream.
pub struct StreamAccess<'a> {
    pub device_queue: &'a DeviceQueue,
    pub context: &'a Context,
    communicator: Option<Arc<Communicator>>,
    /// Kept until the batch is done.
    pinned: Vec<Pinned>,
}

impl DeviceQueue {
    /// See [`Order`](super::Order).
    pub fn propose(&self, channel: u64) -> u64 {
        self.state.lock().order.propose(channel)
    }

    pub fn fix(&self, channel: u64, stamp: u64) {
        let mut state = self.state.lock();
        state.order.fix(channel, stamp);
        self.to_issuer.notify_one();
    }

    pub fn enqueue(&self, task: Task) {
        self.state.lock().order.fill(task.origin.channel, task);
        self.to_issuer.notify_one();
    }

    /// How the task of `channel` went, once it is on the stream.
    pub fn take_outcome(&self, channel: u64) -> Option<Result<()>> {
        self.state.lock().outcomes.remove(&channel)
    }

    /// Afterwards, the batch of `channel` has either no work on the GPU or an event for its end.
    pub fn withdraw(&self, channel: u64) {
        let mut state = self.state.lock();
        let unissued = state.order.withdraw(channel);
        self.to_issuer.notify_one();
        while state.issuing.as_ref().is_some_and(|origin| origin.channel == channel) {
            self.changed.wait(&mut state);
        }
        state.outcomes.remove(&channel);
        drop(state);
        drop(unissued);
    }

    pub(super) fn run_issuer(&self) {
        self.device.driver().ignore_captures();
        let mut state = self.state.lock();
        while !state.is_stopping {
            if !state.retired.is_empty() {
                let retired = std::mem::take(&mut state.retired);
                MutexGuard::unlocked(&mut state, || drop(retired));
            } else if let Some(task) = state.order.pop() {
                if !state.needs_watching() {
                    self.to_watch.notify_one();
                }
                state.issuing = Some(task.origin.clone());
                MutexGuard::unlocked(&mut state, || self.serve(task));
            } else {
                self.to_issuer.wait(&mut state);
            }
        }
    }

    fn serve(&self, task: Task) {
        let (channel, context) = (task.origin.channel, task.origin.context.upgrade());
        let outcome = context.as_ref().map_or(Ok(()), |context| self.issue(context, task));
        let mut state = self.state.lock();
        state.issuing = None;
        state.outcomes.insert(channel, outcome);
        drop(state);
        self.changed.notify_all();
        context.inspect(|context| context.job.session.wake_sleepers());
    }

    fn issue(&self, context: &Context, Task { origin, id, handovers, work }: Task) -> Result<()> {
        self.check_health()?;
        let mut issue =
            StreamAccess { device_queue: self, context, communicator: None, pinned: Vec::new() };
        let issued = (id.map_or(Ok(()), |id| issue.connect(id)))
            .and_then(|()| handovers.iter().try_for_each(|handover| handover.precede(&self.main)))
            .and_then(|()| work(&mut issue))
            .map_err(|error| self.fail(context, error));
        // The batch's end can be marked only once NCCL has stopped putting kernels on the stream.
        issue.communicator.filter(|_| issued.is_err()).inspect(|communicator| communicator.abort());
        let launched = self.launch(&self.main, origin, handovers, issue.pinned);
        issued.and(launched.map_err(|error| self.fail(context, error)))
    }

    pub fn check_health(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }
}

impl StreamAccess<'_> {
    /// Puts `transfers` on the main stream, as one group. In a set of one, there are none to make.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`].
    pub unsafe fn transfer(&self, transfers: &[Transfer]) -> Result<()> {
        let Some(communicator) = self.communicator.as_ref().filter(|_| !transfers.is_empty())
        else {
            return Ok(());
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { communicator.enqueue(&self.device_queue.main, transfers) }?;
        self.poll(None, || communicator.is_idle())
    }

    pub fn has_peers(&self) -> bool {
        self.communicator.is_some()
    }

    /// Enqueues a copy of `bytes` to `address`, and returns where on the host they are kept.
    ///
    /// # Safety
    /// That memory must be for the main stream alone, and outlast the device queue's work.
    pub unsafe fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<usize> {
        let (mut pinned, place) = (self.device_queue.pinned(bytes.len())?, self.pinned.len());
        pinned.contents()[..bytes.len()].copy_from_slice(bytes);
        self.pinned.push(pinned);
        // SAFETY: `Enqueued` keeps the pinned memory, and the caller vouches for the rest.
        unsafe { self.device_queue.main.to_gpu(address, &self.pinned[place], 0, bytes.len()) }?;
        Ok(place)
    }

    fn connect(&mut self, id: UniqueId) -> Result<()> {
        let (device_queue, context) = (self.device_queue, self.context);
        self.communicator = device_queue.state.lock().communicators.get(&context.id).cloned();
        if self.communicator.is_some() {
            return Ok(());
        }
        let (nccl, place) = (device_queue.nccl(context)?, (context.rank, context.size()));
        let communicator =
            Arc::new(Communicator::start(nccl, Some(&device_queue.device), id, place)?);
        device_queue.state.lock().communicators.insert(context.id, communicator.clone());
        self.communicator = Some(communicator.clone());
        let start = Instant::now();
        self.poll(Some((start, "start")), || communicator.is_idle())?;
        self.prove(&communicator, start)?;
        if context.rank == 0 {
            let (ranks, path) = (context.globals(0..context.size()), nccl.path.display());
            let version = nccl.version;
            Log(context.job.settings.log)
                .info(format_args!("GPU buffers of {ranks} travel by NCCL {version} from {path}"));
        }
        Ok(())
    }

    /// A communicator can start over a network that then carries nothing.
    fn prove(&mut self, communicator: &Communicator, start: Instant) -> Result<()> {
        let (main, ranks) = (&self.device_queue.main, self.context.size() as u64);
        let own = [self.context.rank as u64 + 1; PROOF_WORDS];
        let (at, bytes) =
            (self.device_queue.workspace(self.context)?.fusion.address(), size_of_val(&own));
        let (count, dtype, op) = (PROOF_WORDS, DType::U64, Op::Sum);
        let deadline = Some((start, "finish a first small allreduce"));
        // SAFETY: the fusion buffer is the main stream's, and `Enqueued` keeps the pinned memory,
        // which is read only once the copy has passed.
        let place = unsafe {
            let place = self.upload(at, bytemuck::bytes_of(&own))?;
            communicator
                .enqueue(main, &[Transfer::Allreduce { from: at, to: at, count, dtype, op }])?;
            self.poll(deadline, || communicator.is_idle())?;
            main.to_host(&self.pinned[place], 0, at, bytes).map(|()| place)?
        };
        let done = main.mark()?;
        self.poll(deadline, || communicator.is_idle().and_then(|_| done.has_passed()))?;
        // An abort also ends the kernel.
        self.device_queue.check_health()?;
        let expected = [ranks * (ranks + 1) / 2; PROOF_WORDS];
        if self.pinned[place].contents()[..bytes] == *bytemuck::bytes_of(&expected) {
            return Ok(());
        }
        Err(self.unproven("gave a wrong sum in a first small allreduce"))
    }

    /// A `deadline` has when the start-up timeout began, and what must be done by its end.
    fn poll(
        &self,
        deadline: Option<(Instant, &str)>,
        is_over: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        let (since, limit) = (Instant::now(), self.context.job.settings.start_timeout);
        while !is_over()? {
            self.device_queue.check_health()?;
            if let Some(((start, what), limit)) = deadline.zip(limit)
                && start.elapsed() > limit
            {
                let seconds = limit.as_secs_f64();
                return Err(
                    self.unproven(&format!("did not {what} in {seconds} s (HALAY_START_TIMEOUT)"))
                );
            }
            if since.elapsed() < AWAKE { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    fn unproven(&self, what: &str) -> Error {
        let ranks = self.context.globals(0..self.context.size());
        let paths = self.context.job.session.topology().paths();
        let proven =
            [("NCCL_SOCKET_IFNAME", &paths.interfaces), ("NCCL_IB_HCA", &paths.rdma_ports)];
        let proven: String = (proven.iter().filter(|(_, names)| !names.is_empty()))
            .map(|(variable, names)| format!("{variable}=={}, ", names.join(",")))
            .collect();
        let message = format!(
            "NCCL among {ranks} {what}; set NCCL_DEBUG=INFO to see its paths, try {proven}\
             NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, or set HALAY_GPU=host to do without NCCL"
        );
        Error::new(ErrorKind::Device, message)
    }
}
