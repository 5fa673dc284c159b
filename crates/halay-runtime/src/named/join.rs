//! A rank that has run out of data, in a process set and in every set within that one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use halay_core::{ErrorKind, RankSet, Result};

use super::Named;
use crate::context::Context;
use crate::engine::AfterSubmit;
use crate::signature::WORLD;
use crate::ticket::Ticket;

/// One call of `join`, as each of its sets has it.
#[derive(Clone)]
pub struct Join {
    /// That of the set on which it was called.
    pub scope: usize,
    pub made_ns: u64,
    /// When any of its sets last did something.
    active_ns: Arc<AtomicU64>,
}

/// How a join ended in one set.
#[derive(Default)]
pub struct JoinOutcome {
    ticket: Ticket,
    last: AtomicUsize,
}

/// Joins a set and those of the rank's `others` that lie within it. All their members will come to
/// the same call, so none of these joins waits for ever. Returns the last to join.
pub fn join(set: &Arc<Named>, others: &[Arc<Named>]) -> Result<usize> {
    let context = &set.context;
    let made_ns = context.job.diagnostics.now_ns();
    let join = Join { scope: scope_of(context), made_ns, active_ns: Arc::new(made_ns.into()) };
    let own = start(set, &join)?;
    let members = RankSet::from_iter(context.members.iter().copied());
    let is_within = |other: &&Arc<Named>| {
        scope_of(&other.context) < join.scope
            && other.context.members.iter().all(|&rank| members.contains(rank))
    };
    let mut inner = Vec::new();
    for other in others.iter().filter(is_within) {
        match start(other, &join) {
            Ok(outcome) => inner.push((other, outcome)),
            Err(error) if error.kind() == ErrorKind::ShutDown => {}
            // The join has begun, and cannot be taken back.
            Err(error) => return Err(context.spread(error.during(context.own_label()))),
        }
    }
    let last = wait(set, &own)?;
    for (other, outcome) in inner {
        match wait(other, &outcome) {
            Err(error) if error.kind() != ErrorKind::ShutDown => return Err(error),
            _ => {}
        }
    }
    Ok(last)
}

fn start(set: &Arc<Named>, join: &Join) -> Result<Arc<JoinOutcome>> {
    let outcome = Arc::<JoinOutcome>::default();
    set.admit(|shared| {
        shared.check_not_joined()?;
        (shared.join, shared.unseen_join) = (Some(outcome.clone()), Some(join.clone()));
        Ok(AfterSubmit::Leave)
    })?;
    Ok(outcome)
}

fn wait(set: &Named, outcome: &JoinOutcome) -> Result<usize> {
    set.drive_until(|| outcome.ticket.is_done(), None);
    outcome.ticket.take_error().map_or(Ok(outcome.last.load(Relaxed)), Err)
}

impl Join {
    pub fn note_activity(&self, time_ns: u64) {
        self.active_ns.fetch_max(time_ns, Relaxed);
    }

    /// Since when it has stalled. Only the set on which it was called watches for that, since the
    /// others may rightly stay unused.
    pub fn stalled_since(&self, context: &Context) -> Option<u64> {
        (self.scope == scope_of(context)).then(|| self.active_ns.load(Relaxed))
    }
}

impl JoinOutcome {
    pub fn finish(&self, outcome: Result<usize>) {
        self.ticket.finish(outcome.map(|last| self.last.store(last, Relaxed)).err());
    }
}

/// The world lies around every other set, even one of all ranks.
fn scope_of(context: &Context) -> usize {
    context.size() + usize::from(context.id == WORLD)
}
