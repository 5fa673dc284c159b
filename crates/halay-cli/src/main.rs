//! The `halay` command.

mod arguments;
mod bench;
mod doctor;
mod failure;
mod info;
mod launch;
mod rdma;
mod run;
mod simulate;
mod status;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Fast collective communication for data-parallel training
#[derive(Parser)]
#[command(name = "halay", version, max_term_width = 100)]
enum Command {
    /// Start a program as the ranks of one job
    Run(Box<run::Arguments>),
    /// Time a collective, and check every result
    #[command(subcommand)]
    Bench(Box<bench::Benchmark>),
    /// Predict times on a cluster that you describe, without running on it
    #[command(subcommand)]
    Simulate(Box<simulate::Simulation>),
    /// Check that a job can run on some hosts, and say what to fix
    Doctor(Box<doctor::Arguments>),
    /// Show what your running jobs wait for, and on which ranks
    Status(status::Arguments),
    /// Merge the records that a failed job's ranks have left into one account
    Explain(status::explain::Arguments),
    /// What a launcher starts on each other host
    #[command(hide = true)]
    Agent { patience_ms: u64 },
    /// List this host's interfaces, libraries and settings, and why each is taken or skipped
    Info(info::Arguments),
}

fn main() -> ExitCode {
    let words: Vec<OsString> = env::args_os().collect();
    let result = match Command::parse_from(words.iter().map(arguments::spell_out)) {
        Command::Run(arguments) => run::run(&arguments, &words),
        Command::Bench(benchmark) => bench::run(&benchmark, &words),
        Command::Simulate(simulation) => simulate::run(&simulation),
        Command::Doctor(arguments) => doctor::run(&arguments, &words),
        Command::Status(arguments) => status::run(&arguments),
        Command::Explain(arguments) => status::explain::run(&arguments),
        Command::Agent { patience_ms } => launch::serve_as_agent(patience_ms),
        Command::Info(arguments) => info::run(&arguments),
    };
    result.map_or_else(|failure| ExitCode::from(failure.report()), |()| ExitCode::SUCCESS)
}
