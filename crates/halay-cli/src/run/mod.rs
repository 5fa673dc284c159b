//! `halay run`.

mod config_file;
mod horovodrun;
mod recovery;
mod tuning;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use halay_launch::{Job, Outcome, Output};

use crate::failure::Failure;
use crate::launch::{Launch, describe};
use horovodrun::Horovodrun;
use recovery::Recovery;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  halay run -np 4 python train.py --epochs 5
  halay run -np 8 -H node1:4,node2:4 python train.py
  halay run --min-np 2 --max-np 8 --host-discovery-script ./hosts.sh ./train

horovodrun's other flags are accepted too. Its --tcp sets NCCL_IB_DISABLE=1 and, if that is unset,
HALAY_TRANSPORT=shm,tcp.")]
// Benchmarks need these letters for nccl-tests' flags.
#[command(mut_arg("num_proc", |flag| flag.short('n')))]
#[command(mut_arg("ssh_port", |flag| flag.short('p')))]
#[command(mut_arg("ssh_identity_file", |flag| flag.short('i')))]
pub struct Arguments {
    /// The program and its arguments, passed on unchanged
    #[arg(trailing_var_arg = true, required_unless_present_any = ["check_build", "version"])]
    command: Vec<OsString>,

    /// Make every PyTorch group that asks for Gloo a group of Halay's, as HALAY_REPLACE_GLOO=1 does
    #[arg(long)]
    replace_gloo: bool,

    /// Pass the ranks' output on unchanged, with no tags
    #[arg(long)]
    untagged: bool,

    /// Put the time before each line
    #[arg(long, alias = "prefix-timestamp", conflicts_with = "untagged")]
    prefix_output_with_timestamp: bool,

    /// Also keep each rank's output, in DIR/rank.N/stdout and stderr
    #[arg(long, value_name = "DIR")]
    output_filename: Option<PathBuf>,

    /// Print which ranks run where, on stderr
    #[arg(long)]
    verbose: bool,

    #[command(flatten)]
    horovodrun: Horovodrun,

    #[command(flatten)]
    launch: Launch,

    #[command(flatten)]
    recovery: Recovery,
}

/// `words` is the command line as it was typed.
pub fn run(arguments: &Arguments, words: &[OsString]) -> Result<(), Failure> {
    // What clap saw had every `-np` spelt out, the program's own included.
    let command = &words[words.len() - arguments.command.len()..];
    let Some((program, rest)) =
        command.split_first().filter(|_| !arguments.horovodrun.asks_about_halay())
    else {
        return horovodrun::print_build();
    };
    let job = arguments.horovodrun.apply(Job::new(program).args(rest))?;
    let job = arguments.recovery.apply(job)?;
    let job = arguments.output_filename.iter().fold(arguments.launch.apply(job)?, Job::log_files);
    let job = match arguments.replace_gloo {
        // Where Halay is not installed, Gloo then fails and is not silently used.
        true => job.env("HALAY_REPLACE_GLOO", "1").env("GLOO_DEVICE_TRANSPORT", "HALAY"),
        false => job,
    };
    let job = job.output(match (arguments.untagged, arguments.prefix_output_with_timestamp) {
        (true, _) => Output::Inherited,
        (_, true) => Output::Timestamped,
        _ => Output::Tagged,
    });
    if arguments.launch.dry_run {
        return describe(&job);
    }
    if arguments.verbose {
        let _ = io::stderr().write_all(job.describe()?.as_bytes());
    }
    match job.run()? {
        Outcome::Succeeded => Ok(()),
        outcome => Err(Failure::new(outcome.exit_code(), outcome)),
    }
}
