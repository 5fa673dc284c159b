//! Has ranks started, carries their output, and ends the job in stages. What a rank's end means for
//! the job is left to the caller. In an elastic job, a "rank" here is a worker's number.

mod stages;
mod suspension;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use halay_core::RankSet;
use halay_core::launcher_connection::{Notice, RankMessage};
use tokio::time::sleep;

use crate::agent_group::{AgentGroup, News};
use crate::clock::{self, Timer};
use crate::lines::Tail;
use crate::output::Printer;
use crate::plan::Site;
use crate::protocol::{Assignment, Order, Report, Stream};
use crate::signals::StopSignals;
use crate::{Error, HostFault, Job, Outcome, Output, input};
pub use stages::Stage;
use stages::{SETTLE, Saves};
use suspension::Suspension;

/// What PyTorch says of the transport that `--replace-gloo` names, which Gloo lacks.
const GLOO_REFUSES: &str = "unsupported gloo device";

/// What the caller must judge.
pub enum Event {
    Ended {
        rank: usize,
        status: ExitStatus,
        at_ns: i64,
    },
    /// Nothing of the rank is left. It may never have started.
    Gone(usize),
    RankMessage(usize, RankMessage),
    /// A signal has stopped the rank's own process, or continued it.
    Stopped(usize, bool),
    /// These ranks cannot start.
    Refused(Vec<usize>, Error),
    /// Their host is lost. Its agent kills them, for it has lost us too.
    Severed(Vec<usize>, HostFault),
}

/// How one attempt at a job ended.
pub struct Attempt {
    pub result: Result<Outcome, Error>,
    /// Whether a restart would be pointless, or unwanted.
    pub is_final: bool,
}

pub struct Supervisor<'a> {
    job: &'a Job,
    pub agent_group: AgentGroup,
    pub printer: Printer,
    /// The sites that may have more to say, by their agents' numbers.
    sites: BTreeMap<usize, Site>,
    /// The ranks of which some process remains, or may yet start, and their agents.
    present: BTreeMap<usize, usize>,
    /// The ranks that have yet to end, started or not.
    pub running: BTreeSet<usize>,
    /// The ranks that handle stop requests.
    catchers: BTreeSet<usize>,
    stderr: BTreeMap<usize, Tail>,
    pub stage: Stage,
    /// When this stage gives way to the next.
    deadline: Option<Timer>,
    saves: Saves,
    suspension: Option<Suspension>,
    /// The first thing that went wrong.
    pub result: Option<Result<Outcome, Error>>,
    /// The rank whose last words explain that, and its name.
    pub culprit: Option<(usize, String)>,
    pub is_final: bool,
    signalled: bool,
    had_ctrl_c: bool,
}

impl<'a> Supervisor<'a> {
    /// `size` is the most ranks that are expected.
    pub fn new(job: &'a Job, agent_group: AgentGroup, size: usize) -> Result<Self, Error> {
        Ok(Supervisor {
            job,
            agent_group,
            printer: Printer::start(&job.style, size)?,
            sites: BTreeMap::new(),
            present: BTreeMap::new(),
            running: BTreeSet::new(),
            catchers: BTreeSet::new(),
            stderr: BTreeMap::new(),
            stage: Stage::Running,
            deadline: None,
            saves: Saves::new(job.timeouts().stall_timeout),
            suspension: None,
            result: None,
            culprit: None,
            is_final: false,
            signalled: false,
            had_ctrl_c: false,
        })
    }

    pub fn deploy(&mut self, agent: usize, site: Site, assignment: Assignment) {
        if let Some(note) = site.remote().and_then(|_| self.job.credentials_note()) {
            self.printer.remark(note);
        }
        self.present.extend(site.ranks.clone().map(|rank| (rank, agent)));
        self.running.extend(site.ranks.clone());
        self.sites.insert(agent, site);
        self.agent_group.order(agent, Order::Start(assignment.into()));
    }

    /// Whether anything of the job is left to wait for.
    pub fn has_ranks(&self) -> bool {
        !self.present.is_empty() && self.stage != Stage::GivenUp
    }

    /// The host of a rank that is present, if the job was given hosts.
    pub fn host_of(&self, rank: usize) -> Option<String> {
        Some(self.sites.get(self.present.get(&rank)?)?.host.as_ref()?.name.clone())
    }

    pub fn has_traceback(&self, rank: usize) -> bool {
        self.stderr.get(&rank).is_some_and(|tail| tail.traceback().is_some())
    }

    pub fn tell(&self, rank: usize, notice: Notice) {
        self.order_for(rank, Order::Tell(rank, notice));
    }

    pub fn order_for(&self, rank: usize, order: Order) {
        self.present
            .get(&rank)
            .into_iter()
            .for_each(|&agent| self.agent_group.order(agent, order.clone()));
    }

    /// Handles one signal, deadline or piece of news. Nothing is lost if it is cancelled.
    pub async fn step(&mut self, signals: &mut StopSignals) -> Option<Event> {
        let suspension = self.suspension.as_mut().map(|begun| &mut begun.timer);
        tokio::select! {
            // Ctrl-C reaches the ranks too. It is the cause, and their deaths are not.
            biased;
            signal = signals.next_of_any_kind() => self.handle_signal(signal),
            () = clock::expiry(suspension) => self.suspend(),
            tick = clock::tick(self.deadline.as_mut()) => self.handle_tick(tick),
            news = self.agent_group.next() => return self.handle_news(news),
        }
        None
    }

    fn handle_news(&mut self, (agent, news): News) -> Option<Event> {
        let site = self.sites.get(&agent)?;
        match news {
            Ok(Report::Output { rank, stream, bytes }) => {
                if stream == Stream::Stderr {
                    self.stderr.entry(rank).or_default().push(&bytes);
                }
                self.printer.print(rank, stream, bytes, self.agent_group.agent(agent)?.clone());
            }
            Ok(Report::InputWanted) => {
                _ = tokio::spawn(input::send_chunk(self.agent_group.agent(agent)?.downgrade()))
            }
            Ok(Report::Post(note)) => self.agent_group.order_all(&Order::Post(note)),
            Ok(Report::RankMessage(rank, RankMessage::CatchesStops)) => self.add_catcher(rank),
            Ok(Report::RankMessage(rank, RankMessage::Stopping)) => {
                self.begin_stopping(format_args!("{} {rank} got a stop request", self.job.noun()))
            }
            Ok(Report::RankMessage(rank, RankMessage::Saving)) => self.saves.begin(rank),
            Ok(Report::RankMessage(rank, RankMessage::Saved)) => self.saves.end(rank),
            Ok(Report::Stopped(rank, is_so)) => return Some(Event::Stopped(rank, is_so)),
            Ok(Report::StopRequested(request)) => request.raise(),
            Ok(Report::Suspended) => self.note_suspended(agent),
            Ok(Report::Master(_) | Report::Reached(_)) => {}
            Ok(Report::RankMessage(rank, rank_message)) => {
                return Some(Event::RankMessage(rank, rank_message));
            }
            Ok(Report::Ended { rank, status, at_ns }) => {
                self.running.remove(&rank);
                return Some(Event::Ended { rank, status: ExitStatus::from_raw(status), at_ns });
            }
            Ok(Report::Gone(rank)) => return self.forget(agent, rank),
            Ok(Report::Unstarted { rank, errno }) => {
                let program = self.job.program.clone().unwrap_or_else(|| "halay".into());
                let (host, cause) = (self.host_of(rank), io::Error::from_raw_os_error(errno));
                return Some(Event::Refused(
                    vec![rank],
                    Error::Spawn { program, rank, host, cause },
                ));
            }
            Ok(Report::NoDirectory(why)) if self.job.program.is_some() => {
                self.printer.remark(format_args!(
                    "warning: {} cannot enter the working directory, so its ranks start in the \
                     login's own: {why}",
                    site.name()
                ));
            }
            Ok(Report::NoDirectory(_)) => {}
            Ok(Report::Refused { what, fix }) => {
                let fault = HostFault { host: site.name().into(), what, fix };
                return Some(Event::Refused(
                    site.ranks.clone().collect(),
                    Error::Hosts(vec![fault]),
                ));
            }
            Ok(Report::Drained) => _ = self.release(agent),
            Err(fault) => return Some(Event::Severed(self.release(agent), fault)),
        }
        None
    }

    fn forget(&mut self, agent: usize, rank: usize) -> Option<Event> {
        self.present.remove(&rank)?;
        self.running.remove(&rank);
        self.catchers.remove(&rank);
        self.forget_saves(rank);
        if self.sites.get(&agent)?.ranks.clone().all(|rank| !self.present.contains_key(&rank)) {
            self.agent_group.order(agent, Order::Drain);
        }
        Some(Event::Gone(rank))
    }

    /// Hangs up on an agent, and returns the ranks that it still had.
    fn release(&mut self, agent: usize) -> Vec<usize> {
        self.agent_group.release(agent);
        let ranks = self.sites.remove(&agent).map(|site| site.ranks).unwrap_or_default();
        let left: Vec<_> = ranks.filter(|rank| self.present.remove(rank).is_some()).collect();
        for rank in &left {
            self.running.remove(rank);
            self.catchers.remove(rank);
            self.forget_saves(*rank);
        }
        left
    }

    /// Waits for the last output. It may wait for a slow reader, but not for long after a signal.
    pub async fn finish(mut self, signals: &mut StopSignals) -> Attempt {
        let (result, is_final, signalled) = (self.result.take(), self.is_final, self.signalled);
        let signal = tokio::select! {
            () = self.drain() => None,
            () = sleep(SETTLE), if signalled => None,
            signal = signals.next() => Some(signal),
        };
        let unharmed = signal.map_or(Outcome::Succeeded, |signal| Outcome::Interrupted { signal });
        Attempt { result: result.unwrap_or(Ok(unharmed)), is_final: is_final || signal.is_some() }
    }

    /// Writes the last output, and then again that of the culprit.
    async fn drain(mut self) {
        if !self.present.is_empty() {
            let ranks: RankSet = self.present.keys().copied().collect();
            self.printer.remark(format_args!(
                "processes of {ranks} may have survived SIGKILL; `ps f` shows them under \
                 rank-keeper"
            ));
            let agents = BTreeSet::from_iter(self.present.values().copied());
            agents.into_iter().for_each(|agent| self.agent_group.order(agent, Order::Drain));
        }
        while !self.sites.is_empty() {
            let news = self.agent_group.next().await;
            self.handle_news(news);
        }
        let is_tagged = self.job.style.output != Output::Inherited;
        if let Some((rank, name)) = self.culprit.filter(|_| is_tagged) {
            for line in self.stderr.get(&rank).map(Tail::last_words).unwrap_or_default() {
                self.printer.remark(format_args!("{name} said: {line}"));
            }
        }
        let mut last_words = self.stderr.values().flat_map(Tail::last_words);
        if self.job.variable("HALAY_REPLACE_GLOO").is_some()
            && last_words.any(|line| line.contains(GLOO_REFUSES))
        {
            let fix = "--replace-gloo needs the package halay in the program's Python; install it";
            self.printer.remark(fix);
        }
        tokio::join!(self.printer.finish(), self.agent_group.dismiss());
    }
}
