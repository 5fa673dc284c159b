//! The flags of `halay bench step`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, value_parser};

use crate::arguments::rank_count;
use crate::bench::options::Options;
use crate::bench::sizes::positive_bytes;
use crate::bench::types::WireType;
use crate::bench::{Model, help, tensors};
use crate::failure::Failure;

const MAX_COMPUTE_MS: f64 = 3_600_000.0;
const EXAMPLE: &str = "Example:\n  halay bench step -np 2 --model resnet50 --compute-ms 100";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
#[command(after_long_help = [help::STEP, help::KEYS, EXAMPLE].join("\n\n"))]
#[command(group(ArgGroup::new("list").required(true).args(["model", "tensors", "count"])))]
pub struct Arguments {
    /// A built-in list of tensors
    #[arg(long, value_enum, ignore_case = true)]
    pub model: Option<Model>,

    /// Lines of `name count`, in forward order
    #[arg(long, value_name = "FILE")]
    pub tensors: Option<PathBuf>,

    /// N equal tensors of --size bytes
    #[arg(long, value_name = "N", requires = "size")]
    #[arg(value_parser = value_parser!(u32).range(1..=tensors::MAX_TENSORS as i64))]
    pub count: Option<u32>,

    /// The size of each of the --count tensors, such as 1K
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["model", "tensors"])]
    #[arg(value_parser = tensor_bytes)]
    pub size: Option<u64>,

    /// Cast the f32 gradients to 16 bits, or quantise them between hosts
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    pub compress: Option<WireType>,

    /// Take the gradients from `alloc`, which ranks on one host reduce with no copy
    #[arg(long)]
    pub shared_buffer: bool,

    /// Stand in for a backward pass this long, and report how much communication it hides
    #[arg(long, value_name = "MS", value_parser = milliseconds)]
    pub compute_ms: Option<Duration>,

    /// How gradients become an update
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true, default_value = "allreduce")]
    pub update: Update,

    /// The last N ranks only serve [default: TF_CONFIG's ps tasks, or every rank serves and trains]
    #[arg(long, value_name = "N", value_parser = rank_count())]
    pub servers: Option<usize>,

    /// Whether a parameter server's workers wait for each other [default: synchronous]
    #[arg(long, value_enum, ignore_case = true)]
    pub mode: Option<Waiting>,

    /// Be asynchronous, with no worker more than N steps ahead of another
    #[arg(long, value_name = "N")]
    pub staleness: Option<u32>,

    #[command(flatten)]
    pub options: Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Update {
    Allreduce,
    #[value(alias = "ps", alias = "parameter_server")]
    ParameterServer,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Waiting {
    #[value(alias = "sync")]
    Synchronous,
    #[value(alias = "async")]
    Asynchronous,
}

impl Arguments {
    /// Refuses flags that would have no effect, before any rank starts.
    pub fn check(&self) -> Result<(), Failure> {
        let serves = self.servers.is_some() || self.mode.is_some() || self.staleness.is_some();
        let objection = match self.update {
            Update::Allreduce if serves => {
                "--servers, --mode and --staleness need --update parameter-server"
            }
            Update::ParameterServer if self.compress.is_some() || self.options.algo.is_some() => {
                "--compress and --algo need --update allreduce"
            }
            Update::ParameterServer if self.shared_buffer => {
                "--shared-buffer needs --update allreduce"
            }
            _ if self.staleness.is_some() && self.mode == Some(Waiting::Synchronous) => {
                "synchronous workers are never stale: leave out --staleness or --mode"
            }
            _ => return Ok(()),
        };
        Err(Failure::usage(objection))
    }
}

fn tensor_bytes(text: &str) -> Result<u64, String> {
    match positive_bytes(text)? {
        ..4 => Err("expected at least 4 bytes, which hold one f32".into()),
        bytes => Ok(bytes),
    }
}

fn milliseconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=MAX_COMPUTE_MS).contains(number));
    let duration = number.map(|ms: f64| Duration::from_secs_f64(ms.abs() / 1e3));
    duration.ok_or("expected milliseconds, from 0 to an hour")
}
