//! `halay bench`. A workload holds calls and their check, and [`timing`] measures it.

mod calibration;
mod collective;
mod exchanges;
mod gpu;
mod help;
mod links;
mod memory;
mod models;
mod nccl_tests;
mod options;
mod pattern;
pub mod plot;
mod reductions;
pub mod row;
mod session;
pub mod sizes;
mod step;
mod sweep;
pub mod tensors;
mod timing;
mod tuning;
pub mod types;

use std::ffi::OsString;

use crate::failure::Failure;
pub use models::Model;
use options::Options;
use session::Session;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    #[command(flatten)]
    Sweep(sweep::Sweep),
    /// One training step: a model's gradients, summed by name or sent to a parameter server
    Step(step::Arguments),
    /// The bandwidth between every two hosts, and a verdict on each host's cards
    Links(links::Arguments),
}

/// `words` is the command line as it was typed.
pub fn run(benchmark: &Benchmark, words: &[OsString]) -> Result<(), Failure> {
    match benchmark {
        Benchmark::Sweep(sweep) => start(sweep.options(), words, |session| sweep.run(session)),
        Benchmark::Step(arguments) => {
            arguments.check()?;
            start(&arguments.options, words, |session| step::run(session, arguments))
        }
        Benchmark::Links(arguments) => {
            start(&arguments.options, words, |session| links::run(session, arguments))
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
    let rank = session.world.rank();
    tuning::around(benchmark, session, options).map_err(|failure| failure.on_rank(rank))
}
