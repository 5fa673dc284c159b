//! The time that a rank spends in calls. Ranks in step share the length of a step, so the one that
//! spends the least in calls is the one that the others wait for.
//!
//! A call is timed from its start if it is large, and otherwise from its first long wait. Quick
//! calls thus read no clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use halay_bootstrap::RECENT;
use parking_lot::Mutex;

/// A recent share is off by at most this much time.
const RESOLUTION: Duration = Duration::from_millis(50);

/// Time in several calls at once counts once.
pub struct CallClock(Mutex<ClockState>);

/// Keeps the clock running.
pub struct InCall<'a>(&'a CallClock);

struct ClockState {
    calls: usize,
    /// When `calls` last changed, and the total by then.
    latest: (Instant, Duration),
    /// Some earlier values of that, oldest first. At most the first is older than [`RECENT`].
    marks: VecDeque<(Instant, Duration)>,
}

impl CallClock {
    #[cold]
    pub fn start(&self) -> InCall<'_> {
        self.count(1);
        InCall(self)
    }

    /// The total, and the share of the last [`RECENT`].
    pub fn read(&self) -> (Duration, f64) {
        let mut state = self.0.lock();
        state.advance(Instant::now());
        (state.latest.1, state.recent_share())
    }

    #[cold]
    fn count(&self, change: isize) {
        let mut state = self.0.lock();
        state.advance(Instant::now());
        state.calls = state.calls.saturating_add_signed(change);
    }
}

impl Default for CallClock {
    fn default() -> Self {
        CallClock(ClockState::new(Instant::now()).into())
    }
}

impl Drop for InCall<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.count(-1);
    }
}

impl ClockState {
    fn new(now: Instant) -> Self {
        let latest = (now, Duration::ZERO);
        ClockState { calls: 0, latest, marks: [latest].into() }
    }

    fn advance(&mut self, now: Instant) {
        let (then, total) = self.latest;
        self.latest = (now, if self.calls > 0 { total + (now - then) } else { total });
        if self.marks.back().is_none_or(|&(marked, _)| now - marked >= RESOLUTION) {
            self.marks.push_back(self.latest);
        }
        while self.marks.get(1).is_some_and(|&(marked, _)| now - marked >= RECENT) {
            self.marks.pop_front();
        }
    }

    fn recent_share(&self) -> f64 {
        let ((now, total), (first, before)) = (self.latest, self.marks[0]);
        let (second, after) = self.marks.get(1).copied().unwrap_or(self.latest);
        // The window begins somewhere between the first two marks.
        let span = (now - first).min(RECENT);
        let outside = (now - first - span).div_duration_f64((second - first).max(RESOLUTION));
        let within = (total - before).as_secs_f64() - outside * (after - before).as_secs_f64();
        (within / span.max(RESOLUTION).as_secs_f64()).clamp(0.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share after spending so many milliseconds in so many calls, one phase after another.
    fn percent_after(phases: &[(u64, usize)]) -> f64 {
        let mut state = ClockState::new(Instant::now());
        for &(ms, calls) in phases {
            state.calls = calls;
            state.advance(state.latest.0 + Duration::from_millis(ms));
        }
        assert!(state.marks.len() <= 102);
        (100.0 * state.recent_share()).round()
    }

    #[test]
    fn the_share_covers_just_the_last_seconds() {
        assert_eq!(percent_after(&[]), 0.0);
        assert_eq!(percent_after(&[(300, 0), (100, 2)]), 25.0);
        assert_eq!(percent_after(&[(60_000, 1), (4000, 0)]), 20.0);
        assert_eq!(percent_after(&[(60_000, 0), (4000, 1)]), 80.0);
        assert_eq!(percent_after(&[(60_000, 1), (5000, 0)]), 0.0);
        let steps = [[(1, 0), (3, 1)].repeat(5000), [(9, 0), (1, 1)].repeat(500)].concat();
        assert_eq!(percent_after(&steps), 10.0);
    }
}
