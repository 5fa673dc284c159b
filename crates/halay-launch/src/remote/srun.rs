//! Slurm's `srun` as the remote shell. Each agent is a step of one task, so Slurm accounts for its
//! ranks and cancels them, and the nodes need no ssh.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::Path;
use std::{env, thread};

use rustix::process::{Signal, getpid, kill_process};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Host, environment, system};

pub const PROGRAM: &str = "srun";
pub const ADVICE: &str = "check that the allocation still runs and that srun works here, or log in \
                          with --rsh ssh, or stay on this host with -H localhost:N";
/// From Slurm 23.11 on, it gives a step all that the job has on the node. Older releases ignore it.
pub const EXTERNAL_LAUNCHER: &str = "SLURM_EXTERNAL_LAUNCHER";

/// Without `--unbuffered`, Slurm holds the agent's messages back until a line ends.
const OPTIONS: &str = "--nodes=1 --ntasks=1 --overlap --cpu-bind=none --mpi=none --export=ALL \
                       --unbuffered --quiet --job-name=halay";
/// srun reads these as options, which would shrink the step or disturb its streams. The last is
/// true of this host alone.
const UNWANTED: &str = "SLURM_*_PER_* SRUN_*_PER_* SLURM_*_BIND* SLURM_GPUS SLURM_EXACT \
    SLURM_EXCLUSIVE SLURM_HINT SLURM_DISTRIBUTION SLURM_HOSTFILE SLURM_BCAST SLURM_DEBUG \
    SLURM_LABELIO SLURM_STD*MODE SRUN_INPUT SRUN_OUTPUT SRUN_ERROR HALAY_ADVERTISE";
/// The signals by which Slurm asks a job to stop, and what an agent says on stderr of each.
const STOP_REQUESTS: [(Signal, &str); 2] =
    [(Signal::TERM, "its agent got SIGTERM"), (Signal::USR1, "its agent got SIGUSR1")];

pub fn is_srun(program: &OsStr) -> bool {
    Path::new(program).file_name() == Some(PROGRAM.as_ref())
}

pub fn options(host: &Host) -> Vec<OsString> {
    let gpus = host.node.and_then(|node| node.gpus).map(|count| format!("--gpus-per-node={count}"));
    let fixed = OPTIONS.split_whitespace().map(String::from);
    fixed.chain(gpus).chain([format!("--nodelist={}", host.name)]).map(OsString::from).collect()
}

/// Sets srun's environment, which the agent and its ranks inherit.
pub fn prepare(command: &mut Command) {
    let unwanted = env::vars_os().map(|(name, _)| name).filter(environment::matcher(UNWANTED));
    for name in unwanted.chain(environment::of_outer_jobs()) {
        command.env_remove(name);
    }
    if env::var_os("SLURM_JOB_ID").is_some() {
        command.env(EXTERNAL_LAUNCHER, "1");
    }
}

/// Has an agent that is a step of the launcher's allocation survive stop requests, and report them.
/// Slurm may signal only a step's task, which is the agent, and neither its ranks nor the launcher.
pub fn report_stop_requests() -> Result<(), Error> {
    if env::var_os(EXTERNAL_LAUNCHER).is_none() {
        return Ok(());
    }
    let report = async |(request, text): (Signal, &str)| {
        if let Ok(mut requests) = signal(SignalKind::from_raw(request.as_raw())) {
            requests.recv().await;
            let _ = io::stderr().write_all(format!("\n{text}\n").as_bytes());
        }
    };
    let [first, second] = STOP_REQUESTS;
    let watch = move || system::block_on(async || Ok(tokio::join!(report(first), report(second))));
    thread::Builder::new().spawn(watch).map(drop).map_err(Error::system("start a thread"))
}

/// Sends this process the stop request that an agent has reported in what it `said`, if any.
pub fn raise_stop_request(said: &[String]) -> bool {
    let request = STOP_REQUESTS.iter().find(|(_, text)| said.iter().any(|line| line == text));
    request.is_some_and(|&(request, _)| kill_process(getpid(), request).is_ok())
}
