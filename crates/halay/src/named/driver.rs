//! One rank's named calls, from negotiation to completion, and the ordered ones that it has
//! started. One thread at a time drives them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halay_core::{DType, Error, Result};
use halay_engine::{
    Arrival, Claim, Coordinator, Decision, Entry, Kind, Name, NameTable, Operation,
    check_positions, explain_refusal, tree,
};
use halay_transport::{Doorbell, Fault, Progress, sleep};

use super::batch::{ActiveBatch, Outcome, Submitted};
use super::join::Join;
use super::stall::StallWatch;
use super::tree_links::TreeLinks;
use crate::Counters;
use crate::backend::{Backend, Dispatcher, Style};
use crate::call::Tensor;
use crate::context::{Context, Traffic};
use crate::ordered::{Ordered, Queue};
use crate::signature::Signature;
use crate::waiter::{Finished, IdleState, Waiter};

pub struct Driver {
    coordinator: Coordinator,
    links: TreeLinks,
    backend: Dispatcher,
    undecided: NameTable<Option<Submitted>>,
    undecided_count: usize,
    /// While this rank waits in one.
    join: Option<Join>,
    /// A decision has shown that no further call can be trusted.
    failure: Option<Error>,
    active: ActiveBatch,
    is_running: bool,
    signature: Signature,
    stalls: StallWatch,
    pub started: Queue,
    /// As the last thread to drive left it.
    pub idle_state: IdleState,
    /// How many decisions are carried out.
    pub decisions: u64,
    /// What has happened since the engine last took these three. A join ends with its last rank.
    pub outcomes: Vec<Outcome>,
    pub join_outcome: Option<Result<usize>>,
    pub counters: Counters,
}

impl Driver {
    pub fn new(ordered: &Arc<Ordered>) -> Self {
        let context = &ordered.context;
        let (settings, operation) =
            (&context.job.settings, Operation::new(Kind::Barrier, DType::U8));
        Driver {
            coordinator: Coordinator::new(
                context.rank,
                context.size(),
                context.fusion_bytes,
                settings.cache_entries,
            ),
            links: TreeLinks::new(context.channel(Traffic::Negotiation)),
            backend: Dispatcher::new(context, Traffic::Batches),
            undecided: NameTable::new(Option::is_some),
            undecided_count: 0,
            join: None,
            failure: None,
            active: ActiveBatch::default(),
            is_running: false,
            signature: Signature { sequence: 0, operation, count: 0, digest: 0 },
            stalls: StallWatch::default(),
            started: Queue::new(ordered.clone()),
            idle_state: IdleState::default(),
            decisions: 0,
            outcomes: Vec::new(),
            join_outcome: None,
            counters: Counters::default(),
        }
    }

    pub fn submit(&mut self, context: &Context, call: Submitted) {
        let entry = &call.outcome.entry;
        self.coordinator.handle_submission(
            entry.clone(),
            call.priority,
            context.job.diagnostics.to_job_clock(call.time_ns),
        );
        let row = self.undecided.entry(&entry.name);
        *row = Some(call);
        self.undecided_count += 1;
    }

    pub fn join(&mut self, context: &Context, join: Join) {
        self.coordinator
            .handle_join(context.job.diagnostics.to_job_clock(join.made_ns), join.scope);
        self.join = Some(join);
    }

    pub fn is_idle(&self) -> bool {
        !self.has_named_work() && self.started.is_empty()
    }

    pub fn has_outcomes(&self) -> bool {
        !self.outcomes.is_empty()
            || self.join_outcome.is_some()
            || !self.started.outcomes.is_empty()
    }

    /// The cache's hits, and the bytes sent to negotiate.
    pub fn totals(&self) -> (u64, u64) {
        (self.coordinator.cache_hits(), self.links.sent_bytes)
    }

    /// Makes one pass, which finishes at most one decision. Returns whether anything moved.
    pub fn advance(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        doorbell: &Doorbell,
    ) -> Result<bool> {
        let finished = Finished(Traffic::Batches, self.decisions);
        let mut moved = self.has_named_work()
            && self.pass(context).map_err(|fault| waiter.explain(fault, finished, doorbell))?;
        if let Some(failure) = self.failure.take() {
            return Err(context.spread(failure));
        }
        moved |= !self.started.is_empty() && self.started.advance()?;
        if moved {
            waiter.reset();
        }
        // A forgotten call is found even while others keep moving.
        if self.decisions > finished.1 && self.awaits_decisions() {
            self.join.iter().for_each(|join| join.note_activity(context.job.diagnostics.now_ns()));
            self.stalls.check(context, &self.undecided, self.join.as_ref())?;
        }
        Ok(moved)
    }

    /// Waits a little, after a pass in which nothing moved.
    pub fn pause(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        doorbell: &Doorbell,
        deadline: Option<Instant>,
    ) -> Result<()> {
        waiter.pause().map_or(Ok(()), |idle| self.sleep(context, waiter, idle, doorbell, deadline))
    }

    /// Closes the links, and then fails every call.
    pub fn fail(&mut self, error: &Error) {
        self.close();
        self.started.fail(error);
        self.active.tensors.clear();
        (self.is_running, self.undecided_count) = (false, 0);
        let running = self.active.own_calls.drain(..).map(|call| call.outcome);
        self.outcomes.extend(running.map(|outcome| outcome.failing(error.clone().spoiling())));
        let calls = self.undecided.drain().flatten().map(|call| call.outcome);
        self.outcomes.extend(calls.map(|outcome| outcome.failing(error.clone())));
        if self.join.take().is_some() {
            self.join_outcome = Some(Err(error.clone()));
        }
    }

    pub fn close(&mut self) {
        self.backend.close();
        self.links.close();
    }

    fn has_named_work(&self) -> bool {
        self.awaits_decisions() || self.is_running || !self.links.is_flushed()
    }

    fn awaits_decisions(&self) -> bool {
        self.undecided_count > 0 || self.join.is_some()
    }

    fn take_undecided(&mut self, name: &str) -> Option<Submitted> {
        self.undecided.find(name)?.take().inspect(|_| self.undecided_count -= 1)
    }

    /// Returns whether anything moved.
    fn pass(&mut self, context: &Context) -> Result<bool, Fault> {
        let mut moved = self.awaits_decisions()
            && self.links.receive(|from, message| self.coordinator.handle_message(from, message));
        let decision = if self.is_running { None } else { self.coordinator.poll_decision() };
        while let Some((direction, message)) = self.coordinator.poll_message() {
            self.links.queue(direction, &message);
        }
        moved |= self.links.flush() || decision.is_some();

        match decision {
            Some(Decision::Batch { calls, has_absentees }) => {
                self.start_batch(context, calls, has_absentees)?
            }
            Some(Decision::Refusal(name, claims)) => self.refuse(context, &name, claims)?,
            Some(Decision::Joined { last, scope }) => {
                match self.join.take() {
                    Some(join) if join.scope > scope => self.join(context, join),
                    join => self.join_outcome = join.map(|_| Ok(last)),
                }
                self.decisions += 1;
            }
            None if !moved && !self.is_running => self.links.take_fault().map_or(Ok(()), Err)?,
            None => {}
        }
        if self.is_running {
            let progress = match self.active.tensors.is_empty() {
                true => Progress::Done,
                false => self.backend.advance(context, &mut self.active.tensors)?,
            };
            moved |= progress != Progress::Blocked;
            if progress == Progress::Done {
                (self.is_running, self.decisions) = (false, self.decisions + 1);
                self.active.finish(
                    context,
                    self.decisions,
                    context.job.diagnostics.now_ns(),
                    &mut self.counters,
                );
                self.outcomes.extend(self.active.own_calls.drain(..).map(|call| call.outcome));
            }
        }
        Ok(moved)
    }

    fn start_batch(
        &mut self,
        context: &Context,
        calls: Vec<(Arc<Entry>, Arrival)>,
        has_absentees: bool,
    ) -> Result<(), Fault> {
        let operation = calls.first().ok_or_else(|| breach(context))?.0.request.operation;
        let may_lack = has_absentees && self.join.is_some() && operation.kind.spares_joined_ranks();
        let mut bytes = 0u64;
        for (entry, latest) in calls {
            let request = &entry.request;
            let is_sound = match self.take_undecided(&entry.name) {
                Some(call) => {
                    let own = &call.outcome.entry.request;
                    let is_same = own.operation == operation && own.shapes == request.shapes;
                    let time_ns = context.job.diagnostics.to_own_clock(latest.time_ns);
                    self.active.add(call, Arrival { time_ns, ..latest });
                    is_same
                }
                None => {
                    self.active
                        .tensors
                        .extend(request.sizes().map(|bytes| Tensor::absent(bytes as usize)));
                    may_lack
                }
            };
            if !is_sound || request.operation != operation {
                return Err(breach(context));
            }
            bytes = request.sizes().fold(bytes, u64::saturating_add);
        }
        let count = bytes / operation.dtype.size() as u64;
        self.signature = Signature { sequence: self.decisions + 1, operation, count, digest: 0 };
        self.is_running = true;
        self.active.begin(context);
        // For a barrier or an empty group, agreeing was all there was to do.
        if self.active.tensors.is_empty() {
            return Ok(());
        }
        self.backend.start(
            context,
            &self.signature,
            Style::Batch { has_absentees },
            &self.active.tensors,
        )
    }

    fn refuse(
        &mut self,
        context: &Context,
        name: &Name,
        mut claims: Vec<Claim>,
    ) -> Result<(), Fault> {
        claims.iter_mut().for_each(|claim| claim.ranks = context.globals(claim.ranks.iter()));
        // Later calls could match wrongly too, with nothing to show it: numbers are out of step, or
        // some ranks have parts pending under a name that will come again.
        let label = |rank| context.label(rank);
        let leaves_parts = claims.windows(2).any(|pair| {
            pair[0].request.parts != pair[1].request.parts && pair[0].request.position.is_none()
        });
        self.failure = check_positions(&claims, label)
            .err()
            .or_else(|| leaves_parts.then(|| explain_refusal(&claims, &context.members, label)));
        if self.failure.is_some() {
            return Ok(());
        }
        match self.take_undecided(name) {
            Some(Submitted { outcome, .. }) => {
                let error = explain_refusal(&claims, &context.members, label);
                self.outcomes.push(outcome.failing(error));
            }
            None if self.join.is_some() => {}
            None => return Err(breach(context)),
        }
        self.decisions += 1;
        Ok(())
    }

    #[cold]
    fn sleep(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        idle: Duration,
        doorbell: &Doorbell,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let (finished, listening) =
            (Finished(Traffic::Batches, self.decisions), self.awaits_decisions());
        let has_named_work = self.has_named_work();
        let (data, links) = (self.backend.blocked_on(), self.links.blocked_on(listening));
        let limit = if !has_named_work {
            Duration::MAX
        } else if self.is_running || !listening {
            waiter.allow_sleep(idle, finished, || {
                let peers = context.awaited_on(if self.is_running { data } else { links });
                format!(
                    "for {peers} in a batch of named calls, {}; check those ranks",
                    self.signature
                )
            })?
        } else {
            let stalls = || self.stalls.check(context, &self.undecided, self.join.as_ref());
            waiter.grace(finished).unwrap_or_else(stalls)?
        };
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let limit = left.map_or(limit, |left| left.min(limit));
        self.started.sleep(waiter, idle, |ordered, most| match ordered {
            Some(ordered) => sleep(&mut [data, links, ordered], doorbell, limit.min(most)),
            None => sleep(&mut [data, links], doorbell, limit.min(most)),
        })
    }
}

fn breach(context: &Context) -> Fault {
    let peer = tree::parent(context.rank).unwrap_or(0);
    Fault::Broken { peer, cause: io::Error::other("it decided on a call that was not submitted") }
}
