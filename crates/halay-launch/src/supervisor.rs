//! Starts the ranks, watches them, and ends the job in stages.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use halay_core::RankSet;
use rustix::process::{Signal, kill_process};
use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, sleep_until};

use crate::output::Forwarder;
use crate::rank::{Event, Rank};
use crate::signals::{self, StopSignals};
use crate::{Error, Outcome, descendants};

/// Time to end unasked: ranks take about 0.25 s to name a lost peer.
const SETTLE: Duration = Duration::from_secs(1);
/// Time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Time for SIGKILL to work. It may not, on a process stuck in a driver or owned by another user.
const KILL_WAIT: Duration = Duration::from_secs(30);

/// Runs one rank for each command, until nothing of the job is left.
pub async fn supervise(commands: impl ExactSizeIterator<Item = Command>) -> Result<Outcome, Error> {
    signals::keep_exit_statuses();
    let mut signals = StopSignals::catch().map_err(Error::system("catch signals"))?;
    let output = Forwarder::start().map_err(Error::system("start a thread"))?;
    let (report, mut events) = mpsc::unbounded_channel();
    let mut job = Supervisor::new(commands.len());
    let mut commands = commands.enumerate();

    while job.stage == Stage::Running || (!job.ranks.is_empty() && job.stage != Stage::GivenUp) {
        let starting = job.stage == Stage::Running && commands.len() > 0;
        tokio::select! {
            // Ctrl-C reaches the ranks too. It is the cause, and their deaths are not.
            biased;
            signal = signals.next() => job.handle_signal(signal),
            Some(event) = events.recv() => job.handle_event(event),
            () = sleep_until(job.deadline), if job.stage != Stage::Running => job.escalate(),
            // One rank a turn, so that a failure or a signal cuts a long start short.
            () = yield_now(), if starting => {
                if let Some((rank, command)) = commands.next() {
                    let program = command.get_program().to_owned();
                    match Rank::start(rank, command, &output, report.clone()) {
                        Ok(started) => _ = job.ranks.insert(rank, started),
                        Err(cause) => job.fail_to_start(Error::Spawn { program, rank, cause }),
                    }
                }
            }
        }
    }

    // Output may wait for a slow reader, but not for long once we have been told to stop.
    tokio::select! {
        () = output.finish(job.survivors()) => {}
        () = sleep(SETTLE), if job.signalled => {}
        signal = signals.next() => job.handle_signal(signal),
    }
    job.result.unwrap_or(Ok(Outcome::Succeeded))
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Running,
    /// A rank has failed or all have ended. What remains may still end by itself.
    Settling,
    Terminated,
    Killed,
    GivenUp,
}

struct Supervisor {
    /// The ranks of which some process remains.
    ranks: BTreeMap<usize, Rank>,
    /// How many ranks have yet to end, started or not.
    unfinished: usize,
    stage: Stage,
    /// When this stage gives way to the next.
    deadline: Instant,
    /// The first thing that went wrong.
    result: Option<Result<Outcome, Error>>,
    signalled: bool,
}

impl Supervisor {
    fn new(size: usize) -> Self {
        Supervisor {
            ranks: BTreeMap::new(),
            unfinished: size,
            stage: Stage::Running,
            deadline: Instant::now(),
            result: None,
            signalled: false,
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Ended(rank, status) => self.end_rank(rank, status),
            Event::Gone(rank) => {
                // A keeper that was killed could not report, and took its rank with it.
                self.end_rank(rank, ExitStatus::from_raw(libc::SIGKILL));
                if let Some(gone) = self.ranks.remove(&rank) {
                    gone.reap();
                }
            }
        }
    }

    fn end_rank(&mut self, rank: usize, status: ExitStatus) {
        let Some(ended) = self.ranks.get_mut(&rank).filter(|rank| rank.running) else { return };
        ended.running = false;
        self.unfinished -= 1;
        if !status.success() {
            self.result.get_or_insert(Ok(Outcome::Failed { rank, status }));
        }
        if !status.success() || self.unfinished == 0 {
            self.advance_to(Stage::Settling);
        }
    }

    fn handle_signal(&mut self, signal: i32) {
        self.result.get_or_insert(Ok(Outcome::Interrupted { signal }));
        // Only Ctrl-C hurries: `timeout` and a closing terminal send their signals twice.
        let hurry = signal == libc::SIGINT && self.stage >= Stage::Terminated;
        self.advance_to(if hurry { Stage::Killed } else { Stage::Terminated });
        self.signalled = true;
    }

    fn fail_to_start(&mut self, error: Error) {
        self.result.get_or_insert(Err(error));
        self.advance_to(Stage::Terminated);
    }

    fn escalate(&mut self) {
        self.advance_to(match self.stage {
            Stage::Running | Stage::Settling => Stage::Terminated,
            Stage::Terminated => Stage::Killed,
            Stage::Killed | Stage::GivenUp => Stage::GivenUp,
        });
    }

    fn advance_to(&mut self, stage: Stage) {
        if stage <= self.stage {
            return;
        }
        let wait = match stage {
            Stage::Running | Stage::GivenUp => Duration::ZERO,
            Stage::Settling => SETTLE,
            Stage::Terminated => {
                for process in descendants::of(self.ranks.values().map(Rank::keeper)) {
                    let _ = kill_process(process, Signal::TERM);
                    // A stopped process cannot act on it.
                    let _ = kill_process(process, Signal::CONT);
                }
                GRACE
            }
            Stage::Killed => {
                self.ranks.values_mut().for_each(Rank::kill);
                KILL_WAIT
            }
        };
        (self.stage, self.deadline) = (stage, Instant::now() + wait);
    }

    /// A warning about the ranks that SIGKILL did not end.
    fn survivors(&self) -> Option<String> {
        let ranks: RankSet = self.ranks.keys().copied().collect();
        ranks.first().map(|_| {
            format!("processes of {ranks} survived SIGKILL; `ps f` shows them under rank-keeper")
        })
    }
}
