//! `halay bench`. A collective is one small file that gives [`sweep`] its calls and their check.

mod allreduce;
mod memory;
mod options;
mod pattern;
mod plot;
mod resnet;
mod row;
mod session;
mod sizes;
mod step;
mod sweep;
mod tensors;
mod timing;
mod types;

use std::ffi::OsString;

use crate::failure::Failure;
use options::Options;
use session::Session;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Allreduce over a range of sizes, with the flags and columns of nccl-tests
    Allreduce(allreduce::Arguments),
    /// One training step: a model's gradients, submitted by name and summed
    Step(step::Arguments),
}

/// `words` is the command line as it was typed.
pub fn run(benchmark: &Benchmark, words: &[OsString]) -> Result<(), Failure> {
    match benchmark {
        Benchmark::Allreduce(arguments) => start(&arguments.options, words, |session| {
            sweep::run(session, &arguments.sweep, &arguments.collectives())
        }),
        Benchmark::Step(arguments) => {
            start(&arguments.options, words, |session| step::run(session, arguments))
        }
    }
}

/// Launches ranks that each run `benchmark`, or else runs it as one of them.
fn start(
    options: &Options,
    words: &[OsString],
    benchmark: impl FnOnce(&Session) -> Result<(), Failure>,
) -> Result<(), Failure> {
    if options.launch.is_wanted()? {
        return options.launch.repeat_as_ranks(&words[1..]);
    }
    let session = Session::join(options)?;
    benchmark(&session).map_err(|failure| failure.on_rank(session.world.rank()))
}
