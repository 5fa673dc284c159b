//! Has the ranks started, watches them, and ends the job in stages.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use halay_core::RankSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::crew::{Crew, News};
use crate::lines::Tail;
use crate::outcome::label;
use crate::output::Printer;
use crate::plan::Site;
use crate::protocol::{Order, Report, Stream};
use crate::signals::StopSignals;
use crate::{Error, HostFault, Job, Outcome, Output, input};

/// Time to end unasked: ranks take about 0.25 s to name a lost peer.
const SETTLE: Duration = Duration::from_secs(1);
/// Time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Time for SIGKILL to work. It may not, on a process stuck in a driver or owned by another user.
const KILL_WAIT: Duration = Duration::from_secs(30);
/// Lines of the failed rank's stderr that are shown again, below the other ranks' errors.
const REPEATED_LINES: usize = 10;

/// Runs `job` on `sites`, until nothing of it is left.
pub async fn supervise(job: &Job, sites: &[Site]) -> Result<Outcome, Error> {
    let mut signals = StopSignals::catch().map_err(Error::system("catch signals"))?;
    let crew = tokio::select! {
        crew = Crew::assemble(job, sites) => crew?,
        signal = signals.next() => return Ok(Outcome::Interrupted { signal }),
    };
    let mut supervisor = Supervisor::start(job, sites, crew)?;
    while !supervisor.present.is_empty() && supervisor.stage != Stage::GivenUp {
        tokio::select! {
            // Ctrl-C reaches the ranks too. It is the cause, and their deaths are not.
            biased;
            signal = signals.next() => supervisor.handle_signal(signal),
            () = sleep_until(supervisor.deadline), if supervisor.stage != Stage::Running => supervisor.escalate(),
            Some(news) = supervisor.crew.next() => supervisor.handle_news(news),
        }
    }

    let (result, signalled) = (supervisor.result.take(), supervisor.signalled);
    let culprit = match &result {
        Some(Ok(Outcome::Failed { rank, host, .. })) => Some((*rank, label(*rank, host))),
        _ => None,
    };
    // Output may wait for a slow reader, but not for long once we have been told to stop.
    let last_signal = tokio::select! {
        () = supervisor.finish(culprit) => None,
        () = sleep(SETTLE), if signalled => None,
        signal = signals.next() => Some(signal),
    };
    result.unwrap_or(Ok(
        last_signal.map_or(Outcome::Succeeded, |signal| Outcome::Interrupted { signal })
    ))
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

struct Supervisor<'a> {
    job: &'a Job,
    sites: &'a [Site],
    crew: Crew,
    printer: Printer,
    /// The ranks of which some process remains, or may yet start.
    present: BTreeSet<usize>,
    /// How many ranks have yet to end, started or not.
    unfinished: usize,
    /// The sites that may have more output.
    undrained: BTreeSet<usize>,
    stderr: BTreeMap<usize, Tail>,
    stage: Stage,
    /// When this stage gives way to the next.
    deadline: Instant,
    /// The first thing that went wrong.
    result: Option<Result<Outcome, Error>>,
    /// When that was, if it was a rank's failure.
    failed_at_ns: Option<i64>,
    signalled: bool,
}

impl<'a> Supervisor<'a> {
    fn start(job: &'a Job, sites: &'a [Site], crew: Crew) -> Result<Self, Error> {
        let size = sites.last().map_or(0, |site| site.ranks.end);
        let printer = Printer::start(&job.style, size)?;
        let assignments = job.assignments(sites).map_err(Error::system("draw the job's secret"))?;
        for (site, assignment) in assignments.into_iter().enumerate() {
            let _ = crew.agent(site).send(Order::Start(assignment.into()));
        }
        Ok(Supervisor {
            job,
            sites,
            crew,
            printer,
            present: (0..size).collect(),
            unfinished: size,
            undrained: (0..sites.len()).collect(),
            stderr: BTreeMap::new(),
            stage: Stage::Running,
            deadline: Instant::now(),
            result: None,
            failed_at_ns: None,
            signalled: false,
        })
    }

    fn handle_news(&mut self, (index, news): News) {
        let site = &self.sites[index];
        let host = || site.host.as_ref().map(|host| host.name.clone());
        match news {
            Ok(Report::Output { rank, stream, bytes }) => {
                if stream == Stream::Stderr {
                    self.stderr.entry(rank).or_default().push(&bytes);
                }
                self.printer.print(rank, stream, bytes, self.crew.agent(index).clone());
            }
            Ok(Report::InputWanted) => _ = tokio::spawn(input::send_chunk(self.crew.agent(index).downgrade())),
            Ok(Report::Post(note)) => self.crew.order_all(&Order::Post(note)),
            Ok(Report::Ended { rank, status, at_ns }) => {
                self.end_rank(rank, host(), ExitStatus::from_raw(status), at_ns);
            }
            Ok(Report::Gone(rank)) => _ = self.present.remove(&rank),
            Ok(Report::Unstarted { rank, errno }) => {
                let program = self.job.program.clone().unwrap_or_else(|| "halay".into());
                let cause = io::Error::from_raw_os_error(errno);
                self.abort(Error::Spawn { program, rank, host: host(), cause });
            }
            Ok(Report::NoDirectory(why)) if self.job.program.is_some() => self.printer.remark(format_args!(
                "warning: {} cannot enter the working directory, so its ranks start in the login's own: {why}",
                site.name()
            )),
            Ok(Report::NoDirectory(_)) => {}
            Ok(Report::Refused { what, fix }) => {
                self.abort(Error::Hosts(vec![HostFault { host: site.name().into(), what, fix }]));
            }
            Ok(Report::Drained) => _ = self.undrained.remove(&index),
            Err(fault) => self.lose_site(index, fault),
        }
    }

    fn end_rank(&mut self, rank: usize, host: Option<String>, status: ExitStatus, at_ns: i64) {
        self.unfinished = self.unfinished.saturating_sub(1);
        // News from afar can be overtaken by news of the failures that it caused.
        let is_first =
            self.result.is_none() || self.failed_at_ns.is_some_and(|first| at_ns < first);
        if !status.success() && is_first {
            self.result = Some(Ok(Outcome::Failed { rank, host, status }));
            self.failed_at_ns = Some(at_ns);
        }
        if !status.success() || self.unfinished == 0 {
            self.advance_to(Stage::Settling);
        }
        self.crew.order_all(&Order::Silence(rank));
    }

    /// Its agent kills its ranks, for it has lost us too.
    fn lose_site(&mut self, index: usize, fault: HostFault) {
        self.undrained.remove(&index);
        let lost = self.sites[index].ranks.clone().filter(|rank| self.present.remove(rank)).count();
        if lost > 0 && self.result.is_none() {
            self.abort(Error::Hosts(vec![fault]));
        } else {
            self.printer.remark(fault);
        }
    }

    fn handle_signal(&mut self, signal: i32) {
        self.result.get_or_insert(Ok(Outcome::Interrupted { signal }));
        // Only Ctrl-C hurries: `timeout` and a closing terminal send their signals twice.
        if signal == libc::SIGINT {
            self.escalate();
        } else {
            self.advance_to(Stage::Terminated);
        }
        self.signalled = true;
    }

    fn abort(&mut self, error: Error) {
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
                self.crew.order_all(&Order::Terminate);
                GRACE
            }
            Stage::Killed => {
                self.crew.order_all(&Order::Kill);
                KILL_WAIT
            }
        };
        (self.stage, self.deadline) = (stage, Instant::now() + wait);
    }

    /// Writes the last output, and then again that of the rank that failed first.
    async fn finish(mut self, culprit: Option<(usize, String)>) {
        if !self.present.is_empty() {
            let ranks: RankSet = self.present.iter().copied().collect();
            self.printer.remark(format_args!(
                "processes of {ranks} may have survived SIGKILL; `ps f` shows them under rank-keeper"
            ));
        }
        self.crew.order_all(&Order::Drain);
        while !self.undrained.is_empty()
            && let Some(news) = self.crew.next().await
        {
            self.handle_news(news);
        }
        let size = self.sites.last().map_or(0, |site| site.ranks.end);
        if let Some((rank, label)) =
            culprit.filter(|_| size > 1 && self.job.style.output != Output::Inherited)
        {
            let lines = self.stderr.get(&rank).map(Tail::lines).unwrap_or_default();
            for line in &lines[lines.len().saturating_sub(REPEATED_LINES)..] {
                self.printer.remark(format_args!("{label} said: {line}"));
            }
        }
        tokio::join!(self.printer.finish(), self.crew.dismiss());
    }
}
