//! A job of fixed size, which its first failure ends, unless it has ranks to spare.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitStatus;

use halay_core::RankSet;
use halay_core::hotline::{Complaint, Plea, Trouble};

use crate::blame::suspect;
use crate::crew::Crew;
use crate::outcome::{exit_code, label};
use crate::protocol::Order;
use crate::signals::StopSignals;
use crate::supervisor::{Attempt, Event, Stage, Supervisor};
use crate::system::random_hex;
use crate::{Error, HostFault, Job, Outcome};

/// Runs `job` once, until nothing of it is left. After an error, no rank has started.
pub async fn supervise(job: &Job, signals: &mut StopSignals) -> Result<Attempt, Error> {
    let sites = job.sites()?;
    let size = sites.last().map_or(0, |site| site.ranks.end);
    let job = &with_secret(job, sites.len()).map_err(Error::system("draw the job's secret"))?;
    let crew = tokio::select! {
        crew = Crew::assemble(job, &sites) => crew?,
        signal = signals.next() => {
            return Ok(Attempt { result: Ok(Outcome::Interrupted { signal }), is_final: true });
        }
    };
    let mut supervisor = Supervisor::new(job, crew, size)?;
    supervisor.printer.open_logs(0..size)?;
    for (agent, site) in sites.into_iter().enumerate() {
        let assignment = job.assignment(&site, Some(size));
        supervisor.deploy(agent, site, assignment);
    }
    let mut inquest = Inquest {
        supervisor,
        failed_at_ns: None,
        complaints: BTreeMap::new(),
        spare: job.max_losses.min(size.saturating_sub(1)),
        given_up: BTreeSet::new(),
    };
    while inquest.supervisor.has_ranks() {
        if let Some(event) = inquest.supervisor.step(signals).await {
            inquest.judge(event);
        }
    }
    Ok(inquest.close(size).finish(signals).await)
}

fn with_secret(job: &Job, sites: usize) -> std::io::Result<Job> {
    let job = job.clone().env("HALAY_SECRET", random_hex::<32>()?);
    // The ranks then listen on nothing that another host can reach.
    let local = format!("@halay-{}", random_hex::<12>()?);
    Ok(if sites == 1 { job.env("HALAY_COORDINATOR", local) } else { job })
}

/// Finds the first cause among the failures that follow from it.
struct Inquest<'a> {
    supervisor: Supervisor<'a>,
    /// When the first failure was, if it was a rank's end.
    failed_at_ns: Option<i64>,
    /// What ranks said of their failed worlds. A frozen rank is known only from these.
    complaints: BTreeMap<usize, Complaint>,
    /// How many more ranks may fail while the job goes on.
    spare: usize,
    /// The ranks that any complaint has blamed alone.
    given_up: BTreeSet<usize>,
}

impl<'a> Inquest<'a> {
    fn judge(&mut self, event: Event) {
        match event {
            Event::Ended { rank, status, at_ns } => self.end_rank(rank, status, at_ns),
            // The end of the job wakes a frozen rank, which then blames the others.
            Event::Plea(rank, Plea::Failed(said)) if self.supervisor.stage < Stage::Terminated => {
                self.supervisor.is_final |= said.trouble == Trouble::Mismatch;
                self.given_up.extend(said.blamed.first().filter(|_| said.blamed.len() == 1));
                self.complaints.insert(rank, said);
            }
            Event::Refused(_, error) => {
                self.supervisor.is_final = true;
                self.supervisor.abort(error);
            }
            Event::Severed(ranks, fault) => self.lose_host(&ranks, fault),
            Event::Plea(..) | Event::Gone(_) => {}
        }
    }

    fn end_rank(&mut self, rank: usize, status: ExitStatus, at_ns: i64) {
        let is_spared = !status.success() && self.go_on_without(&[rank], status);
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
        } else if supervisor.running.len() == 1
            && let Some((frozen, said)) = suspect(&self.complaints, |_| false)
            && !self.complaints.contains_key(&frozen)
            && supervisor.running.iter().eq([&frozen])
        {
            supervisor.result.get_or_insert(Ok(verdict(said, 1)));
        }
        if supervisor.result.is_some() || supervisor.running.is_empty() {
            supervisor.settle();
        }
        // Only rank 0 waits for other ranks' notes. Telling every host would be quadratic.
        match rank {
            0 => supervisor.crew.order_all(&Order::Silence(rank)),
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
        self.behind_first_failure().is_some_and(|(rank, _)| ranks.contains(&rank))
    }

    /// The rank at fault, if the first to fail had only lost a peer.
    fn behind_first_failure(&self) -> Option<(usize, Outcome)> {
        let Some(Ok(Outcome::Failed { rank, status, .. })) = &self.supervisor.result else {
            return None;
        };
        self.complaints.get(rank).filter(|said| said.is_of_loss())?;
        let (suspect, said) = suspect(&self.complaints, |_| false)?;
        Some((suspect, verdict(said, exit_code(*status))))
    }

    fn close(mut self, size: usize) -> Supervisor<'a> {
        if let Some((rank, outcome)) = self.behind_first_failure() {
            self.supervisor.result = Some(Ok(outcome));
            // Python can take longer to exit than the ranks that hear of its exception.
            if self.supervisor.has_traceback(rank) {
                self.supervisor.culprit = Some((rank, label(rank, &None)));
            }
        }
        if let (Some(Ok(Outcome::Failed { rank, host, .. })), 2..) = (&self.supervisor.result, size)
        {
            self.supervisor.culprit = Some((*rank, label(*rank, host)));
        }
        self.supervisor
    }
}

fn verdict(said: &Complaint, code: u8) -> Outcome {
    let culprit = match said.blamed[..] {
        [rank] => label(rank, &None),
        _ => "the network".into(),
    };
    Outcome::Broken { cause: format!("{culprit} failed first: {}", said.text), code }
}
