//! Runs an elastic job: starts workers where the pool has room, and does what the membership
//! decides.

mod workers;

use std::collections::HashMap;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halay_core::RankSet;
use halay_engine::Heartbeats;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::membership::{Action, Failure, Membership, Rules};
use super::pool::Pool;
use super::{Elastic, Sizes};
use crate::agent_group::AgentGroup;
use crate::outcome::{exit_code, fate};
use crate::protocol::Order;
use crate::remote::LoginPool;
use crate::signals::StopSignals;
use crate::supervisor::{Attempt, Event, Stage, Supervisor};
use crate::{Error, HostFault, Job, Outcome};
use workers::TaskResult;

const LONGEST_TICK: Duration = Duration::from_millis(500);
const FEWEST_TICKS_PER_TIMEOUT: u32 = 8;
/// How long a newcomer waits for others that are starting.
const COMPANY: Duration = Duration::from_secs(2);
/// How long after a stall the workers that were in a call have to say so.
const STALL_REPORTS: Duration = Duration::from_secs(5);

/// Runs `job` once, until nothing of it is left. After an error, no worker has started.
pub async fn supervise(
    job: &Job,
    elastic: &Elastic,
    signals: &mut StopSignals,
) -> Result<Attempt, Error> {
    let mut driver = Driver::new(job, elastic)?;
    let mut ticks = interval(tick(job));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while driver.is_open() || driver.supervisor.has_ranks() {
        tokio::select! {
            // Answers that have come count before a tick does.
            biased;
            event = driver.supervisor.step(signals) => {
                event.into_iter().for_each(|event| driver.judge(event));
            }
            Some(Ok(result)) = driver.tasks.join_next() => driver.receive(result),
            _ = ticks.tick(), if driver.is_open() => {
                driver.membership.handle_tick();
                driver.replenish();
            }
        }
        driver.act();
    }
    Ok(driver.supervisor.finish(signals).await)
}

fn tick(job: &Job) -> Duration {
    let share = job.patience().silence.map(|limit| limit / FEWEST_TICKS_PER_TIMEOUT);
    share.map_or(LONGEST_TICK, |share| share.clamp(Duration::from_millis(1), LONGEST_TICK))
}

struct Driver<'a> {
    job: &'a Job,
    elastic: &'a Elastic,
    sizes: Sizes,
    supervisor: Supervisor<'a>,
    membership: Membership,
    pool: Pool,
    tasks: JoinSet<TaskResult>,
    login_pool: Option<Arc<LoginPool>>,
    /// Whether the script has answered, and whether workers have been started.
    has_hosts: bool,
    has_begun: bool,
    last_warning: Option<String>,
    /// How messages name each worker that is present.
    names: HashMap<usize, String>,
    /// The first since the latest group formed.
    first_loss: Option<Loss>,
}

struct Loss {
    worker: usize,
    name: String,
    cause: String,
    code: u8,
}

impl<'a> Driver<'a> {
    fn new(job: &'a Job, elastic: &'a Elastic) -> Result<Self, Error> {
        let (sizes, tick) = (elastic.sizes(job)?, tick(job));
        let in_ticks = |time: Duration| time.div_duration_f64(tick).ceil() as u64;
        let over_ssh = Heartbeats::new(job.patience().silence).without_healing();
        let rules = Rules {
            sizes,
            reset_limit: elastic.reset_limit,
            silence_ticks: job.patience().silence.map_or(u64::MAX, in_ticks),
            remote_silence_ticks: in_ticks(over_ssh.limit()),
            gathering_ticks: elastic.timeout.map_or(u64::MAX, in_ticks),
            stall_ticks: in_ticks(STALL_REPORTS),
            company_ticks: in_ticks(COMPANY),
        };
        let mut driver = Driver {
            job,
            elastic,
            sizes,
            supervisor: Supervisor::new(job, AgentGroup::new(), sizes.first)?,
            membership: Membership::new(rules),
            pool: Pool::new(elastic.cooldown.clone()),
            tasks: JoinSet::new(),
            login_pool: None,
            has_hosts: false,
            has_begun: false,
            last_warning: None,
            names: HashMap::new(),
            first_loss: None,
        };
        match &elastic.discovery_script {
            Some(script) => driver.discover_after(Duration::ZERO, script.clone()),
            None => driver.pool.offer(elastic.listed_hosts(job)?),
        }
        Ok(driver)
    }

    /// Whether another group may yet form.
    fn is_open(&self) -> bool {
        !self.membership.is_over()
            && (self.supervisor.stage == Stage::Running
                || self.supervisor.stage == Stage::Stopping && self.supervisor.has_ranks())
    }

    fn judge(&mut self, event: Event) {
        match event {
            Event::Stopped(..) => {}
            Event::RankMessage(worker, rank_message) => {
                self.membership.handle_rank_message(worker, rank_message)
            }
            Event::Ended { rank: worker, status, .. } => self.end_worker(worker, status),
            Event::Gone(worker) => {
                // An agent starts no more workers once one has failed.
                self.membership.withdraw(worker);
                self.vacate(worker);
            }
            Event::Refused(workers, error) => {
                let (cause, code) = (error.to_string(), error.exit_code());
                workers.into_iter().for_each(|worker| self.lose(worker, cause.clone(), code));
            }
            Event::Severed(workers, fault) => self.lose_all(workers, fault),
        }
    }

    fn end_worker(&mut self, worker: usize, status: ExitStatus) {
        if !self.membership.has(worker) {
            return;
        }
        if !status.success() {
            let rank =
                self.membership.rank_of(worker).map(|rank| format!(", which was rank {rank},"));
            let cause =
                format!("{}{} {}", self.name(worker), rank.unwrap_or_default(), fate(status));
            self.lose(worker, cause, exit_code(status));
            // What it started would hold on to its slot.
            if self.supervisor.stage == Stage::Running {
                self.supervisor.order_for(worker, Order::Expel(worker));
            }
        } else if !self.membership.handle_success(worker) {
            self.lose(worker, format!("{} exited before it had joined", self.name(worker)), 1);
        }
    }

    fn lose_all(&mut self, workers: Vec<usize>, fault: HostFault) {
        for worker in workers {
            self.lose(worker, fault.to_string(), 1);
            self.vacate(worker);
        }
    }

    fn lose(&mut self, worker: usize, cause: String, code: u8) {
        if !self.membership.has(worker) {
            return;
        }
        let (was_open, loss) =
            (self.is_open(), Loss { worker, name: self.name(worker), cause, code });
        self.membership.handle_loss(worker, &loss.cause);
        if was_open {
            self.record_loss(loss);
        } else {
            self.first_loss = Some(loss);
            self.fail(Failure::AllLost, "");
        }
    }

    fn record_loss(&mut self, loss: Loss) {
        let cooldown = self.pool.cool_down(loss.worker, Instant::now());
        if self.is_open() {
            // A host's fault is the cause for each of its workers.
            if cooldown.is_some()
                || self.first_loss.as_ref().is_none_or(|first| first.cause != loss.cause)
            {
                self.remark(&loss.cause);
            }
            if let Some((time, host)) = cooldown.zip(self.pool.host_of(loss.worker)) {
                self.remark(format_args!(
                    "{} gets no new worker for {:.1} s",
                    host.name,
                    time.as_secs_f64()
                ));
            }
        }
        self.first_loss.get_or_insert(loss);
    }

    fn act(&mut self) {
        if self.supervisor.stage == Stage::Stopping {
            self.membership.handle_stop();
        }
        while let Some(action) = self.membership.poll_action() {
            match action {
                Action::Tell(worker, notice) => self.supervisor.tell(worker, notice),
                Action::Expel(worker, fault) => {
                    self.supervisor.order_for(worker, Order::Expel(worker));
                    let name = self.name(worker);
                    self.record_loss(Loss {
                        worker,
                        cause: format!("{name} {fault}"),
                        name,
                        code: 1,
                    });
                }
                Action::Retire(worker) => self.supervisor.order_for(worker, Order::Expel(worker)),
                Action::Announce(..) | Action::Await(_) if self.supervisor.result.is_some() => {}
                Action::Announce(number, workers) => {
                    self.remark(announcement(number, &workers));
                    self.first_loss = None;
                }
                Action::Await(count) => self.remark(format_args!(
                    "training waits, since the job is {count} short of --min-np"
                )),
                Action::Pause => self.remark(
                    "no worker of the group answers, so the job is taken to be suspended, and waits",
                ),
                Action::Fail(failure) => self.fail(failure, "no worker is left to go on from: "),
            }
        }
        if !self.is_open() {
            self.tasks = JoinSet::new();
            if self.supervisor.running.is_empty() {
                self.supervisor.settle();
            }
        }
    }

    /// `preface` goes before the first loss, if that is the cause.
    fn fail(&mut self, failure: Failure, preface: &str) {
        if self.supervisor.result.is_some() {
            return;
        }
        self.supervisor.is_final |= matches!(failure, Failure::Hopeless(_));
        let (cause, code) = match (failure, self.first_loss.take()) {
            (Failure::Stuck(cause) | Failure::Hopeless(cause), _) => (cause, 1),
            (Failure::AllLost, Some(Loss { worker, name, cause, code })) => {
                self.supervisor.culprit = Some((worker, name));
                (format!("{preface}{cause}"), code)
            }
            (Failure::AllLost, None) => ("no worker is left to go on from".into(), 1),
        };
        self.supervisor.result = Some(Ok(Outcome::Broken { cause, code }));
        self.supervisor.settle();
    }

    fn vacate(&mut self, worker: usize) {
        self.pool.vacate(worker);
        self.names.remove(&worker);
    }

    fn name(&self, worker: usize) -> String {
        self.names.get(&worker).cloned().unwrap_or_else(|| format!("worker {worker}"))
    }

    fn remark(&self, text: impl std::fmt::Display) {
        self.supervisor.printer.remark(text);
    }
}

/// Lists the workers in the order of their ranks, with runs cut short.
fn announcement(number: u64, workers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs = Vec::from_iter(workers.chunk_by(|a, b| a + 1 == *b).map(run)).join(", ");
    let (ranks, plural) =
        (RankSet::from(0..workers.len()), if workers.len() > 1 { "s" } else { "" });
    format!("group {number} has worker{plural} {runs} as {ranks}")
}
