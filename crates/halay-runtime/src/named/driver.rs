//! One rank's named calls, from negotiation to completion.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use halay_core::{Error, Result};
use halay_engine::{
    Arrival, Claim, Coordinator, Decision, Entry, Name, NameTable, check_positions,
    explain_refusal, tree,
};
use halay_transport::{Doorbell, Fault, sleep};

use super::batch::{BatchRunner, Outcome, Submitted};
use super::join::{Join, JoinOutcome};
use super::names::Names;
use super::stall::StallWatch;
use super::tree_links::TreeLinks;
use crate::backend::{Backend, Style};
use crate::call::{Tensor, invalid, recall_residuals};
use crate::context::{Context, Traffic};
use crate::counters::Counters;
use crate::device::SharedDevice;
use crate::engine::Driver;
use crate::ticket::Interested;
use crate::waiter::Waiter;

/// The runner of most batches, and that of the small ones which overtake a large one.
const MAIN: usize = 0;
const URGENT: usize = 1;

pub struct NamedDriver {
    coordinator: Coordinator,
    links: TreeLinks,
    runners: [BatchRunner; 2],
    undecided: NameTable<Option<Submitted>>,
    undecided_count: usize,
    /// While this rank waits in one.
    join: Option<Join>,
    /// A decision has shown that no further call can be trusted.
    failure: Option<Error>,
    stalls: StallWatch,
    /// What has happened since these three were last published. A join ends with its last rank.
    outcomes: Vec<Outcome>,
    join_outcome: Option<Result<usize>>,
    counters: Counters,
}

pub struct Shared {
    /// Submitted, and not yet seen by the driver.
    pub inbox: Vec<Submitted>,
    pub names: Names,
    /// Until it is over.
    pub join: Option<Arc<JoinOutcome>>,
    /// The same, until the driver has seen it.
    pub unseen_join: Option<Join>,
    /// How many each runner has carried out.
    pub decisions: [u64; 2],
    pub counters: Counters,
}

impl Shared {
    pub fn new() -> Self {
        let (inbox, join, unseen_join, decisions, counters) = Default::default();
        Shared { inbox, names: Names::new(), join, unseen_join, decisions, counters }
    }

    pub fn check_not_joined(&self) -> Result<()> {
        match self.join {
            Some(_) => Err(invalid("this rank is waiting in a join; let that return first")),
            None => Ok(()),
        }
    }
}

impl Driver for NamedDriver {
    type Shared = Shared;

    fn take_calls(&mut self, context: &Context, shared: &mut Shared) {
        for call in shared.inbox.drain(..) {
            let (entry, diagnostics) = (&call.outcome.entry, &context.job.diagnostics);
            let time_ns = diagnostics.to_job_clock(call.time_ns);
            if entry.request.operation.on_gpu && call.exemption.is_none() {
                self.coordinator.require_stamps();
            }
            self.coordinator.handle_submission(entry.clone(), call.priority, time_ns);
            let row = self.undecided.entry(&entry.name);
            *row = Some(call);
            self.undecided_count += 1;
        }
        if let Some(join) = shared.unseen_join.take() {
            self.join(context, join);
        }
    }

    fn is_idle(&self) -> bool {
        !self.awaits_decisions() && self.running().is_none() && self.links.is_flushed()
    }

    /// Finishes at most one decision on each runner.
    fn advance(&mut self, context: &Context, waiter: &mut Waiter, bell: &Doorbell) -> Result<bool> {
        let before = self.runners.each_ref().map(BatchRunner::awaited);
        let negotiated = self.negotiate(context);
        let mut moved = negotiated.map_err(|fault| waiter.explain(fault, before[MAIN], bell))?;
        if let Some(failure) = self.failure.take() {
            return Err(context.spread(failure));
        }
        for (index, runner) in self.runners.iter_mut().enumerate() {
            if runner.is_running {
                waiter.note_transfer(&runner.signature);
                let advanced = runner.advance(context, &mut self.counters, &mut self.outcomes);
                moved |= advanced.map_err(|fault| waiter.explain(fault, before[index], bell))?;
            }
        }
        // A forgotten call is found even while others keep moving.
        if self.runners[MAIN].awaited() != before[MAIN] && self.awaits_decisions() {
            self.join.iter().for_each(|join| join.note_activity(context.job.diagnostics.now_ns()));
            self.stalls.check(context, &self.undecided, self.join.as_ref())?;
        }
        Ok(moved)
    }

    #[cold]
    fn sleep(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        bell: &Doorbell,
        idle: Duration,
        limit: Duration,
    ) -> Result<()> {
        let (running, listening) = (self.running(), self.awaits_decisions());
        let runner = &self.runners[running.unwrap_or(MAIN)];
        let (awaited, signature) = (runner.awaited(), runner.signature);
        let [main, urgent] = self.runners.each_mut().map(|runner| runner.backend.blocked_on());
        let channels = &mut [main, urgent, self.links.blocked_on(listening)];
        let allowed = if running.is_some() || !listening {
            waiter.allow_sleep(idle, awaited, || {
                let peers = context.awaited_on(channels[running.unwrap_or(channels.len() - 1)]);
                format!("for {peers} in a batch of named calls, {signature}; check those ranks")
            })?
        } else {
            let stalls = || self.stalls.check(context, &self.undecided, self.join.as_ref());
            waiter.grace(awaited).unwrap_or_else(stalls)?
        };
        sleep(channels, bell, allowed.min(limit));
        Ok(())
    }

    fn fail(&mut self, error: &Error) {
        self.close();
        self.undecided_count = 0;
        let running = self.runners.iter_mut().flat_map(BatchRunner::end);
        self.outcomes.extend(running.map(|outcome| outcome.failing(error.clone().spoiling())));
        let calls = self.undecided.drain().flatten().map(|call| call.outcome);
        self.outcomes.extend(calls.map(|outcome| outcome.failing(error.clone())));
        if self.join.take().is_some() {
            self.join_outcome = Some(Err(error.clone()));
        }
    }

    fn has_outcomes(&self) -> bool {
        !self.outcomes.is_empty() || self.join_outcome.is_some()
    }

    /// A name is free, and the counters are up to date, before its owner can see that it is done.
    fn publish(&mut self, shared: &mut Shared, interested: &mut Vec<Interested>) {
        shared.decisions = self.runners.each_ref().map(|runner| runner.decisions);
        shared.counters.absorb(std::mem::take(&mut self.counters));
        shared.counters.cache_hits = self.coordinator.cache_hits();
        shared.counters.negotiation_bytes = self.links.sent_bytes;
        for Outcome { entry, ticket, error } in self.outcomes.drain(..) {
            shared.names.release(&entry.name);
            interested.extend(ticket.finish(error));
        }
        if let Some(outcome) = self.join_outcome.take()
            && let Some(join) = shared.join.take()
        {
            join.finish(outcome);
        }
    }

    fn close(&mut self) {
        self.runners.iter_mut().for_each(|runner| runner.backend.close());
        self.links.close();
    }
}

impl NamedDriver {
    pub fn new(context: &Arc<Context>, device: &SharedDevice) -> Self {
        let (fusion_bytes, cache_entries) =
            (context.fusion_bytes, context.job.settings.cache_entries);
        NamedDriver {
            coordinator: Coordinator::new(
                context.rank,
                context.size(),
                fusion_bytes,
                cache_entries,
            ),
            links: TreeLinks::new(context.channel(Traffic::Negotiation)),
            runners: [Traffic::Batches, Traffic::Urgent]
                .map(|traffic| BatchRunner::new(context, device, traffic)),
            undecided: NameTable::new(Option::is_some),
            undecided_count: 0,
            join: None,
            failure: None,
            stalls: StallWatch::default(),
            outcomes: Vec::new(),
            join_outcome: None,
            counters: Counters::default(),
        }
    }

    fn join(&mut self, context: &Context, join: Join) {
        let time_ns = context.job.diagnostics.to_job_clock(join.made_ns);
        self.coordinator.handle_join(time_ns, join.scope);
        self.join = Some(join);
    }

    fn running(&self) -> Option<usize> {
        self.runners.iter().position(|runner| runner.is_running)
    }

    fn awaits_decisions(&self) -> bool {
        self.undecided_count > 0 || self.join.is_some()
    }

    fn take_undecided(&mut self, name: &str) -> Option<Submitted> {
        self.undecided.find(name)?.take().inspect(|_| self.undecided_count -= 1)
    }

    /// Hears and tells the neighbours, and gives each free runner its next decision. Returns
    /// whether anything moved.
    fn negotiate(&mut self, context: &Context) -> Result<bool, Fault> {
        let mut moved = self.awaits_decisions()
            && self.links.receive(|from, message| self.coordinator.handle_message(from, message));
        let is_free = |runner: usize| !self.runners[runner].is_running;
        let decision = is_free(MAIN).then(|| self.coordinator.poll_decision()).flatten();
        let urgent = is_free(URGENT).then(|| self.coordinator.poll_urgent()).flatten();
        while let Some((direction, message)) = self.coordinator.poll_message() {
            self.links.queue(direction, &message);
        }
        moved |= self.links.flush() || decision.is_some() || urgent.is_some();
        if let Some(calls) = urgent {
            let style = Style::Batch { has_absentees: false, needs_stamp: true };
            self.start_batch(context, URGENT, calls, style)?;
        }
        match decision {
            Some(Decision::Batch { calls, has_absentees, needs_stamp }) => {
                self.start_batch(context, MAIN, calls, Style::Batch { has_absentees, needs_stamp })?
            }
            Some(Decision::Refusal(name, claims)) => self.refuse(context, &name, claims)?,
            Some(Decision::Joined { last, scope }) => {
                match self.join.take() {
                    Some(join) if join.scope > scope => self.join(context, join),
                    join => self.join_outcome = join.map(|_| Ok(last)),
                }
                self.runners[MAIN].decisions += 1;
            }
            None if !moved && self.running().is_none() => {
                self.links.take_fault().map_or(Ok(()), Err)?
            }
            None => {}
        }
        Ok(moved)
    }

    fn start_batch(
        &mut self,
        context: &Context,
        runner: usize,
        calls: Vec<(Arc<Entry>, Arrival)>,
        style: Style,
    ) -> Result<(), Fault> {
        let operation = calls.first().ok_or_else(|| breach(context))?.0.request.operation;
        let may_lack =
            style.has_absentees() && self.join.is_some() && operation.kind.spares_joined_ranks();
        let mut bytes = 0u64;
        for (entry, latest) in calls {
            let request = &entry.request;
            let is_sound = match self.take_undecided(&entry.name) {
                Some(call) => {
                    let own = &call.outcome.entry.request;
                    let is_same = own.operation == operation && own.shapes == request.shapes;
                    let time_ns = context.job.diagnostics.to_own_clock(latest.time_ns);
                    self.runners[runner].add(call, Arrival { time_ns, ..latest });
                    is_same
                }
                None => {
                    let absent = request.sizes().map(|bytes| Tensor::absent(bytes as usize));
                    let mut absent = Vec::from_iter(absent);
                    // It goes on summing its blocks for the others.
                    if operation.reduction.quantises() && request.position.is_none() {
                        recall_residuals(context, &entry.name, operation.dtype, &mut absent);
                    }
                    self.runners[runner].tensors.extend(absent);
                    may_lack
                }
            };
            if !is_sound || request.operation != operation {
                return Err(breach(context));
            }
            bytes = request.sizes().fold(bytes, u64::saturating_add);
        }
        self.runners[runner].start(context, operation, bytes, style)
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
        self.runners[MAIN].decisions += 1;
        Ok(())
    }
}

fn breach(context: &Context) -> Fault {
    let peer = tree::parent(context.rank).unwrap_or(0);
    Fault::Broken { peer, cause: io::Error::other("it decided on a call that was not submitted") }
}
