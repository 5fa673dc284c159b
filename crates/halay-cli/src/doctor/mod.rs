//! `halay doctor`.
//!
//! Given hosts, it first tries each login, and then launches itself on those that work. The ranks
//! compare notes through the launcher, so they can report on a network over which they cannot meet.

mod host;
mod program;
mod rank;
mod report;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use halay_bootstrap::checkup::Finding;
use halay_launch::{Delivery, Job};

use crate::failure::Failure;
use crate::launch::{self, Launch};
use report::Report;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay doctor -H node1:4,node2:4 python train.py")]
#[command(mut_arg("num_proc", |flag| flag.short('n')))]
#[command(mut_arg("ssh_port", |flag| flag.short('p')))]
#[command(mut_arg("ssh_identity_file", |flag| flag.short('i')))]
pub struct Arguments {
    /// The job's program and arguments, to look for on each host. It is not run
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,

    /// Print only JSON, one finding a line
    #[arg(long)]
    json: bool,

    /// The launcher's working directory
    #[arg(long, hide = true)]
    directory: Option<PathBuf>,

    /// How many problems the launcher has printed
    #[arg(long, hide = true, default_value_t = 0)]
    problems: usize,

    /// How many warnings the launcher has printed
    #[arg(long, hide = true, default_value_t = 0)]
    warnings: usize,

    #[command(flatten)]
    launch: Launch,
}

/// `words` is the command line as it was typed.
pub fn run(arguments: &Arguments, words: &[OsString]) -> Result<(), Failure> {
    let command = &words[words.len() - arguments.command.len()..];
    let Arguments { json, problems, warnings, .. } = *arguments;
    let report = Report { json, problems, warnings };
    if arguments.launch.is_wanted()? {
        launch_ranks(&arguments.launch, command, report)
    } else {
        rank::examine(command, arguments.directory.as_deref(), report)
    }
}

fn launch_ranks(launch: &Launch, command: &[OsString], mut report: Report) -> Result<(), Failure> {
    let mut job = launch.apply(Job::of_halay().args(["doctor"]))?;
    if launch.dry_run {
        return launch::describe(&job);
    }
    let tried = job.try_hosts()?;
    let logins = tried.iter().filter_map(|(host, reach)| Some(login(reach)?.on(host.name())));
    report.print(&logins.collect::<Vec<_>>())?;
    if !tried.is_empty() {
        let reached = tried.into_iter().filter_map(|(host, reach)| reach.ok().map(|_| host));
        let reached: Vec<_> = reached.collect();
        match reached.iter().map(|host| host.slots()).sum() {
            0 => return report.conclude(),
            ranks => job = job.ranks(ranks).hosts(reached, launch.shell()?),
        }
    }
    let counts =
        [format!("--problems={}", report.problems), format!("--warnings={}", report.warnings)];
    let directory = env::current_dir().into_iter().flat_map(|path| ["--directory".into(), path]);
    let job = job.args(counts).args(report.json.then_some("--json")).args(directory);
    launch::run_own(job.args(["--"]).args(command))
}

fn login(reach: &Result<Delivery, halay_launch::HostFault>) -> Option<Finding> {
    let works =
        |halay| Some(Finding::ok("ssh", format_args!("the login works, and Halay {halay}")));
    match reach {
        Ok(Delivery::Installed) => works("is the same there"),
        Ok(Delivery::Cached) => works("was sent before"),
        Ok(Delivery::Sent) => works("was sent"),
        Ok(Delivery::Unlike) => Some(Finding::warning(
            "version",
            "it cannot hold or run a copy of this Halay, so another build on its PATH is used",
            "keep the two at one release",
        )),
        Ok(_) => None,
        Err(fault) => Some(Finding::problem("ssh", &fault.what, &fault.fix)),
    }
}
