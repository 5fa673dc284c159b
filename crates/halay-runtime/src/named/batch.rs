//! A named call between submission and completion, and the batch that carries it.

use std::sync::Arc;
use std::time::Duration;

use halay_core::{DType, Error};
use halay_engine::{Arrival, Entry, Kind, Operation};
use halay_transport::{Fault, Progress};
use smallvec::SmallVec;

use crate::backend::{Backend, Style};
use crate::call::Tensor;
use crate::context::{Context, Traffic};
use crate::counters::Counters;
use crate::device::{Dispatcher, Exemption, SharedDevice};
use crate::signature::Signature;
use crate::ticket::Ticket;
use crate::timeline::{Event, Negotiation};
use crate::waiter::Awaited;

const NAME_BYTES_SHOWN: usize = 200;

/// A call that this rank has submitted.
pub struct Submitted {
    pub outcome: Outcome,
    pub tensors: SmallVec<[Tensor<'static>; 1]>,
    pub priority: i32,
    pub time_ns: u64,
    pub exemption: Option<Exemption>,
}

/// How a call ends, once nothing touches its memory.
pub struct Outcome {
    pub entry: Arc<Entry>,
    pub ticket: Arc<Ticket>,
    pub error: Option<Error>,
}

/// Runs one batch at a time on one channel.
pub struct BatchRunner {
    pub backend: Dispatcher,
    traffic: Traffic,
    /// How many decisions are carried out.
    pub decisions: u64,
    pub is_running: bool,
    /// These three are of the batch in flight.
    pub signature: Signature,
    pub tensors: Vec<Tensor<'static>>,
    own_calls: Vec<BatchedCall>,
    /// If there is a timeline.
    start_ns: Option<u64>,
    /// The counters cover all time before this.
    accounted_ns: u64,
}

struct BatchedCall {
    outcome: Outcome,
    bytes: u64,
    submitted_ns: u64,
    latest: Arrival,
    _exemption: Option<Exemption>,
}

impl BatchRunner {
    pub fn new(context: &Arc<Context>, device: &SharedDevice, traffic: Traffic) -> Self {
        let operation = Operation::new(Kind::Barrier, DType::U8);
        BatchRunner {
            backend: Dispatcher::new(context, device, traffic),
            traffic,
            decisions: 0,
            is_running: false,
            signature: Signature { sequence: 0, operation, count: 0, digest: 0 },
            tensors: Vec::new(),
            own_calls: Vec::new(),
            start_ns: None,
            accounted_ns: 0,
        }
    }

    pub fn awaited(&self) -> Awaited {
        Awaited::Next(self.traffic, self.decisions)
    }

    pub fn add(&mut self, call: Submitted, latest: Arrival) {
        let bytes = call.tensors.iter().map(|tensor| tensor.bytes() as u64).sum();
        self.tensors.extend(call.tensors);
        self.own_calls.push(BatchedCall {
            outcome: call.outcome,
            bytes,
            submitted_ns: call.time_ns,
            latest,
            _exemption: call.exemption,
        });
    }

    /// Starts on the tensors that were added, which have so many `bytes`.
    pub fn start(
        &mut self,
        context: &Context,
        operation: Operation,
        bytes: u64,
        style: Style,
    ) -> Result<(), Fault> {
        let (count, diagnostics) =
            (bytes / operation.dtype.size() as u64, &context.job.diagnostics);
        self.signature = Signature { sequence: self.decisions + 1, operation, count, digest: 0 };
        self.is_running = true;
        self.start_ns = diagnostics.is_recording().then(|| diagnostics.now_ns());
        // For a barrier or an empty group, agreeing was all there was to do.
        if self.tensors.is_empty() {
            return Ok(());
        }
        self.backend.start(context, &self.signature, style, &self.tensors)
    }

    /// Makes one pass over the batch in flight. Returns whether anything moved.
    #[inline]
    pub fn advance(
        &mut self,
        context: &Context,
        counters: &mut Counters,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<bool, Fault> {
        let progress = match self.tensors.is_empty() {
            true => Progress::Done,
            false => self.backend.advance(context, &mut self.tensors)?,
        };
        if progress == Progress::Done {
            self.decisions += 1;
            self.account(context, counters);
            outcomes.extend(self.end());
        }
        Ok(progress != Progress::Blocked)
    }

    /// Lets go of the memory, and gives this rank's calls.
    pub fn end(&mut self) -> impl Iterator<Item = Outcome> {
        self.is_running = false;
        self.tensors.clear();
        self.own_calls.drain(..).map(|call| call.outcome)
    }

    /// Accounts for the calls in `counters` and on any timeline.
    fn account(&mut self, context: &Context, counters: &mut Counters) {
        let (batch, end_ns) = (self.decisions, context.job.diagnostics.now_ns());
        let calls = self.own_calls.iter();
        let own_ns = calls.clone().map(|call| call.submitted_ns).max();
        let Some((own_ns, latest)) = own_ns.zip(calls.clone().map(|call| call.latest).max()) else {
            return;
        };
        let from_ns = own_ns.max(self.accounted_ns);
        let ready_ns = latest.time_ns.min(end_ns).max(from_ns);
        if latest.rank != context.rank && ready_ns > from_ns {
            *counters.waited_for.entry(latest.rank).or_default() +=
                Duration::from_nanos(ready_ns - from_ns);
        }
        counters.protocol_time += Duration::from_nanos(end_ns.saturating_sub(ready_ns));
        counters.named_calls += calls.len() as u64;
        counters.named_batches += 1;
        context.job.diagnostics.registry.count_calls(calls.len() as u64);
        counters.bytes += calls.clone().map(|call| call.bytes).sum::<u64>();
        self.accounted_ns = end_ns;

        if let Some(start_ns) = self.start_ns {
            context.job.diagnostics.record(calls.map(|call| {
                let Entry { name, request } = &*call.outcome.entry;
                let latest = (context.global(call.latest.rank), call.latest.time_ns);
                let named = Negotiation {
                    name: name.clone(),
                    submitted_ns: call.submitted_ns,
                    latest,
                    batch,
                };
                let (set, kind) = (context.id, request.operation.kind);
                Event { set, kind, bytes: call.bytes, start_ns, end_ns, named: Some(named) }
            }));
        }
    }
}

impl Outcome {
    pub fn failing(self, error: Error) -> Self {
        Outcome {
            error: Some(about(self.entry.request.operation.kind, &self.entry.name, error)),
            ..self
        }
    }
}

/// Says which call `error` concerns.
pub fn about(kind: Kind, name: &str, error: Error) -> Error {
    match name.split_at(name.floor_char_boundary(NAME_BYTES_SHOWN)) {
        (name, "") => error.during(format_args!("{kind} {name:?}")),
        (start, _) => error.during(format_args!("{kind} {start:?}…")),
    }
}
