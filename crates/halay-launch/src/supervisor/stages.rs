//! The stages by which a job ends, and the signals that begin them.
//!
//! No stage's time runs while a rank saves a checkpoint.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use halay_core::RankSet;
use halay_core::launcher_connection::Notice;

use super::Supervisor;
use crate::clock::Timer;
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
    /// A rank has failed, or all have ended, or SIGTERM waits for a save. What remains may still end
    /// by itself.
    Settling,
    Terminated,
    Killed,
    GivenUp,
}

/// The checkpoints that ranks are saving.
pub struct Saves {
    /// How many, by rank.
    under_way: BTreeMap<usize, usize>,
    /// How much longer they may hold up the job's end. `None` is for ever.
    time_left: Option<Duration>,
    is_announced: bool,
}

impl Saves {
    pub fn new(limit: Option<Duration>) -> Self {
        Saves { under_way: BTreeMap::new(), time_left: limit, is_announced: false }
    }

    pub fn begin(&mut self, rank: usize) {
        *self.under_way.entry(rank).or_default() += 1;
    }

    pub fn end(&mut self, rank: usize) {
        if let Some(count @ 2..) = self.under_way.remove(&rank) {
            self.under_way.insert(rank, count - 1);
        }
    }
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
        self.terminate();
    }

    /// Waits no longer for the saves of a rank that is frozen or gone.
    pub fn forget_saves(&mut self, rank: usize) {
        self.saves.under_way.remove(&rank);
    }

    pub(super) fn handle_signal(&mut self, signal: i32) {
        if signal == libc::SIGTSTP {
            return self.begin_suspension();
        }
        self.is_final = true;
        if is_stop_request(signal) && !self.catchers.is_empty() && self.may_stop() {
            return self.begin_stopping(format_args!("got {}", signal_name(signal)));
        }
        self.result.get_or_insert(Ok(Outcome::Interrupted { signal }));
        // Only Ctrl-C hurries: `timeout` and a closing terminal send their signals twice.
        let is_ctrl_c = signal == libc::SIGINT;
        match (is_ctrl_c, self.awaits_saves()) {
            (true, true) if self.had_ctrl_c => self.advance_to(Stage::Killed),
            (true, false) => self.escalate(),
            _ => self.terminate(),
        }
        self.had_ctrl_c |= is_ctrl_c;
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

    pub(super) fn handle_tick(&mut self, tick: Duration) {
        if self.awaits_saves() {
            self.wait_for_saves(tick);
        } else if self.deadline.as_mut().is_some_and(|deadline| deadline.spend(tick)) {
            self.handle_deadline();
        }
    }

    fn awaits_saves(&self) -> bool {
        let Saves { under_way, time_left, .. } = &self.saves;
        !under_way.is_empty() && *time_left != Some(Duration::ZERO) && self.stage < Stage::Killed
    }

    fn wait_for_saves(&mut self, tick: Duration) {
        let savers = RankSet::from_iter(self.saves.under_way.keys().copied()).to_string();
        let savers = savers.replacen("rank", self.job.noun(), 1);
        self.saves.time_left = self.saves.time_left.map(|left| left.saturating_sub(tick));
        if !self.awaits_saves() {
            self.printer.remark(format_args!(
                "the save on {savers} did not finish within HALAY_STALL_TIMEOUT; check the disk, \
                 or raise the setting"
            ));
        } else if !mem::replace(&mut self.saves.is_announced, true) {
            self.printer.remark(format_args!(
                "waiting for {savers} to finish saving a checkpoint; a second Ctrl-C kills the job"
            ));
        }
    }

    fn terminate(&mut self) {
        self.advance_to(if self.awaits_saves() { Stage::Settling } else { Stage::Terminated });
    }

    fn handle_deadline(&mut self) {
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
                self.agent_group.order_all(&Order::Terminate);
                Some(GRACE)
            }
            Stage::Killed => {
                self.agent_group.order_all(&Order::Kill);
                Some(KILL_WAIT)
            }
        };
        (self.stage, self.deadline) = (stage, wait.map(Timer::new));
    }
}

fn is_stop_request(signal: i32) -> bool {
    matches!(signal, libc::SIGTERM | libc::SIGUSR1)
}
