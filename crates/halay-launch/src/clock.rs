//! Timers that leave out the time for which this process was stopped.
//!
//! The monotonic clock runs on while a job is suspended, so every deadline would pass on resuming.
//! These timers count short ticks instead, and a suspension of any length is one tick.

use std::time::Duration;
use std::{future, io};

use tokio::time::{Instant, sleep_until};

const FEWEST_TICKS: u32 = 8;
const SHORTEST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(500);

/// Its waits lose nothing if they are cancelled.
pub struct Timer {
    left: Duration,
    tick: Duration,
    due: Instant,
}

impl Timer {
    pub fn new(time: Duration) -> Self {
        let tick = (time / FEWEST_TICKS).clamp(SHORTEST_TICK, LONGEST_TICK);
        Timer { left: time, tick, due: Instant::now() + tick }
    }

    /// Counts `time` off, and tells whether that was the last.
    pub fn spend(&mut self, time: Duration) -> bool {
        self.left = self.left.saturating_sub(time);
        self.left.is_zero()
    }

    async fn tick(&mut self) -> Duration {
        sleep_until(self.due).await;
        self.due = Instant::now() + self.tick;
        self.tick
    }

    async fn expiry(&mut self) {
        loop {
            let tick = self.tick().await;
            if self.spend(tick) {
                return;
            }
        }
    }
}

/// Waits for one tick, and leaves it to the caller to spend. With no timer, it never returns.
pub async fn tick(timer: Option<&mut Timer>) -> Duration {
    match timer {
        Some(timer) => timer.tick().await,
        None => future::pending().await,
    }
}

/// With no timer, it never returns.
pub async fn expiry(timer: Option<&mut Timer>) {
    match timer {
        Some(timer) => timer.expiry().await,
        None => future::pending().await,
    }
}

/// Fails with `TimedOut` if `work` takes longer than `limit`.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> io::Result<T> {
    let mut timer = Timer::new(limit);
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = timer.expiry() => Err(io::ErrorKind::TimedOut.into()),
    }
}
