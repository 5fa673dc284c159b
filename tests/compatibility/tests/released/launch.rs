//! Frozen at release 0.1.0: `halay-launch`. Nothing here runs, and there is no test: it only has
//! to compile. That crate's tests, and the command's, check what the calls do.
#![allow(dead_code)]

use std::ffi::OsString;
use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::{io, time::Duration};

use halay_launch::{Elastic, Error, Host, HostFault, Job, Outcome, Output, RemoteShell};

implements!(Job, Elastic, Host, HostFault, Outcome, Output, RemoteShell => Clone + Send + Sync);
implements!(Job, Elastic, Host, Output => Default);
implements!(Elastic, Host, Outcome, Output, RemoteShell => Debug);
implements!(Host, Outcome, Output => Eq);
implements!(Output => Copy);
implements!(Outcome => Display);
implements!(Error, HostFault => std::error::Error + Send + Sync + 'static);

fn job() -> Result<Outcome, Error> {
    let hosts: Vec<Host> = Host::parse_list("node1:2")?;
    let _: (&str, usize) = (hosts[0].name(), hosts[0].slots());
    let shell: RemoteShell = RemoteShell::new("halay").command("ssh", ["-v"]).port(22u16).key("id");
    let mut elastic = Elastic::default();
    let _: [Option<usize>; 2] = [elastic.min_ranks, elastic.max_ranks];
    let _: (Option<Duration>, Option<u64>) = (elastic.timeout, elastic.reset_limit);
    let _: &RangeInclusive<Duration> = &elastic.cooldown;
    (elastic.discovery_script, elastic.slots_per_host) = (Some(OsString::new()), 2usize);
    let _ = [Output::Tagged, Output::Timestamped, Output::Inherited];

    let job: Job = Job::new("python").args(["train.py"]).env("SEED", "7").ranks(4usize);
    let job: Job = job.hosts(hosts, shell).gpus("0,1")?.elastic(elastic).max_restarts(1usize);
    let job: Job = job.max_losses(1usize).output(Output::Tagged).log_files("logs");
    let _: String = job.describe()?;
    job.run()
}

/// Pins the types of a variant's fields.
fn fields<T>(_: T) {}

fn results(outcome: Outcome, error: Error) {
    let _: [u8; 2] = [outcome.exit_code(), error.exit_code()];
    match outcome {
        Outcome::Succeeded => fields(()),
        Outcome::Failed { rank, host, status, .. } => {
            fields::<(usize, Option<String>, ExitStatus)>((rank, host, status))
        }
        Outcome::Broken { cause, code, .. } => fields::<(String, u8)>((cause, code)),
        Outcome::Interrupted { signal, .. } => fields::<i32>(signal),
        _ => {}
    }
    match error {
        Error::RankCount(ranks) => fields::<usize>(ranks),
        Error::HostList(text) | Error::Elastic(text) => fields::<String>(text),
        Error::Slots { ranks, slots, .. } => fields::<[usize; 2]>([ranks, slots]),
        Error::Hosts(mut faults) => {
            let HostFault { host, what, fix, .. } = Vec::remove(&mut faults, 0);
            fields::<[String; 3]>([host, what, fix])
        }
        Error::Descriptors { ranks, needed, limit, .. } => {
            fields::<(usize, u64, u64)>((ranks, needed, limit))
        }
        Error::Spawn { program, rank, host, cause, .. } => {
            fields::<(OsString, usize, Option<String>, io::Error)>((program, rank, host, cause))
        }
        Error::LogFile { path, cause, .. } => fields::<(PathBuf, io::Error)>((path, cause)),
        Error::System { action, cause, .. } => fields::<(&'static str, io::Error)>((action, cause)),
        _ => {}
    }
}
