//! The sizes that a sweep visits.

use std::iter;

use clap::value_parser;
use halay_core::settings::parse_bytes;

use crate::failure::Failure;

const MAX_SIZES: usize = 10_000;
const DEFAULT_MIN_BYTES: u64 = 8;
const DEFAULT_MAX_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes (K, M and G are powers of 1024)")]
pub struct Sizes {
    /// The first size [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = positive_bytes)]
    minbytes: Option<u64>,

    /// The largest size [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = positive_bytes)]
    maxbytes: Option<u64>,

    /// Multiply the size by N at each step
    #[arg(short = 'f', long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u64).range(2..))]
    stepfactor: u64,

    /// Add SIZE at each step instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = positive_bytes)]
    #[arg(conflicts_with = "stepfactor")]
    stepbytes: Option<u64>,

    /// Exactly these sizes, such as 8,1K,64K
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = positive_bytes)]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<u64>,
}

impl Sizes {
    /// At least one size, in bytes.
    pub fn list(&self) -> Result<Vec<u64>, Failure> {
        let sizes = if self.sizes.is_empty() { self.range()? } else { self.sizes.clone() };
        if sizes.len() > MAX_SIZES {
            return Err(Failure::usage(format!(
                "the sweep has more than {MAX_SIZES} sizes: take larger steps or a smaller range"
            )));
        }
        Ok(sizes)
    }

    fn range(&self) -> Result<Vec<u64>, Failure> {
        let first = self.minbytes.unwrap_or(DEFAULT_MIN_BYTES.min(self.maxbytes.unwrap_or(!0)));
        let last = self.maxbytes.unwrap_or(DEFAULT_MAX_BYTES.max(first));
        if first > last {
            return Err(Failure::usage(format!(
                "-b ({first} bytes) is larger than -e ({last} bytes): a sweep goes upward"
            )));
        }
        let sizes = iter::successors(Some(first), |size| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor),
        });
        Ok(sizes.take_while(|&size| size <= last).take(MAX_SIZES + 1).collect())
    }
}

pub fn positive_bytes(text: &str) -> Result<u64, String> {
    match parse_bytes(text)? {
        0 => Err("expected at least 1 byte".into()),
        bytes => Ok(bytes),
    }
}

/// A size for people: `8 B`, `1.5 KiB`, `64 MiB`.
pub fn readable(bytes: f64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = ((bytes.log2() / 10.0) as usize).min(UNITS.len() - 1);
    let number = format!("{:.1}", bytes / 1024_f64.powi(power as i32));
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power])
}
