//! The parts of the command line that subcommands share.

use std::ffi::OsString;

use clap::builder::RangedU64ValueParser;
use halay_core::settings::MAX_RANKS;

/// Turns `-np`, which clap would read as `-n p`, into `--num-proc`. One word stays one word.
pub fn spell_out(word: &OsString) -> OsString {
    match word.to_str().and_then(|word| word.strip_prefix("-np")) {
        Some("") => "--num-proc".into(),
        Some(value) => format!("--num-proc={}", value.strip_prefix('=').unwrap_or(value)).into(),
        None => word.clone(),
    }
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS as u64).into()
}
