//! The stages by which a job ends, and the signals that begin them.

use std::fmt::Display;
use std::future;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use halay_core::hotline::Notice;
use tokio::time::{Instant, sleep_until};

use super::Supervisor;
use crate::outcome::signal_name;
use crate::protocol::Order;
use crate::{Error, Outcome};

/// Time to end unasked: ranks take about 0.25 s to name a lost peer.
pub const SETTLE: Duration = Duration::from_secs(1);
/// Time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Time for SIGKILL to work. It may not, on a process stuck in a driver or owned by another user.
const KILL_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Running,
    /// The ranks have been asked to stop, and have `HALAY_STOP_GRACE` to do it in.
    Stopping,
    /// A rank has failed or all have ended. What remains may still end by itself.
    Settling,
    Terminated,
    Killed,
    GivenUp,
}

impl Supervisor<'_> {
    /// Begins the end, after a failure or once all ranks have ended.
    ///
    /// A failure does not cut a stop short: it may be only that of a wrapper which got the same
    /// signal, and whose program is still saving.
    pub fn settle(&mut self) {
        if self.stage != Stage::Stopping || self.result.is_none() {
            self.advance_to(Stage::Settling);
        }
    }

    pub fn abort(&mut self, error: Error) {
        self.result.get_or_insert(Err(error));
        self.advance_to(Stage::Terminated);
    }

    pub(super) fn handle_signal(&mut self, signal: i32) {
        self.is_final = true;
        if is_stop_request(signal) && !self.catchers.is_empty() && self.may_stop() {
            return self.begin_stopping(format_args!("got {}", signal_name(signal)));
        }
        self.result.get_or_insert(Ok(Outcome::Interrupted { signal }));
        // Only Ctrl-C hurries: `timeout` and a closing terminal send their signals twice.
        if signal == libc::SIGINT {
            self.escalate();
        } else {
            self.advance_to(Stage::Terminated);
        }
        self.signalled = true;
    }

    pub(super) fn add_catcher(&mut self, rank: usize) {
        self.catchers.insert(rank);
        if self.stage == Stage::Stopping {
            self.tell(rank, Notice::Stop);
        }
    }

    pub(super) fn begin_stopping(&mut self, why: impl Display) {
        if self.stage != Stage::Stopping && self.may_stop() {
            self.stage = Stage::Running;
            let grace = self.job.patience().stop;
            let limit = grace.map(|grace| format!(", and have {} s", grace.as_secs_f64()));
            let limit = limit.unwrap_or_default();
            self.printer.remark(format_args!("{why}; all ranks are asked to stop{limit}"));
            self.is_final = true;
            self.advance_to(Stage::Stopping);
        }
    }

    pub(super) fn handle_deadline(&mut self) {
        if self.stage == Stage::Stopping && !self.running.is_empty() {
            let cause = "the job did not end within HALAY_STOP_GRACE of a stop request; raise it, \
                         or have the program call stop_requested more often";
            let overdue = Outcome::Broken { cause: cause.into(), code: 128 + libc::SIGTERM as u8 };
            self.result.get_or_insert(Ok(overdue));
        }
        self.escalate();
    }

    /// When a signal goes to a whole group, the news of a wrapper's death can come before the signal
    /// does. So a stop may still begin while that death settles.
    fn may_stop(&self) -> bool {
        let died_of_request = matches!(
            &self.result,
            Some(Ok(Outcome::Failed { status, .. })) if status.signal().is_some_and(is_stop_request)
        );
        self.stage <= Stage::Stopping || self.stage == Stage::Settling && died_of_request
    }

    fn escalate(&mut self) {
        self.advance_to(match self.stage {
            Stage::Running | Stage::Stopping | Stage::Settling => Stage::Terminated,
            Stage::Terminated => Stage::Killed,
            Stage::Killed | Stage::GivenUp => Stage::GivenUp,
        });
    }

    fn advance_to(&mut self, stage: Stage) {
        if stage <= self.stage {
            return;
        }
        let wait = match stage {
            Stage::Running | Stage::GivenUp => None,
            Stage::Stopping => {
                self.catchers.iter().for_each(|&rank| self.tell(rank, Notice::Stop));
                self.job.patience().stop
            }
            Stage::Settling => Some(SETTLE),
            Stage::Terminated => {
                self.crew.order_all(&Order::Terminate);
                Some(GRACE)
            }
            Stage::Killed => {
                self.crew.order_all(&Order::Kill);
                Some(KILL_WAIT)
            }
        };
        (self.stage, self.deadline) = (stage, wait.map(|wait| Instant::now() + wait));
    }
}

fn is_stop_request(signal: i32) -> bool {
    matches!(signal, libc::SIGTERM | libc::SIGUSR1)
}

/// Never returns if there is no deadline.
pub async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => future::pending().await,
    }
}
