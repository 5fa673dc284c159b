//! What to start, and where.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use halay_core::RankSet;
use halay_core::settings::{MAX_RANKS, Settings};

use crate::hosts::{Allocation, gpus};
use crate::output::Style;
use crate::plan::{self, Site};
use crate::protocol::Assignment;
use crate::remote::{self, Timeouts};
use crate::system::{self, DESCRIPTORS_A_RANK, LEAST_DESCRIPTORS_A_RANK};
use crate::{
    Delivery, Elastic, Error, Host, HostFault, Outcome, RemoteShell, attempts, environment,
};

/// A program to run as the ranks of one job.
///
/// Ranks start in the launcher's working directory or, with a warning, in the login's on a host that
/// lacks it. Besides Halay's own variables, they get those of torchrun:
///
/// | Variable | Value |
/// |---|---|
/// | `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE` | the same as Halay's four |
/// | `ROLE_RANK`, `ROLE_WORLD_SIZE`, `ROLE_NAME` | the rank, the number of ranks, and `default` |
/// | `GROUP_RANK`, `GROUP_WORLD_SIZE` | the host's number, from 0, and the number of hosts |
/// | `MASTER_ADDR` | 127.0.0.1 on one host, or else the first host's best allowed address that the others can dial |
/// | `MASTER_PORT` | a reserved port: the highest free one of `HALAY_PORTS`, or any if that is unset |
/// | `TORCHELASTIC_RUN_ID` | `halay-run-` and a random name, which restarts keep |
/// | `TORCHELASTIC_RESTART_COUNT`, `TORCHELASTIC_MAX_RESTARTS` | the restarts so far, and their limit |
/// | `TORCHELASTIC_USE_AGENT_STORE` | `False`, so rank 0 runs PyTorch's store if a back end needs it |
/// | `TORCH_NCCL_ASYNC_ERROR_HANDLING` | 1, unless already set |
///
/// If a host reaches none of the first one's addresses within 2 s, the launcher warns and goes on.
/// An elastic job's workers get no `MASTER_ADDR`. Their `RANK` is their number, and `WORLD_SIZE` is
/// a sentence that says why there is none.
///
/// The job's secret is in no variable. Rank 0 draws it, and the agents hand it to each rank once.
/// An agent answers only its own user, root, and processes that the job started.
#[derive(Clone, Default)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    /// `None` is Halay itself.
    pub(crate) program: Option<OsString>,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    pub(crate) ranks: Option<usize>,
    pub(crate) hosts: Vec<Host>,
    pub(crate) elastic: Option<Elastic>,
    pub(crate) max_restarts: usize,
    pub(crate) max_losses: usize,
    pub(crate) shell: Option<RemoteShell>,
    pub(crate) style: Style,
    /// Set once the user has been told which credentials are held back.
    pub(crate) told: Arc<OnceLock<()>>,
}

/// What becomes of the ranks' stdout and stderr.
///
/// LF, CR or CRLF ends a line, so a progress bar draws only over its own. The bytes need not be
/// UTF-8, and a line of over 64 KiB is split. If the reader goes away, ranks that go on writing get
/// SIGPIPE. If the disk fills, the launcher warns once and the job goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Forwarded in whole lines, each starting with its rank: `[3] `.
    #[default]
    Tagged,
    /// As `Tagged`, after the launcher's local time.
    Timestamped,
    /// Unchanged. Ranks on this host write straight to the launcher's own streams, unless the job
    /// keeps log files.
    Inherited,
}

/// A host with its slots set to the ranks that it would run, and whether it can be reached.
type Reach = (Host, Result<Delivery, HostFault>);

impl Job {
    /// A job that runs `program` once for each available core.
    pub fn new(program: impl Into<OsString>) -> Self {
        Job { program: Some(program.into()), ..Job::default() }
    }

    /// A job that runs this very executable, or on other hosts their copy of Halay. It does not
    /// mind a host that lacks the working directory.
    #[doc(hidden)]
    pub fn of_halay() -> Self {
        Job::default()
    }

    /// Adds arguments for the program.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for every rank, on top of what is inherited or forwarded.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Sets the number of ranks, from 1 to 65,536.
    pub fn ranks(self, ranks: usize) -> Self {
        Job { ranks: Some(ranks), ..self }
    }

    /// Runs on `hosts`, filled in order, and by default on all their slots.
    pub fn hosts(self, hosts: Vec<Host>, shell: RemoteShell) -> Self {
        Job { hosts, shell: Some(shell), ..self }
    }

    /// Whether it has been given hosts, or a script that finds them.
    #[doc(hidden)]
    pub fn has_hosts(&self) -> bool {
        !self.hosts.is_empty() || self.elastic.iter().any(|it| it.discovery_script.is_some())
    }

    /// Runs on the nodes of `allocation`, by default with a rank for each task. The ranks, and the
    /// limits of an elastic job, must have been set.
    #[doc(hidden)]
    pub fn within(self, allocation: Allocation) -> Result<Self, Error> {
        let Some(elastic) = &self.elastic else {
            let hosts = allocation.share(self.ranks.unwrap_or(allocation.tasks()))?;
            return Ok(Job { hosts, ..self });
        };
        let allocation = match elastic.slots_per_host {
            0 | 1 => allocation,
            slots => allocation.with_slots_per_node(slots),
        };
        let offered = allocation.tasks().min(elastic.max_ranks.unwrap_or(MAX_RANKS));
        let needed = self.ranks.or(elastic.min_ranks).unwrap_or(1);
        Ok(Job { hosts: allocation.share(offered.max(needed))?, ..self })
    }

    /// Sets `CUDA_VISIBLE_DEVICES` on the hosts that have no `gpus=` of their own. All ranks of a
    /// host get the whole `list`, such as `5,6` or `0-3`, or `GPU-` and `MIG-` UUIDs. Without this,
    /// ranks on the launch host inherit the variable, and other hosts keep their login's.
    pub fn gpus(self, list: &str) -> Result<Self, Error> {
        Ok(self.env(gpus::VARIABLE, gpus::parse(list).map_err(Error::HostList)?.join(",")))
    }

    /// Lets the job lose and gain ranks as it runs. [`ranks`](Self::ranks) is then the number of
    /// slots that it waits for at the start.
    pub fn elastic(self, elastic: Elastic) -> Self {
        Job { elastic: Some(elastic), ..self }
    }

    /// Starts all ranks again after a failure, at most this often. A job is not restarted after a
    /// signal, a stop request, a mismatch that failed its world, or a start that failed.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Job { max_restarts, ..self }
    }

    /// Lets this many ranks of a job of fixed size fail, but never all, while the rest run on. It is
    /// for programs that outlive a loss, as an asynchronous parameter server does.
    pub fn max_losses(self, max_losses: usize) -> Self {
        Job { max_losses, ..self }
    }

    /// Sets what becomes of the ranks' output.
    pub fn output(mut self, output: Output) -> Self {
        self.style.output = output;
        self
    }

    /// Also keeps the output on this host, in `rank.N/stdout` and `rank.N/stderr` under `directory`.
    /// It is untagged, and N is padded with zeros to the width of the last rank.
    pub fn log_files(mut self, directory: impl Into<PathBuf>) -> Self {
        self.style.log_directory = Some(directory.into());
        self
    }

    /// Says, in some lines, what [`run`](Self::run) would do. No host is contacted.
    pub fn describe(&self) -> Result<String, Error> {
        let program = self.program.clone().unwrap_or_else(|| "halay".into());
        let mut text =
            format!("command: {}\n", quoted([&program].into_iter().chain(&self.arguments)));
        for (name, value) in &self.variables {
            // The user named an inherited one, perhaps to keep its value out of sight.
            let shown = if env::var_os(name).as_ref() == Some(value) {
                "inherited".into()
            } else {
                quoted([value])
            };
            text += &format!("variable {}: {shown}\n", name.display());
        }
        if let Some(elastic) = &self.elastic {
            return Ok(text + &elastic.describe(self)?);
        }
        let sites = plan::place(&self.hosts, self.ranks)?;
        system::block_on(async move || {
            for site in &sites {
                let way = match site.remote().zip(self.shell.as_ref()) {
                    Some((host, shell)) => quoted(&shell.words(host).await),
                    None => "this host".into(),
                };
                let gpus = site.gpus().map(|list| format!(" with GPUs {list}")).unwrap_or_default();
                let ranks = RankSet::from_iter(site.ranks.clone());
                text += &format!("{ranks} on {}{gpus}: {way}\n", site.name());
            }
            Ok(text)
        })
    }

    /// Logs in to each host that the job would use, and starts Halay there, but no rank.
    #[doc(hidden)]
    pub fn try_hosts(&self) -> Result<Vec<Reach>, Error> {
        let sites = self.sites()?;
        system::block_on(async || {
            let mut results = vec![Ok(Delivery::Local); sites.len()];
            let mut logins = remote::log_in(&sites, self.shell.as_ref(), self.patience())?;
            while let Some(Ok((index, session))) = logins.join_next().await {
                results[index] = session.map(|session| session.delivery);
            }
            Ok(sites.iter().filter_map(|site| site.host.clone()).zip(results).collect())
        })
    }

    /// Starts the ranks, and blocks until they and all their descendants are gone.
    ///
    /// No rank starts unless every host is reached. When a rank fails, the others get 1 s to end,
    /// then SIGTERM, and 5 s later SIGKILL. That time stands still while a rank saves a checkpoint.
    /// If this process dies, they get SIGKILL at once.
    ///
    /// SIGINT, SIGTERM, SIGHUP and SIGUSR1 stop the job, and SIGTSTP suspends it, unless they were
    /// being ignored. If its ranks handle stop requests, SIGTERM and SIGUSR1 are passed on as one.
    /// The handlers stay installed afterwards, and so does a soft limit on open files that had to be
    /// raised.
    ///
    /// Signals reach all of a rank's descendants, even those in another session. For this, each rank
    /// runs under a small process that `ps` shows as `rank-keeper`. SIGKILL sent to that process
    /// kills the rank, but not the rank's children. Processes that survive SIGKILL for 30 s are
    /// reported and left, and a Ctrl-C after SIGKILL ends that wait. Ranks on this host stay in the
    /// launcher's process group, so a terminal's Ctrl-C also reaches them directly.
    ///
    /// A rank that a signal stops after its last call is blamed after `HALAY_PEER_TIMEOUT`, if the
    /// others end meanwhile. If they had ended before, or if all of an elastic job's group is
    /// stopped, the launcher says so and waits. If only the launcher gets SIGSTOP, the other hosts
    /// take it for lost after twice `HALAY_PEER_TIMEOUT`, and so they do if Ctrl-Z comes during the
    /// logins. A job that is suspended while it starts still has only `HALAY_START_TIMEOUT`.
    pub fn run(self) -> Result<Outcome, Error> {
        system::block_on(async move || attempts::run(self).await)
    }

    /// What messages call the job's processes.
    pub(crate) fn noun(&self) -> &'static str {
        if self.elastic.is_some() { "worker" } else { "rank" }
    }

    /// Places the ranks, and makes room for the descriptors that this host will hold.
    pub(crate) fn sites(&self) -> Result<Vec<Site>, Error> {
        let sites = plan::place(&self.hosts, self.ranks)?;
        let size = sites.last().map_or(0, |site| site.ranks.end);
        // An ssh process takes about as many as a rank.
        let children: usize =
            sites.iter().map(|site| if site.is_local { site.ranks.len() } else { 1 }).sum();
        let logs = if self.style.log_directory.is_some() { 2 * size } else { 0 };
        // The agent socket takes calls as far as room is left, which only logins and logs compete
        // for.
        let is_plain = sites.len() == 1 && logs == 0;
        let each = if is_plain { LEAST_DESCRIPTORS_A_RANK } else { DESCRIPTORS_A_RANK };
        system::reserve_descriptors(children as u64 * each + logs as u64, size)?;
        Ok(sites)
    }

    /// The value that the job itself gives a variable.
    pub(crate) fn variable(&self, name: impl AsRef<OsStr>) -> Option<&OsString> {
        self.variables.iter().rev().find(|(own, _)| own == name.as_ref()).map(|(_, value)| value)
    }

    /// What to say, the first time, about the credentials that other hosts do not get.
    pub(crate) fn credentials_note(&self) -> Option<String> {
        // srun passes them on, to nodes that Slurm has authenticated.
        if self.shell.as_ref()?.uses_srun(self.hosts.first().unwrap_or(&Host::default())) {
            return None;
        }
        // Halay's own commands need none.
        self.program.as_ref().and(self.told.set(()).ok())?;
        let held = environment::credentials().filter(|name| self.variable(name).is_none());
        let mut names = Vec::from_iter(held.map(|name| name.display().to_string()));
        names.sort();
        names.first()?;
        Some(format!(
            "these look like credentials, so other hosts do not get them: {}; -x NAME forwards one",
            names.join(", ")
        ))
    }

    /// The ranks' own timeouts.
    pub(crate) fn patience(&self) -> Timeouts {
        let Settings { start_timeout: start, peer_timeout: silence, stop_grace: stop, .. } =
            self.timeouts();
        Timeouts { start, silence, stop }
    }

    /// The ranks are the ones to complain of a bad value.
    pub(crate) fn timeouts(&self) -> Settings {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = env::vars_os().chain(self.variables.clone());
        let timeouts = variables
            .map(|(name, value)| (text(name), text(value)))
            .filter(|(name, _)| name.contains("_TIMEOUT") || name == "HALAY_STOP_GRACE");
        Settings::parse(timeouts).or_else(|_| Settings::parse([])).unwrap_or_default()
    }

    /// What `site` is to run in a job of `size`, which is `None` if it is elastic. The job's own
    /// variables beat `defaults`, which beat inherited ones.
    pub(crate) fn assignment(
        &self,
        site: &Site,
        size: Option<usize>,
        defaults: &[(&str, String)],
    ) -> Assignment {
        let inherited = if site.is_local {
            environment::for_this_host()
        } else {
            environment::for_other_hosts()
        };
        let gpus = site.gpus().map(|list| (gpus::VARIABLE.into(), list.into()));
        let defaults = defaults.iter().map(|(name, value)| (name.into(), value.into()));
        let own = defaults.chain(self.variables.iter().cloned()).chain(gpus);
        let handles_output =
            self.style.output != Output::Inherited || self.style.log_directory.is_some();
        Assignment {
            ranks: site.ranks.clone(),
            size,
            slots: (0..site.ranks.len()).collect(),
            local_size: site.ranks.len(),
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            directory: environment::directory().filter(|_| !site.is_local).map(OsString::from),
            variables: inherited
                .into_iter()
                .chain(own.map(|(name, value)| (name, Some(value))))
                .collect(),
            sends_output: handles_output || !site.is_local,
            takes_input: !site.is_local,
            outlives_losses: self.max_losses > 0,
        }
    }
}

fn quoted<'a>(words: impl IntoIterator<Item = &'a OsString>) -> String {
    let words: Vec<_> = words.into_iter().map(|word| word.to_string_lossy()).collect();
    let quoter = shlex::Quoter::new().allow_nul(true);
    quoter.join(words.iter().map(|word| &**word)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_counts_out_of_range_are_refused() {
        for ranks in [0, MAX_RANKS + 1, usize::MAX] {
            assert!(matches!(Job::new("true").ranks(ranks).run(), Err(Error::RankCount(_))));
        }
    }

    #[tokio::test]
    async fn a_job_runs_inside_another_runtime() {
        let job = Job::new("sh").args(["-c", "exit $((HALAY_RANK * 7))"]).ranks(2);
        let outcome = job.run().unwrap();
        assert_eq!(outcome.to_string(), "rank 1 failed first: it exited with status 7");
    }
}
