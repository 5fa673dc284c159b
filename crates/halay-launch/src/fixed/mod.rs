//! A job of fixed size, which its first failure ends, unless it has ranks to spare.

mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitStatus;
use std::time::Duration;

use halay_core::RankSet;
use halay_core::launcher_connection::{FailureKind, FailureReport, RankMessage};

use crate::agent_group::AgentGroup;
use crate::blame::Stall;
use crate::clock::{Timer, expiry};
use crate::outcome::label;
use crate::plan::Site;
use crate::protocol::Order;
use crate::signals::StopSignals;
use crate::supervisor::{Attempt, Event, Stage, Supervisor};
use crate::{Error, HostFault, Job, Outcome, torchrun};

/// For the ranks that still run to say that they are victims too.
const HEARING: Duration = Duration::from_secs(1);

/// Runs `job` once, until nothing of it is left. After an error, no rank has started.
pub async fn supervise(job: &Job, signals: &mut StopSignals) -> Result<Attempt, Error> {
    let sites = job.sites()?;
    let size = sites.last().map_or(0, |site| site.ranks.end);
    let assemble = async {
        let mut agent_group = AgentGroup::assemble(job, &sites).await?;
        let master = torchrun::find_master(job, &mut agent_group, &sites).await?;
        Ok::<_, Error>((agent_group, master))
    };
    let (agent_group, (addresses, port)) = tokio::select! {
        assembled = assemble => assembled?,
        signal = signals.next() => {
            return Ok(Attempt { result: Ok(Outcome::Interrupted { signal }), is_final: true });
        }
    };
    let mut supervisor = Supervisor::new(job, agent_group, size)?;
    supervisor.printer.open_logs(0..size)?;
    for (agent, (site, address)) in sites.iter().zip(&addresses).enumerate() {
        let defaults = torchrun::of_site(agent, sites.len(), address, port);
        supervisor.deploy(agent, site.clone(), job.assignment(site, Some(size), &defaults));
    }
    let mut analysis = FailureAnalysis {
        supervisor,
        sites,
        failed_at_ns: None,
        complaints: BTreeMap::new(),
        spare: job.max_losses.min(size.saturating_sub(1)),
        given_up: BTreeSet::new(),
        stall: Stall::default(),
        stopped: BTreeSet::new(),
        hearing: None,
        standstill: None,
        peer_timeout: job.patience().silence,
    };
    while analysis.supervisor.has_ranks() {
        let standstill = analysis.standstill.as_mut().map(|(timer, _)| timer);
        tokio::select! {
            biased;
            event = analysis.supervisor.step(signals) => {
                event.into_iter().for_each(|event| analysis.judge(event));
            }
            () = expiry(analysis.hearing.as_mut()) => analysis.end_hearing(),
            () = expiry(standstill) => analysis.end_standstill(),
        }
    }
    Ok(analysis.close().finish(signals).await)
}

/// Finds the first cause among the failures that follow from it.
struct FailureAnalysis<'a> {
    supervisor: Supervisor<'a>,
    sites: Vec<Site>,
    /// When the first failure was, if it was a rank's end.
    failed_at_ns: Option<i64>,
    /// What ranks said of their failed worlds. A frozen rank is known only from these.
    complaints: BTreeMap<usize, FailureReport>,
    /// How many more ranks may fail while the job goes on.
    spare: usize,
    /// The ranks that any complaint has blamed alone.
    given_up: BTreeSet<usize>,
    stall: Stall,
    /// Runs from a rank's end, until those that remain are judged.
    hearing: Option<Timer>,
    /// The ranks whose own processes are stopped by a signal, or were when the job was ended.
    stopped: BTreeSet<usize>,
    /// Runs while some ranks have ended and all the rest are stopped. They are frozen if they were
    /// stopped while another still ran; otherwise the job may only be suspended.
    standstill: Option<(Timer, bool)>,
    peer_timeout: Option<Duration>,
}

impl<'a> FailureAnalysis<'a> {
    fn judge(&mut self, event: Event) {
        match event {
            Event::Ended { rank, status, at_ns } => self.end_rank(rank, status, at_ns),
            // The end of the job wakes a frozen rank, which then blames the others.
            Event::RankMessage(rank, rank_message) if self.supervisor.stage < Stage::Terminated => {
                self.hear(rank, rank_message);
            }
            Event::Stopped(rank, is_so) if self.supervisor.stage < Stage::Terminated => {
                let _ = if is_so { self.stopped.insert(rank) } else { self.stopped.remove(&rank) };
                self.watch_for_standstill(false);
            }
            Event::Refused(_, error) => {
                self.supervisor.is_final = true;
                self.supervisor.abort(error);
            }
            Event::Severed(ranks, fault) => self.lose_host(&ranks, fault),
            Event::RankMessage(..) | Event::Stopped(..) | Event::Gone(_) => {}
        }
    }

    fn hear(&mut self, rank: usize, rank_message: RankMessage) {
        match rank_message {
            RankMessage::Failed(said) => {
                self.supervisor.is_final |= said.kind == FailureKind::Mismatch;
                if let [blamed] = said.blamed[..] {
                    self.given_up.insert(blamed);
                    if said.kind == FailureKind::Lost {
                        self.supervisor.forget_saves(blamed);
                    }
                }
                self.complaints.insert(rank, said);
            }
            RankMessage::PeerLeft(said) => _ = self.complaints.entry(rank).or_insert(said),
            RankMessage::Stalled(among, text) => self.stall.add(rank, &among, text),
            _ => {}
        }
    }

    fn end_hearing(&mut self) {
        self.hearing = None;
        if let Some((_, cause)) = self.verdict_on_the_rest() {
            self.end_the_rest(cause);
        }
    }

    /// The ranks that still run are at fault, which fails the job unless it can spare them.
    fn end_the_rest(&mut self, cause: String) {
        if self.supervisor.running.len() > self.spare {
            self.supervisor.result.get_or_insert(Ok(Outcome::Broken { cause, code: 1 }));
        }
        self.supervisor.settle();
    }

    fn watch_for_standstill(&mut self, is_frozen: bool) {
        let (running, size) = (&self.supervisor.running, self.size());
        let stands_still = (1..size).contains(&running.len()) && running.is_subset(&self.stopped);
        let timeout = self.peer_timeout.filter(|_| stands_still);
        self.standstill = timeout.map(|timeout| (Timer::new(timeout), is_frozen));
    }

    /// No rank is left to miss one that freezes after its last call.
    fn end_standstill(&mut self) {
        let is_frozen = self.standstill.take().is_some_and(|(_, is_frozen)| is_frozen);
        let ranks = self.label(&self.supervisor.running.iter().copied().collect());
        if !is_frozen {
            return self.supervisor.printer.remark(format_args!(
                "the job waits for {ranks}, which a signal has stopped; SIGCONT lets it go on"
            ));
        }
        let cause = format!(
            "{ranks} failed first: it is frozen, since it was stopped while the other ranks ended \
             and was not continued within HALAY_PEER_TIMEOUT"
        );
        self.end_the_rest(cause);
    }

    fn end_rank(&mut self, rank: usize, status: ExitStatus, at_ns: i64) {
        let is_spared = !status.success() && self.go_on_without(&[rank], status);
        self.watch_for_standstill(true);
        self.hearing = Some(Timer::new(HEARING));
        let supervisor = &mut self.supervisor;
        // News from afar can be overtaken by news of the failures that it caused.
        let is_first =
            supervisor.result.is_none() || self.failed_at_ns.is_some_and(|first| at_ns < first);
        if !status.success() && is_first && !is_spared {
            let host = supervisor.host_of(rank);
            supervisor.result = Some(Ok(Outcome::Failed { rank, host, status }));
            self.failed_at_ns = Some(at_ns);
        }
        // The others may have ended well without it, and it never will.
        if supervisor.running.len() <= self.spare && supervisor.running.is_subset(&self.given_up) {
            supervisor.settle();
        }
        if supervisor.result.is_some() || supervisor.running.is_empty() {
            supervisor.settle();
        }
        // Only rank 0 waits for other ranks' notes. Telling every host would be quadratic.
        match rank {
            0 => supervisor.agent_group.order_all(&Order::Silence(rank)),
            _ => supervisor.order_for(0, Order::Silence(rank)),
        }
    }

    /// Returns whether the job can spare `ranks`, and says so if it can.
    fn go_on_without(&mut self, ranks: &[usize], why: impl std::fmt::Display) -> bool {
        let can = self.supervisor.result.is_none() && (1..=self.spare).contains(&ranks.len());
        if can {
            self.spare -= ranks.len();
            let ranks = RankSet::from_iter(ranks.iter().copied());
            self.supervisor.printer.remark(format_args!("the job goes on without {ranks}: {why}"));
        }
        can
    }

    fn lose_host(&mut self, ranks: &[usize], fault: HostFault) {
        if self.go_on_without(ranks, &fault) {
            return ranks.iter().for_each(|&rank| self.end_rank(rank, ExitStatus::default(), 0));
        }
        if !ranks.is_empty() && (self.supervisor.result.is_none() || self.is_blamed(ranks)) {
            // It tells more than the ranks' failures that it caused.
            (self.supervisor.result, self.failed_at_ns) = (None, None);
            self.supervisor.abort(Error::Hosts(vec![fault]));
        } else {
            self.supervisor.printer.remark(fault);
        }
    }

    fn is_blamed(&self, ranks: &[usize]) -> bool {
        self.behind_first_failure().is_some_and(|((at_fault, _), _)| {
            at_fault.only().is_some_and(|rank| ranks.contains(&rank))
        })
    }

    fn size(&self) -> usize {
        self.sites.last().map_or(0, |site| site.ranks.end)
    }

    fn close(mut self) -> Supervisor<'a> {
        let size = self.size();
        if let Some(((ranks, cause), code)) = self.behind_first_failure() {
            self.supervisor.result = Some(Ok(Outcome::Broken { cause, code }));
            // Python can take longer to exit than the ranks that hear of its exception.
            if let Some(rank) = ranks.only().filter(|&rank| self.supervisor.has_traceback(rank)) {
                self.supervisor.culprit = Some((rank, self.label(&ranks)));
            }
        }
        if let (Some(Ok(Outcome::Failed { rank, host, .. })), 2..) = (&self.supervisor.result, size)
        {
            self.supervisor.culprit = Some((*rank, label(*rank, host)));
        }
        self.supervisor
    }
}
