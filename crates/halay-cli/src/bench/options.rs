//! The flags that every benchmark takes.

use clap::value_parser;
use halay_core::settings::Settings;

use crate::launch::Launch;

#[derive(clap::Args)]
pub struct Options {
    /// An allreduce's algorithm, as in HALAY_ALGO
    #[arg(long, value_name = "NAME", value_parser = |text: &str| setting("HALAY_ALGO", text))]
    pub algo: Option<String>,

    /// The transports that may carry data, as in HALAY_TRANSPORT
    #[arg(long, value_name = "LIST", value_parser = |text: &str| setting("HALAY_TRANSPORT", text))]
    pub transport: Option<String>,

    /// Fail if a call makes no progress for this long, as in HALAY_STALL_TIMEOUT
    #[arg(short = 'T', long, value_name = "SECONDS")]
    #[arg(value_parser = |text: &str| setting("HALAY_STALL_TIMEOUT", text))]
    pub timeout: Option<String>,

    /// Print only JSON, one object a line
    #[arg(long)]
    pub json: bool,

    /// Exit with 1 if the peak bus bandwidth is below this
    #[arg(long, value_name = "GB/s", value_parser = bandwidth)]
    pub min_busbw: Option<f64>,

    /// Afterwards, measure the links and write their constants for HALAY_TUNING
    #[arg(long, value_name = "FILE")]
    pub save_tuning: Option<std::path::PathBuf>,

    #[command(flatten)]
    pub timing: Timing,

    #[command(flatten)]
    pub launch: Launch,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Timing")]
pub struct Timing {
    /// Calls in each repeat [default: as many as fill --repeat-ms]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub iters: Option<u64>,

    /// Untimed calls before each measurement
    #[arg(short, long, alias = "warmup_iters", value_name = "N", default_value_t = 2)]
    pub warmup_iters: u64,

    /// Repeats of each measurement. The median and the worst are reported
    #[arg(long, value_name = "N", default_value_t = 7)]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    pub repeats: u32,

    /// Milliseconds of calls in each repeat
    #[arg(long, value_name = "MS", default_value_t = 30)]
    pub repeat_ms: u32,

    /// Rewrite the data before every call, as a training step does
    #[arg(long)]
    pub fresh: bool,

    /// Which ranks' time is reported, numbered as in nccl-tests [default: 3]
    #[arg(short, long, value_enum, value_name = "N")]
    pub average: Option<Average>,

    /// What follows each call, numbered as in nccl-tests [default: 0]
    #[arg(short = 'z', long, value_enum, value_name = "N")]
    pub blocking: Option<Blocking>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Average {
    /// Rank 0's
    #[value(name = "0")]
    First,
    /// The mean of all
    #[value(name = "1")]
    Mean,
    /// The fastest rank's
    #[value(name = "2")]
    Fastest,
    /// The slowest rank's
    #[value(name = "3")]
    Slowest,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Blocking {
    /// The next call
    #[value(name = "0")]
    Nothing,
    /// A barrier, which is timed
    #[value(name = "1")]
    TimedBarrier,
    /// A wait for the call to finish, as always without a GPU
    #[value(name = "2")]
    Wait,
    /// A barrier, which is not timed
    #[value(name = "3")]
    UntimedBarrier,
}

/// Lets the library judge the value now, before any rank has started.
fn setting(name: &str, value: &str) -> halay::Result<String> {
    Settings::parse([(name.to_owned(), value.to_owned())]).map(|_| value.to_owned())
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected gigabytes a second, such as 2.5")
}
