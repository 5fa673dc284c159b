//! Yielding a core, and learning from how long that takes who else is using it.
//!
//! A short yield went to another waiting rank. The kernel can take a tenth of a second to part two
//! such threads, while a core stands idle and a small allreduce is twenty times slower. So a thread
//! moves itself. Pinning would do too, but would also confine the program's own threads.
//!
//! A long yield went to a thread that computes, and that keeps the core for a whole time slice.
//! Sleeping is then far quicker, because the kernel favours a thread that has just been woken.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// A yield that takes longer has let another thread run.
const LONE_YIELD: Duration = Duration::from_micros(3);
const LONG_YIELD: Duration = Duration::from_millis(1);
/// Fewer in a row may be only a passing thread.
const SHARED_YIELDS: u32 = 8;
/// After long yields a thread stops yielding for a while, which doubles while they go on.
const SHORTEST_RESPITE: Duration = Duration::from_millis(4);
const LONGEST_RESPITE: Duration = Duration::from_secs(1);

/// What a thread's recent yields have shown.
#[derive(Clone, Copy)]
struct History {
    shared_in_a_row: u32,
    /// The respite after the last long yield, and its end.
    respite: Option<(Duration, Instant)>,
}

thread_local! {
    static HISTORY: Cell<History> = const { Cell::new(History { shared_in_a_row: 0, respite: None }) };
}

/// Yields, unless that has lately been costly, and returns whether it did. If the core keeps
/// turning out to be shared, the thread moves to the core `home`.
pub fn try_yield(now: Instant, home: Option<usize>) -> bool {
    let mut history = HISTORY.get();
    if history.is_wary(now) {
        return false;
    }
    thread::yield_now();
    if history.note_yield(now, now.elapsed())
        && let Some(home) = home.filter(|&home| home != sched_getcpu())
    {
        // Staying is only slower.
        let _ = move_to(home);
    }
    HISTORY.set(history);
    true
}

impl History {
    fn is_wary(&self, now: Instant) -> bool {
        self.respite.is_some_and(|(_, end)| now < end)
    }

    /// Returns whether it is time to move.
    fn note_yield(&mut self, start: Instant, took: Duration) -> bool {
        if took > LONG_YIELD {
            // One alone may be a hiccup, so it earns no respite yet.
            let length = match self.respite {
                Some((length, end)) if start < end + SHORTEST_RESPITE => {
                    (2 * length).clamp(SHORTEST_RESPITE, LONGEST_RESPITE)
                }
                _ => Duration::ZERO,
            };
            self.respite = Some((length, start + took + length));
        }
        let in_a_row = if took > LONE_YIELD { self.shared_in_a_row + 1 } else { 0 };
        self.shared_in_a_row = in_a_row % SHARED_YIELDS;
        in_a_row == SHARED_YIELDS
    }
}

/// The thread's affinity ends as it was, so the kernel is free to move it again.
fn move_to(core: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    if core < CpuSet::MAX_CPU && allowed.is_set(core) {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)?;
        sched_setaffinity(None, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRESH: History = History { shared_in_a_row: 0, respite: None };

    #[test]
    fn only_a_run_of_shared_yields_calls_for_a_move() {
        let (mut history, now) = (FRESH, Instant::now());
        let took_us = [9, 9, 9, 1, 9, 9, 9, 9, 9, 9, 9, 9, 9];
        let moves = took_us.map(|took| history.note_yield(now, Duration::from_micros(took)));
        assert_eq!(moves.iter().position(|&moves| moves), Some(11));
        assert!(!moves[12] && !history.is_wary(now));
    }

    #[test]
    fn long_yields_are_avoided_for_longer_the_more_they_recur() {
        let (mut history, mut now) = (FRESH, Instant::now());
        let millisecond = Duration::from_millis(1);
        let mut respite_after = |pause_ms| {
            now += pause_ms * millisecond;
            history.note_yield(now, 3 * millisecond);
            now += 3 * millisecond;
            let wary_ms = (0..).take_while(|&ms| history.is_wary(now + ms * millisecond)).count();
            now += wary_ms as u32 * millisecond;
            wary_ms
        };
        assert_eq!([0, 1, 1, 1, 50, 1].map(&mut respite_after), [0, 4, 8, 16, 0, 4]);
    }

    #[test]
    fn moving_leaves_the_affinity_as_it_was() {
        let before = sched_getaffinity(None).unwrap();
        for core in (0..64).chain([CpuSet::MAX_CPU, usize::MAX]) {
            move_to(core).unwrap();
            assert!(sched_getaffinity(None).unwrap() == before);
        }
    }
}
