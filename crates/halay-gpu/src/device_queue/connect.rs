//! Making a set's communicator when its first batch's turn comes, and proving it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use halay_core::{DType, Error, ErrorKind, Log, Op, Result};
use halay_cuda::Stream;
use halay_cuda::nccl::{Communicator, Transfer, UniqueId};

use super::DeviceQueue;
use super::issuer::Turn;
use halay_runtime::context::Context;

const PROOF_WORDS: usize = 256;

#[derive(Clone)]
pub(super) struct Connected {
    pub communicator: Arc<Communicator>,
    /// Its own, where NCCL keeps kernels on several streams from deadlock.
    pub stream: Option<Arc<Stream>>,
    pub suits_any_thread: bool,
}

impl DeviceQueue {
    pub(super) fn connect(&self, context: &Context, id: UniqueId, turn: &mut Turn) -> Result<()> {
        self.check_health()?;
        let (nccl, start) = (self.nccl(context)?, Instant::now());
        let stream = nccl.orders_launches().then(|| Stream::new(&self.device)).transpose()?;
        let place = (context.rank, context.size());
        let communicator = Arc::new(Communicator::start(nccl, Some(&self.device), id, place)?);
        let connected = turn.connected.insert(Connected {
            communicator: communicator.clone(),
            stream: stream.map(Arc::new),
            suits_any_thread: !nccl.binds_calls_to_threads(),
        });
        self.state.lock().communicators.insert(context.id, connected.clone());
        self.poll_start(context, start, "start", || communicator.is_idle())?;
        self.prove(context, &communicator, turn, start)?;
        if context.rank == 0 {
            let (ranks, path) = (context.globals(0..context.size()), nccl.path.display());
            let version = nccl.version;
            Log(context.job.settings.log)
                .info(format_args!("GPU buffers of {ranks} travel by NCCL {version} from {path}"));
        }
        Ok(())
    }

    /// A communicator can start over a network that then carries nothing.
    fn prove(
        &self,
        context: &Context,
        communicator: &Communicator,
        turn: &mut Turn,
        start: Instant,
    ) -> Result<()> {
        let (stream, workspace) = (self.stream_of(&turn.connected), self.workspace(context)?);
        let (own, ranks) = ([context.rank as u64 + 1; PROOF_WORDS], context.size() as u64);
        let (at, bytes) = (workspace.fusion.address(), size_of_val(&own));
        let pinned = turn.pinned.insert(self.pinned(bytes)?);
        pinned.contents()[..bytes].copy_from_slice(bytemuck::bytes_of(&own));
        let (count, dtype, op) = (PROOF_WORDS, DType::U64, Op::Sum);
        let what = "finish a first small allreduce";
        workspace.await_fusion_buffer(stream)?;
        // SAFETY: the fusion buffer is this turn's, and so is the pinned memory, which is read only
        // once the copy has passed.
        unsafe {
            stream.to_gpu(at, pinned, 0, bytes)?;
            communicator
                .enqueue(stream, &[Transfer::Allreduce { from: at, to: at, count, dtype, op }])?;
            self.poll_start(context, start, what, || communicator.is_idle())?;
            stream.to_host(pinned, 0, at, bytes)?;
        }
        let done = stream.mark()?;
        self.poll_start(context, start, what, || {
            communicator.is_idle().and_then(|_| done.has_passed())
        })?;
        // An abort also ends the kernel.
        self.check_health()?;
        let expected = [ranks * (ranks + 1) / 2; PROOF_WORDS];
        if pinned.contents()[..bytes] == *bytemuck::bytes_of(&expected) {
            return Ok(());
        }
        Err(unproven(context, "gave a wrong sum in a first small allreduce"))
    }

    /// `what` must be over within the start-up timeout, which began at `start`.
    fn poll_start(
        &self,
        context: &Context,
        start: Instant,
        what: &str,
        is_over: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        self.poll(|| match (is_over()?, context.job.settings.start_timeout) {
            (false, Some(limit)) if start.elapsed() > limit => {
                let seconds = limit.as_secs_f64();
                Err(unproven(
                    context,
                    &format!("did not {what} in {seconds} s (HALAY_START_TIMEOUT)"),
                ))
            }
            (is_over, _) => Ok(is_over),
        })
    }
}

fn unproven(context: &Context, what: &str) -> Error {
    let ranks = context.globals(0..context.size());
    let paths = context.job.session.topology().paths();
    let proven = [("NCCL_SOCKET_IFNAME", &paths.interfaces), ("NCCL_IB_HCA", &paths.rdma_ports)];
    let proven: String = (proven.iter().filter(|(_, names)| !names.is_empty()))
        .map(|(variable, names)| format!("{variable}=={}, ", names.join(",")))
        .collect();
    let message = format!(
        "NCCL among {ranks} {what}; set NCCL_DEBUG=INFO to see its paths, try {proven}\
         NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, or set HALAY_GPU=host to do without NCCL"
    );
    Error::new(ErrorKind::Device, message)
}
