//! The flags that say where ranks run, which `run`, `bench` and `doctor` share.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, value_parser};
use halay_core::settings::Settings;
use halay_core::text;
use halay_launch::{Allocation, Host, Job, Outcome, Output, RemoteShell};

use crate::arguments::{rank_count, spell_out};
use crate::failure::Failure;

const MAX_HOSTFILE_KIB: u64 = 8 << 10;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Ranks and hosts")]
pub struct Launch {
    /// Ranks to start, also written -np [default: all slots, or this host's cores]
    #[arg(long, alias = "np", value_name = "N", value_parser = rank_count())]
    num_proc: Option<usize>,

    /// The hosts and their slots, such as node1:4,ann@node2:4,n[01-08] [default: the Slurm
    /// allocation, or this host]
    #[arg(short = 'H', long, alias = "host", value_name = "LIST")]
    hosts: Vec<String>,

    /// A file of hosts, as for Horovod, Open MPI or MPICH
    #[arg(long, alias = "machinefile", value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,

    /// The GPUs of hosts that have no gpus= of their own, such as 5,6; each rank sees them all
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,

    /// The command that logs in to a host [default: ssh, or srun in a Slurm allocation]
    #[arg(long, value_name = "COMMAND")]
    rsh: Option<String>,

    /// The ssh port of hosts that have no port= of their own
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    ssh_port: Option<u16>,

    /// The private key for hosts that have no key= of their own
    #[arg(long, value_name = "FILE")]
    ssh_identity_file: Option<PathBuf>,

    /// Set a variable on every rank, or forward one that is normally held back
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// The interfaces that may carry traffic, as in HALAY_IFACE; plain names also set
    /// NCCL_SOCKET_IFNAME, if that is unset
    #[arg(long, alias = "network-interfaces", value_name = "LIST")]
    network_interface: Vec<String>,

    /// Seconds for the hosts and the ranks to start, as in HALAY_START_TIMEOUT
    #[arg(long, value_name = "SECONDS", value_parser = start_timeout)]
    start_timeout: Option<String>,

    /// Print which ranks would run where, and start nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Launch {
    /// Whether to launch ranks, or else be one of whatever started this process.
    pub fn is_wanted(&self) -> Result<bool, Failure> {
        match self.num_proc.is_some() || !self.hosts.is_empty() || self.hostfile.is_some() {
            false if *self != Launch::default() => Err(Failure::usage(
                "the flags under \"Ranks and hosts\" need -np, -H or --hostfile",
            )),
            wanted => Ok(wanted),
        }
    }

    /// As [`is_wanted`](Self::is_wanted), for a command that needs no flag to use a Slurm
    /// allocation. Under `srun` it is still one of the step's ranks.
    pub fn is_wanted_or_allocated(&self) -> Result<bool, Failure> {
        match self.is_wanted() {
            Ok(true) => Ok(true),
            _ if Allocation::find()?.is_some_and(|allocation| !allocation.is_step) => Ok(true),
            otherwise => otherwise,
        }
    }

    /// Gives `job` its ranks, hosts and variables. If it is elastic, it must be so already.
    pub fn apply(&self, mut job: Job) -> Result<Job, Failure> {
        if let Some(ranks) = self.num_proc {
            job = job.ranks(ranks);
        }
        if let Some(seconds) = &self.start_timeout {
            job = job.env("HALAY_START_TIMEOUT", seconds);
        }
        if !self.network_interface.is_empty() {
            let list = self.network_interface.join(",");
            // As horovodrun does, for a program that uses NCCL too. `=` makes the names exact.
            let are_names = !list.contains(['^', '*', '?', '/', ':', '.']);
            if are_names && env::var_os("NCCL_SOCKET_IFNAME").is_none() {
                job = job.env("NCCL_SOCKET_IFNAME", format!("={list}"));
            }
            job = job.env("HALAY_IFACE", list);
        }
        for word in &self.env {
            job = export(job, word)?;
        }
        if let Some(list) = &self.gpus {
            job = job.gpus(list).map_err(|why| Failure::usage(format!("--gpus {list}: {why}")))?;
        }
        let job = job.hosts(self.hosts()?, self.shell()?);
        if job.has_hosts() { Ok(job) } else { within_allocation(job) }
    }

    /// Runs Halay's own command line `words` as the ranks, less the flags that asked for that.
    pub fn repeat_as_ranks(&self, words: &[OsString]) -> Result<(), Failure> {
        let job = self.apply(Job::of_halay().args(without_launch_flags(words)))?;
        if self.dry_run { describe(&job) } else { run_own(job) }
    }

    fn hosts(&self) -> Result<Vec<Host>, Failure> {
        let (source, text) = match &self.hostfile {
            Some(path) => (format!("--hostfile {}", path.display()), read_hostfile(path)),
            None if self.hosts.is_empty() => return Ok(Vec::new()),
            None => ("-H".into(), Ok(self.hosts.join(","))),
        };
        let hosts =
            text.and_then(|text| Host::parse_list(&text).map_err(|error| error.to_string()));
        hosts.map_err(|why| Failure::usage(format!("{source}: {why}")))
    }

    pub fn shell(&self) -> Result<RemoteShell, Failure> {
        let halay = env::current_exe().map_err(|cause| {
            Failure::failed(format!("cannot find this program's own file: {cause}; mount /proc"))
        })?;
        let mut shell = RemoteShell::new(halay);
        if let Some(text) = &self.rsh {
            let words = shlex::split(text).unwrap_or_default();
            let (program, arguments) = words.split_first().ok_or_else(|| {
                Failure::usage(format!(
                    "--rsh {text:?}: expected a command, with its quotes closed"
                ))
            })?;
            shell = shell.command(program, arguments);
        }
        let shell = self.ssh_port.into_iter().fold(shell, RemoteShell::port);
        Ok(self.ssh_identity_file.iter().fold(shell, RemoteShell::key))
    }
}

/// Puts `job` on the nodes of the Slurm allocation, if there is one. Where `srun` has started this
/// command several times, all copies but the first end here, with status 0.
fn within_allocation(job: Job) -> Result<Job, Failure> {
    match Allocation::find()? {
        None => Ok(job),
        Some(allocation) if allocation.task == 0 => Ok(job.within(allocation)?),
        Some(allocation) => Err(Failure::new(
            0,
            format_args!(
                "srun's task {} exits, since task 0 starts the ranks on all nodes; for a separate \
                 job in each task, give -H localhost:N",
                allocation.task
            ),
        )),
    }
}

/// Does what `-x word` asks.
pub fn export(job: Job, word: &std::ffi::OsStr) -> Result<Job, Failure> {
    let mut parts =
        word.as_bytes().splitn(2, |&byte| byte == b'=').map(std::ffi::OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    let name =
        name.ok_or_else(|| Failure::usage("-x needs a name, as in -x NAME or -x NAME=VALUE"))?;
    Ok(match parts.next().map(OsString::from).or_else(|| env::var_os(name)) {
        Some(value) => job.env(name, value),
        None => {
            warn(format_args!("-x {}: it is not set, so it is not forwarded", name.display()));
            job
        }
    })
}

pub fn describe(job: &Job) -> Result<(), Failure> {
    let text = job.describe()?;
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(|cause| Failure::failed(format!("cannot print: {cause}")))
}

/// Runs a job of Halay's own, whose ranks explain their failures themselves.
pub fn run_own(job: Job) -> Result<(), Failure> {
    match job.output(Output::Inherited).run()? {
        Outcome::Succeeded => Ok(()),
        Outcome::Failed { status, .. } if let Some(code) = status.code() => {
            Err(Failure::silent(code as u8))
        }
        outcome => Err(Failure::new(outcome.exit_code(), outcome)),
    }
}

/// 0 is no limit.
pub fn serve_as_agent(patience_ms: u64) -> Result<(), Failure> {
    Ok(halay_launch::serve_as_agent((patience_ms > 0).then(|| Duration::from_millis(patience_ms)))?)
}

pub fn warn(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "halay: warning: {message}");
}

/// With a line end, so that an error gives its line even if there is only one.
fn read_hostfile(path: &Path) -> Result<String, String> {
    Ok(text::read(path, MAX_HOSTFILE_KIB).map_err(|cause| cause.to_string())? + "\n")
}

fn start_timeout(text: &str) -> halay::Result<String> {
    Settings::parse([("HALAY_START_TIMEOUT".into(), text.into())]).map(|_| text.into())
}

/// Besides ending the recursion, this keeps the values of `-x` off the ranks' command lines.
fn without_launch_flags(words: &[OsString]) -> Vec<OsString> {
    let flags = Launch::augment_args(clap::Command::new(""));
    let mut kept = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let text = spell_out(word).to_string_lossy().into_owned();
        // What follows a flag's name in this word, if the word starts with that flag.
        let rest = flags.get_arguments().find_map(|flag| {
            let mut longs =
                flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
            let long = longs.find_map(|long| {
                let rest = text.strip_prefix("--")?.strip_prefix(long)?;
                (rest.is_empty() || rest.starts_with('=')).then_some(rest)
            });
            Some((flag, long.or_else(|| text.strip_prefix('-')?.strip_prefix(flag.get_short()?))?))
        });
        match rest {
            Some((flag, "")) if flag.get_action().takes_values() => _ = words.next(),
            Some(_) => {}
            None => kept.push(word.clone()),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_every_flag_but_those_of_the_launch() {
        let line =
            "bench step -np 2 -x A=1 -n 3 -xB=2 --env=C=3 --hostfile f --json --host a -Hb -i 8";
        let words: Vec<_> = line.split(' ').map(OsString::from).collect();
        assert_eq!(without_launch_flags(&words).join(" ".as_ref()), "bench step -n 3 --json -i 8");
    }
}
