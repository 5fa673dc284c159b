//! `HALAY_PEER_TIMEOUT`, as a count of ticks.
//!
//! Silence is counted in ticks rather than by the clock, so a job that is suspended as a whole does
//! not find every rank lost when it resumes.
//!
//! A connection's own heartbeats show only that its network path works. The control tree, the
//! rendezvous, the launcher and the parameter server must know that a process lives, on one host
//! too. So they send heartbeats of their own, all at the pace that is set here.

use std::time::Duration;

const LONGEST_TICK: Duration = Duration::from_secs(1);
const FEWEST_TICKS: u32 = 8;
const MOST_INQUIRY_TICKS: u32 = 4;
/// For a connection to resume once its network is back.
const HEALING: Duration = Duration::from_secs(1);

/// The pace of heartbeats, and how many may be missed.
#[derive(Clone, Copy, Debug)]
pub struct Heartbeats {
    /// The time between two heartbeats.
    pub tick: Duration,
    /// How many ticks make the timeout.
    pub ticks_allowed: u32,
}

impl Heartbeats {
    /// A timeout of `None` is never.
    pub fn new(peer_timeout: Option<Duration>) -> Self {
        let Some(timeout) = peer_timeout else { return Heartbeats::default() };
        let tick = LONGEST_TICK.min(timeout / FEWEST_TICKS);
        let ticks = timeout.div_duration_f64(tick).ceil() as u32;
        Heartbeats { tick, ticks_allowed: ticks.max(FEWEST_TICKS) }
    }

    /// How long an inquiry into a silent rank may take.
    pub fn inquiry_limit(self) -> Duration {
        self.tick * MOST_INQUIRY_TICKS
    }

    /// The silence that an outage just short of the timeout can cause. It may begin just before a
    /// heartbeat, and the connection must heal after it.
    pub fn outage_ticks(self) -> u32 {
        let healing = HEALING.div_duration_f64(self.tick).ceil() as u32;
        self.ticks_allowed.saturating_add(healing).saturating_add(1)
    }

    /// As [`outage_ticks`](Self::outage_ticks).
    pub fn outage_limit(self) -> Duration {
        self.tick.saturating_mul(self.outage_ticks())
    }

    /// The same pace, for a stream over one TCP socket that cannot be replaced, such as ssh's. TCP
    /// waits twice as long before each try, so it may sleep on for as long as an outage lasted.
    pub fn without_healing(self) -> Self {
        let ticks_allowed = self.outage_ticks().saturating_add(self.ticks_allowed);
        Heartbeats { ticks_allowed, ..self }
    }

    /// The silence that is too long.
    pub fn limit(self) -> Duration {
        self.tick.saturating_mul(self.ticks_allowed)
    }

    /// The silence at which an inquiry begins, so that it ends as the timeout does.
    pub(crate) fn ticks_unsuspected(self) -> u32 {
        self.ticks_allowed.saturating_sub(MOST_INQUIRY_TICKS)
    }
}

impl Default for Heartbeats {
    fn default() -> Self {
        Heartbeats { tick: LONGEST_TICK, ticks_allowed: u32::MAX }
    }
}
