//! The flags that `run` takes so that horovodrun's command lines work as they are.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

use halay_launch::Job;

use super::config_file;
use super::tuning::Tuning;
use crate::failure::Failure;
use crate::launch::{export, warn};

#[derive(clap::Args)]
pub struct Horovodrun {
    /// horovodrun's YAML file of tuning flags, of up to 64 KiB and 16 levels; a flag beats the file
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,

    #[command(flatten)]
    tuning: Tuning,

    #[arg(short = 'v', long, hide = true)]
    version: bool,

    #[arg(long, alias = "cb", hide = true)]
    check_build: bool,

    #[arg(long, hide = true)]
    tcp: bool,

    #[arg(long, hide = true, allow_hyphen_values = true)]
    mpi_args: Option<String>,

    #[arg(long, hide = true, allow_hyphen_values = true)]
    binding_args: Option<String>,

    /// There is one controller, and no check is cached.
    #[arg(long = "gloo", aliases = ["mpi", "jsrun", "disable-cache"], hide = true, action = clap::ArgAction::Count)]
    _without_effect: u8,
}

impl Horovodrun {
    pub fn asks_about_halay(&self) -> bool {
        self.version || self.check_build
    }

    /// Gives `job` the variables that the flags and the file stand for.
    pub fn apply(&self, mut job: Job) -> Result<Job, Failure> {
        let in_file = self.config_file.as_deref().map(config_file::read).transpose()?;
        for (name, value) in self.tuning.over(in_file.unwrap_or_default()) {
            job = job.env(name, value);
        }
        if self.tcp {
            job = job.env("NCCL_IB_DISABLE", "1");
            if env::var_os("HALAY_TRANSPORT").is_none() {
                job = job.env("HALAY_TRANSPORT", "shm,tcp");
            }
        }
        if self.binding_args.is_some() {
            warn(
                "--binding-args has no effect, since ranks are not pinned; use taskset or numactl",
            );
        }
        self.mpi_args.iter().try_fold(job, |job, text| apply_mpi_args(job, text))
    }
}

pub fn print_build() -> Result<(), Failure> {
    let version = env!("CARGO_PKG_VERSION");
    writeln!(io::stdout(), "halay {version}")
        .map_err(|cause| Failure::failed(format!("cannot print: {cause}")))
}

/// Of mpirun's flags, those that set variables still mean something.
fn apply_mpi_args(mut job: Job, text: &str) -> Result<Job, Failure> {
    let words =
        shlex::split(text).ok_or_else(|| Failure::usage("--mpi-args: a quote is never closed"))?;
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let (mut rest, mut ignored) = (&words[..], Vec::new());
    loop {
        (job, rest) = match rest {
            ["-x", word, rest @ ..] => (export(job, word.as_ref())?, rest),
            ["-mca" | "--mca", "plm_rsh_args" | "plm_rsh_agent", ..] => {
                return Err(Failure::usage(
                    "--mpi-args: give ssh's options as in --rsh \"ssh -p 2222\"",
                ));
            }
            ["-mca" | "--mca", name, value, rest @ ..] => {
                (job.env(format!("OMPI_MCA_{name}"), value), rest)
            }
            [word, rest @ ..] => {
                ignored.push(*word);
                (job, rest)
            }
            [] => break,
        };
    }
    if !ignored.is_empty() {
        warn(format_args!(
            "--mpi-args: there is no mpirun, so {:?} has no effect",
            ignored.join(" ")
        ));
    }
    Ok(job)
}
