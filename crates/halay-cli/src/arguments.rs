//! The parts of the command line that subcommands share.

use std::ffi::OsString;

use clap::builder::RangedU64ValueParser;
use halay_core::settings::MAX_RANKS;

/// horovodrun's and mpirun's long flags that have one dash.
const ONE_DASH: [&str; 5] = ["hostfile", "machinefile", "host", "cb", "prefix-timestamp"];

/// Turns `-np`, which clap would read as `-n p`, into `--num-proc`, and gives the flags above
/// their second dash. One word stays one word.
pub fn spell_out(word: &OsString) -> OsString {
    if let Some(text) = word.to_str()
        && text
            .strip_prefix('-')
            .and_then(|flag| flag.split('=').next())
            .is_some_and(|name| ONE_DASH.contains(&name))
    {
        return format!("-{text}").into();
    }
    match word.to_str().and_then(|word| word.strip_prefix("-np")) {
        Some("") => "--num-proc".into(),
        Some(value) => format!("--num-proc={}", value.strip_prefix('=').unwrap_or(value)).into(),
        None => word.clone(),
    }
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS as u64).into()
}
