//! `halay doctor`.
//!
//! Given hosts, it first tries each login, and then launches itself on those that work. The ranks
//! compare notes through the launcher, so they can report on a network over which they cannot meet.

mod gpu;
mod help;
mod host;
mod program;
mod rank;
mod rdma;
mod report;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use halay_bootstrap::checkup::{Finding, Level};
use halay_launch::{Delivery, Host, HostFault, Job};

use crate::failure::Failure;
use crate::launch::{self, Launch};
use report::Report;

#[derive(clap::Args)]
#[command(after_help = help::EXAMPLE)]
#[command(after_long_help = [help::CHECKS, help::EXAMPLE].join("\n\n"))]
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

    /// Set on the ranks of a doctor that will give the verdict itself
    #[arg(long, hide = true)]
    launched: bool,

    #[command(flatten)]
    launch: Launch,
}

/// `words` is the command line as it was typed.
pub fn run(arguments: &Arguments, words: &[OsString]) -> Result<(), Failure> {
    let command = &words[words.len() - arguments.command.len()..];
    let report = Report { json: arguments.json, concludes: !arguments.launched };
    if arguments.launch.is_wanted_or_allocated()? {
        launch_ranks(&arguments.launch, command, report)
    } else {
        rank::examine(command, arguments.directory.as_deref(), report)
    }
}

fn launch_ranks(launch: &Launch, command: &[OsString], report: Report) -> Result<(), Failure> {
    let directory = env::current_dir().into_iter().flat_map(|path| ["--directory".into(), path]);
    let job = Job::of_halay().args(["doctor", "--launched"]).args(report.json.then_some("--json"));
    let job = launch.apply(job.args(directory).args(["--"]).args(command))?;
    if launch.dry_run {
        return launch::describe(&job);
    }
    let tried = job.try_hosts()?;
    let logins: Vec<_> =
        tried.iter().filter_map(|(host, reach)| Some(login(reach)?.on(host.name()))).collect();
    let reached: Vec<_> =
        tried.iter().filter(|(_, reach)| reach.is_ok()).map(|(host, _)| host.clone()).collect();
    let (sound, faulty): (Vec<_>, Vec<_>) =
        logins.into_iter().partition(|found| found.level == Level::Ok);
    report.print(&sound)?;
    let examined = match reached.iter().map(Host::slots).sum() {
        _ if tried.is_empty() => launch::run_own(job),
        0 => Ok(()),
        ranks => launch::run_own(job.ranks(ranks).hosts(reached, launch.shell()?)),
    };
    report.print(&faulty)?;
    examined.and_then(|()| report.conclude(&faulty))
}

fn login(reach: &Result<Delivery, HostFault>) -> Option<Finding> {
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
