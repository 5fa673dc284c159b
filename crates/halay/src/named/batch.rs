//! A named call between submission and completion, and the batch that carries it.

use std::sync::Arc;
use std::time::Duration;

use halay_core::Error;
use halay_engine::{Arrival, Entry, Kind};
use smallvec::SmallVec;

use super::ticket::Ticket;
use crate::Counters;
use crate::call::Tensor;
use crate::context::Context;
use crate::timeline::{Event, Negotiation};

const NAME_BYTES_SHOWN: usize = 200;

/// A call that this rank has submitted.
pub struct Submitted {
    pub outcome: Outcome,
    pub tensors: SmallVec<[Tensor<'static>; 1]>,
    pub priority: i32,
    pub time_ns: u64,
}

/// How a call ends, once nothing touches its memory.
pub struct Outcome {
    pub entry: Arc<Entry>,
    pub ticket: Arc<Ticket>,
    pub error: Option<Error>,
}

/// The batch in flight.
#[derive(Default)]
pub struct ActiveBatch {
    pub tensors: Vec<Tensor<'static>>,
    /// This rank's calls in it.
    pub own_calls: Vec<BatchedCall>,
    /// If there is a timeline.
    start_ns: Option<u64>,
    /// The counters cover all time before this.
    accounted_ns: u64,
}

pub struct BatchedCall {
    pub outcome: Outcome,
    bytes: u64,
    submitted_ns: u64,
    latest: Arrival,
}

impl ActiveBatch {
    pub fn add(&mut self, call: Submitted, latest: Arrival) {
        let bytes = call.tensors.iter().map(|tensor| tensor.bytes() as u64).sum();
        self.tensors.extend(call.tensors);
        self.own_calls.push(BatchedCall {
            outcome: call.outcome,
            bytes,
            submitted_ns: call.time_ns,
            latest,
        });
    }

    pub fn begin(&mut self, context: &Context) {
        let diagnostics = &context.job.diagnostics;
        self.start_ns = diagnostics.is_recording().then(|| diagnostics.now_ns());
    }

    /// Lets go of the memory, and accounts for the calls in `counters` and on any timeline.
    pub fn finish(&mut self, context: &Context, batch: u64, end_ns: u64, counters: &mut Counters) {
        self.tensors.clear();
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
