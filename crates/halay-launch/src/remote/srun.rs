//! Slurm's `srun` as the remote shell. Each agent is a step of one task, so Slurm accounts for its
//! ranks and cancels them, and the nodes need no ssh.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Host, environment};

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

/// The signals by which Slurm asks a job to stop. It may send one only to a step's task, which is
/// the agent, and neither to its ranks nor to the launcher.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StopRequest {
    Term,
    Usr1,
}

impl StopRequest {
    /// Has an agent that is a step of the launcher's allocation survive each, and `report` it.
    pub fn catch(report: impl Fn(Self) + Clone + Send + 'static) -> Result<(), Error> {
        if env::var_os(EXTERNAL_LAUNCHER).is_none() {
            return Ok(());
        }
        for request in [Self::Term, Self::Usr1] {
            let mut arrivals = signal(SignalKind::from_raw(request.signal().as_raw()))
                .map_err(Error::system("catch stop requests"))?;
            let report = report.clone();
            tokio::spawn(async move { arrivals.recv().await.map(|()| report(request)) });
        }
        Ok(())
    }

    /// Has this process act as if it had got the signal.
    pub fn raise(self) {
        let _ = kill_process(getpid(), self.signal());
    }

    fn signal(self) -> Signal {
        match self {
            Self::Term => Signal::TERM,
            Self::Usr1 => Signal::USR1,
        }
    }
}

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
