//! The watch that a thread keeps while its call cannot move: when to sleep, when to warn, and when
//! to give up.

use std::fmt::Display;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::{Exit, News};
use halay_transport::{Doorbell, Fault, Pacer, sleep};

use crate::context::{Context, Traffic};
use crate::signature::Signature;
use crate::status::InCall;

/// After bad news, a call fails only once it has not moved for this long. A rank that exits
/// abruptly after its last call then fails nobody who can still finish that call, and the rank at
/// fault ends well before the others, so a launcher blames the right one.
pub(crate) const GRACE: Duration = Duration::from_millis(250);
/// A closed link may be only a consequence. The first cause has this long to arrive.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The control thread then finds out which end is at fault, in less time than this.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(10);
/// A transfer this large takes long enough to time from its start, whether or not it waits.
const TIMED_BYTES: u64 = 256 << 10;

/// What a wait is for, which decides whose departure ends it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaited {
    /// The next call or decision on a channel, on which this rank has finished so many.
    Next(Traffic, u64),
    /// One member.
    Rank(usize),
}

pub(crate) struct Waiter<'a> {
    context: &'a Context,
    pacer: Pacer,
    pub idle_state: IdleState,
    /// Whether the wait says anything about who is late.
    pub is_timed: bool,
    in_call: Option<InCall<'a>>,
}

/// What a waiter has seen since anything moved. The next one takes it over, or else a run of short
/// waits would never time out.
#[derive(Clone, Copy, Default)]
pub(crate) struct IdleState {
    since: Option<Instant>,
    /// How long the call had been idle at the last warning.
    warned_at: Duration,
    doomed_since: Option<Instant>,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(context: &'a Context, pacer: Pacer) -> Self {
        Waiter { context, pacer, idle_state: IdleState::default(), is_timed: true, in_call: None }
    }

    /// Counts the rest of this waiter's life as time in calls.
    #[inline]
    pub fn start_timing(&mut self) {
        if self.in_call.is_none() && self.is_timed && !self.context.may_wait_for_ever() {
            self.in_call = Some(self.context.job.diagnostics.registry.call_clock.start());
        }
    }

    /// Notes that a transfer is under way.
    #[inline]
    pub fn note_transfer(&mut self, signature: &Signature) {
        if signature.count.saturating_mul(signature.operation.dtype.size() as u64) >= TIMED_BYTES {
            self.start_timing();
        }
    }

    /// Notes that something moved.
    #[inline]
    pub fn reset(&mut self) {
        self.pacer.reset();
        self.idle_state = IdleState::default();
    }

    /// See [`Pacer::pause`].
    #[inline]
    pub fn pause(&mut self) -> Option<Duration> {
        let idle = self.pacer.pause();
        if self.pacer.is_long() {
            self.start_timing();
        }
        let idle = idle?;
        Some(self.idle_state.since.get_or_insert_with(|| Instant::now() - idle).elapsed())
    }

    /// If there is bad news, how much longer the call has to move, or why it must fail.
    pub fn grace(&mut self, awaited: Awaited) -> Option<Result<Duration>> {
        let doom = self.doom(awaited)?;
        let doomed_for = self.idle_state.doomed_since.get_or_insert_with(Instant::now).elapsed();
        Some(GRACE.checked_sub(doomed_for).ok_or(doom))
    }

    /// How long a transfer that has been `idle` may sleep, or why it must fail. `what` finishes
    /// the phrase "has waited 60 s".
    pub fn allow_sleep(
        &mut self,
        idle: Duration,
        awaited: Awaited,
        what: impl Fn() -> String,
    ) -> Result<Duration> {
        if let Some(grace) = self.grace(awaited) {
            return grace;
        }
        let context = self.context;
        let (stall_warn, stall_timeout) = (context.stall_warn(), context.stall_timeout());
        if stall_timeout.is_some_and(|timeout| idle >= timeout) {
            return Err(time_out(context, &stall(context, idle, &what())));
        }
        if stall_warn.is_some_and(|period| idle >= self.idle_state.warned_at + period) {
            Log(context.job.settings.log).warn(stall(context, idle, &what()));
            self.idle_state.warned_at = idle;
        }
        let next_warning = stall_warn.map(|period| self.idle_state.warned_at + period);
        let next = next_warning.into_iter().chain(stall_timeout).min();
        Ok(next.map_or(Duration::MAX, |next| next.saturating_sub(idle)))
    }

    /// The error for a `fault` in what is `awaited`. The other ranks get it too.
    #[cold]
    pub fn explain(&self, fault: Fault, awaited: Awaited, doorbell: &Doorbell) -> Error {
        let (context, own) = (self.context, self.context.global(self.context.rank));
        let symptom = match fault {
            Fault::Mismatch { peer, own: ours, theirs } => {
                let near = if let Awaited::Next(_, done) = awaited { done } else { 0 };
                return context.spread(mismatch(context, near, peer, ours, theirs));
            }
            Fault::Own(error) => {
                return context.spread(error.during(context.own_label()).blaming(own));
            }
            Fault::Unopened(error) => error,
            Fault::Broken { peer, cause } => self.lost_link(context.global(peer), cause),
        };
        // All that a departed peer sent has been read, so there is nothing to give time for.
        if let (Awaited::Rank(_), Some(doom)) = (awaited, self.doom(awaited))
            && doom.kind() == ErrorKind::PeerLeft
        {
            return doom;
        }
        let inquire = || {
            context.job.session.doubt(symptom.clone());
            self.await_doom(awaited, doorbell, INQUIRY_TIMEOUT)
        };
        // A symptom with a loss of its own has waited for a whole timeout already.
        let patience = symptom.loss().map_or(CAUSE_TIMEOUT, |_| Duration::ZERO);
        let cause = self.await_doom(awaited, doorbell, patience).or_else(inquire);
        cause.unwrap_or_else(|| context.spread(symptom))
    }

    fn await_doom(&self, awaited: Awaited, doorbell: &Doorbell, limit: Duration) -> Option<Error> {
        let start = Instant::now();
        loop {
            let doom = self.doom(awaited);
            let (patience, since) = match doom {
                Some(_) => (GRACE, self.idle_state.doomed_since.unwrap_or(start)),
                None => (limit, start),
            };
            match patience.checked_sub(since.elapsed()) {
                Some(left) => sleep(&mut [], doorbell, left),
                None => return doom,
            }
        }
    }

    fn lost_link(&self, peer: usize, cause: impl Display) -> Error {
        let (own, other) = (self.context.own_label(), self.context.label(peer));
        let message = format!(
            "{own} lost its link to {other}: {cause}; check that rank and the network between them"
        );
        Error::new(ErrorKind::PeerLost, message).blaming(peer)
    }

    /// Why what is `awaited` may never come.
    pub fn doom(&self, awaited: Awaited) -> Option<Error> {
        let context = self.context;
        let News { failure, earliest, left } = context.job.session.news();
        let unannounced = |ranks: &[usize]| {
            let rank = ranks.iter().copied().find(|&rank| left.contains(rank))?;
            Some(Exit { rank, finished: 0, panicked: false })
        };
        let exit = match awaited {
            Awaited::Rank(rank) => unannounced(&[context.global(rank)]),
            // A rank that left without a word on this channel never had it.
            Awaited::Next(traffic, done) => {
                (earliest.get(&context.channel_number(traffic)).copied())
                    .or_else(|| unannounced(&context.members))
                    .filter(|exit| exit.finished <= done)
            }
        };
        let left = exit.map(|exit| {
            let label = context.label(exit.rank);
            let message = match exit.panicked {
                true => format!("{label} panicked; see its output"),
                false => format!(
                    "{label} shut down without finishing this call; see its output, and check that \
                     all ranks run the same number of steps, or call join"
                ),
            };
            Error::new(ErrorKind::PeerLeft, message).blaming(exit.rank)
        });
        failure.or(left).or_else(|| context.check_open().err().filter(|_| context.is_closing()))
    }
}

/// `awaited` finishes the phrase "has waited 60 s".
pub fn stall(context: &Context, waited: Duration, awaited: &str) -> String {
    format!("{} has waited {:.1} s {awaited}", context.own_label(), waited.as_secs_f64())
}

/// Fails the job over a `stall`.
pub fn time_out(context: &Context, stall: &str) -> Error {
    let limit = match context.stall_timeout() == context.job.settings.stall_timeout {
        true => "HALAY_STALL_TIMEOUT",
        false => "the timeout of that group",
    };
    context.spread(Error::new(ErrorKind::Timeout, format!("{stall}, or raise {limit}")))
}

/// The error for when `peer` has sent another signature than this rank, near call number `near`.
fn mismatch(context: &Context, near: u64, peer: usize, own: u128, theirs: u128) -> Error {
    let (own, theirs) = ((context.global(context.rank), own), (context.global(peer), theirs));
    Signature::mismatch(near, own, theirs, |signature| context.describe(signature))
}
