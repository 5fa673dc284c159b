//! The `halay` command.

mod arguments;
mod bench;
mod failure;
mod run;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Fast collective communication for data-parallel training
#[derive(Parser)]
#[command(name = "halay", version, max_term_width = 100)]
enum Command {
    /// Start a program as the ranks of one job
    Run(run::Arguments),
    /// Time a collective, and check every result
    #[command(subcommand)]
    Bench(Box<bench::Benchmark>),
}

fn main() -> ExitCode {
    let words: Vec<OsString> = env::args_os().collect();
    let result = match Command::parse_from(words.iter().map(arguments::spell_out)) {
        Command::Run(arguments) => run::run(&arguments, &words),
        Command::Bench(benchmark) => bench::run(&benchmark, &words),
    };
    result.map_or_else(|failure| ExitCode::from(failure.report()), |()| ExitCode::SUCCESS)
}
