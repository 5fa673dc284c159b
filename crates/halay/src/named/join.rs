//! A rank that has run out of data, in a process set and in every set within that one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use halay_core::{ErrorKind, Result};

use super::Engine;
use super::ticket::Ticket;
use crate::context::{Context, WORLD};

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

impl Engine {
    /// Joins this set and those of the rank's `others` that lie within it. All their members will
    /// come to the same call, so none of these joins waits for ever. Returns the last to join.
    pub fn join(self: &Arc<Self>, others: &[Arc<Engine>]) -> Result<usize> {
        let context = &self.context;
        let made_ns = context.job.diagnostics.now_ns();
        let join = Join { scope: scope_of(context), made_ns, active_ns: Arc::new(made_ns.into()) };
        let own = self.start_join(&join)?;
        let is_within = |other: &&Arc<Engine>| {
            scope_of(&other.context) < join.scope
                && other
                    .context
                    .members
                    .iter()
                    .all(|rank| context.members.binary_search(rank).is_ok())
        };
        let mut inner = Vec::new();
        for other in others.iter().filter(is_within) {
            match other.start_join(&join) {
                Ok(outcome) => inner.push((other, outcome)),
                Err(error) if error.kind() == ErrorKind::ShutDown => {}
                // The join has begun, and cannot be taken back.
                Err(error) => return Err(context.spread(error.during(context.own_label()))),
            }
        }
        let last = self.await_join(&own)?;
        for (other, outcome) in inner {
            match other.await_join(&outcome) {
                Err(error) if error.kind() != ErrorKind::ShutDown => return Err(error),
                _ => {}
            }
        }
        Ok(last)
    }

    fn await_join(&self, outcome: &JoinOutcome) -> Result<usize> {
        self.wait(&outcome.ticket);
        outcome.ticket.take_error().map_or(Ok(outcome.last.load(Relaxed)), Err)
    }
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
