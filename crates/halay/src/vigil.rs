//! The watch that a thread keeps while its call cannot move: when to sleep, when to warn, and when
//! to give up.

use std::fmt::Display;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::News;
use halay_transport::{Doorbell, Fault, Pacer, sleep};

use crate::context::{Context, shut_down};
use crate::signature::Signature;

/// After bad news, a call fails only once it has not moved for this long. A rank that exits
/// abruptly after its last call then fails nobody who can still finish that call, and the rank at
/// fault ends well before the others, so a launcher blames the right one.
const GRACE: Duration = Duration::from_millis(250);
/// A closed link may be only a consequence. The first cause has this long to arrive.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How much of its stream of work this rank has finished.
#[derive(Clone, Copy)]
pub enum Finished {
    OrderedCalls(u64),
    Decisions(u64),
}

pub struct Vigil<'a> {
    context: &'a Context,
    pacer: Pacer,
    /// How long the call had been idle at the last warning.
    warned_at: Duration,
    doomed_since: Option<Instant>,
}

impl<'a> Vigil<'a> {
    #[inline]
    pub fn new(context: &'a Context, pacer: Pacer) -> Self {
        Vigil { context, pacer, warned_at: Duration::ZERO, doomed_since: None }
    }

    /// Notes that something moved.
    #[inline]
    pub fn reset(&mut self) {
        self.pacer.reset();
        (self.warned_at, self.doomed_since) = (Duration::ZERO, None);
    }

    /// See [`Pacer::pause`].
    #[inline]
    pub fn pause(&mut self) -> Option<Duration> {
        self.pacer.pause()
    }

    /// How long a call that has been `idle` may sleep, or why it must fail. `awaited` finishes the
    /// phrase "has waited 60 s".
    pub fn allow_sleep(
        &mut self,
        idle: Duration,
        finished: Finished,
        awaited: impl Fn() -> String,
    ) -> Result<Duration> {
        if let Some(doom) = self.doom(finished) {
            let doomed_for = self.doomed_since.get_or_insert_with(Instant::now).elapsed();
            return GRACE.checked_sub(doomed_for).ok_or(doom);
        }
        let (settings, topology) = (&self.context.settings, self.context.topology());
        let stall = || {
            format!(
                "{} has waited {:.1} s {}",
                topology.label(topology.rank()),
                idle.as_secs_f64(),
                awaited()
            )
        };
        if settings.stall_timeout.is_some_and(|timeout| idle >= timeout) {
            let message = format!("{}, or raise HALAY_STALL_TIMEOUT", stall());
            return Err(self.spread(Error::new(ErrorKind::Timeout, message)));
        }
        if settings.stall_warn.is_some_and(|period| idle >= self.warned_at + period) {
            Log(settings.log).warn(stall());
            self.warned_at = idle;
        }
        let next_warning = settings.stall_warn.map(|period| self.warned_at + period);
        let next = next_warning.into_iter().chain(settings.stall_timeout).min();
        Ok(next.map_or(Duration::MAX, |next| next.saturating_sub(idle)))
    }

    /// The error for a `fault` in the call with `signature`. The other ranks get it too.
    #[cold]
    pub fn explain(
        &self,
        fault: Fault,
        signature: Signature,
        finished: Finished,
        doorbell: &Doorbell,
    ) -> Error {
        let topology = self.context.topology();
        let symptom = match fault {
            Fault::Mismatch { peer, signature: theirs } => {
                return self.spread(signature.mismatch(topology.rank(), peer, theirs));
            }
            Fault::Unopened(error) => error,
            Fault::Broken { peer, cause } => self.lost_link(peer, cause),
        };
        let start = Instant::now();
        loop {
            let doom = self.doom(finished);
            let patience = if doom.is_some() { GRACE } else { CAUSE_TIMEOUT };
            match patience.checked_sub(start.elapsed()) {
                Some(left) => sleep(&mut [], doorbell, left),
                None => return doom.unwrap_or_else(|| self.spread(symptom)),
            }
        }
    }

    fn lost_link(&self, peer: usize, cause: impl Display) -> Error {
        let topology = self.context.topology();
        let (own, other) = (topology.label(topology.rank()), topology.label(peer));
        let message = format!(
            "{own} lost its link to {other}: {cause}; check that rank and the network between them"
        );
        Error::new(ErrorKind::PeerLost, message).blaming(peer)
    }

    fn spread(&self, error: Error) -> Error {
        self.context.session.fail(error.clone());
        error
    }

    /// Why the call after those `finished` may never finish.
    fn doom(&self, finished: Finished) -> Option<Error> {
        let News { failure, fewest_calls, fewest_decisions } = self.context.session.news();
        let departure = match finished {
            Finished::OrderedCalls(own) => fewest_calls.filter(|left| left.ordered_calls <= own),
            Finished::Decisions(own) => fewest_decisions.filter(|left| left.decisions <= own),
        };
        let left = departure.map(|departure| {
            let label = self.context.topology().label(departure.rank);
            let message = match departure.panicked {
                true => format!("{label} panicked; see its output"),
                false => format!(
                    "{label} shut down without finishing this call; see its output, and check that \
                     all ranks run the same number of steps"
                ),
            };
            Error::new(ErrorKind::PeerLeft, message).blaming(departure.rank)
        });
        failure.or(left).or_else(|| self.context.is_closing().then(shut_down))
    }
}
