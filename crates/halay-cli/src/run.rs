//! `halay run`.

use std::ffi::OsString;

use halay_launch::{Job, Outcome, Output};

use crate::arguments::rank_count;
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay run -np 4 python train.py --epochs 5")]
pub struct Arguments {
    /// Ranks to start, also written -np [default: the available cores]
    #[arg(short, long, value_name = "N", value_parser = rank_count())]
    num_proc: Option<usize>,

    /// Let the ranks write straight to stdout and stderr, with no tags
    #[arg(long)]
    untagged: bool,

    /// The program and its arguments, passed on unchanged
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// `words` is the command line as it was typed.
pub fn run(arguments: &Arguments, words: &[OsString]) -> Result<(), Failure> {
    // What clap saw had every `-np` spelt out, the program's own included.
    let command = &words[words.len() - arguments.command.len()..];
    let mut job = Job::new(&command[0]).args(&command[1..]);
    if let Some(ranks) = arguments.num_proc {
        job = job.ranks(ranks);
    }
    if arguments.untagged {
        job = job.output(Output::Inherited);
    }
    match job.run()? {
        Outcome::Succeeded => Ok(()),
        outcome => Err(Failure::new(outcome.exit_code(), outcome)),
    }
}
