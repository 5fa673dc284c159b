//! Tables, ranks and times, as `halay status` and `halay explain` print them.

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use halay_core::RankSet;
use halay_core::text::plain;
use halay_runtime::status::{RankStatus, Wait};

pub const UNKNOWN: &str = "?";
const CALLS_SHOWN: usize = 10;

pub fn pending_calls(pending: &[Wait]) -> String {
    let call = |wait: &Wait| {
        [wait.call.clone(), duration(wait.age_s), ranks(&wait.ranks), ranks(&wait.missing)]
    };
    let calls =
        table(["pending", "for", "on", "missing"], pending.iter().take(CALLS_SHOWN).map(call));
    if pending.len() > CALLS_SHOWN { calls + "and more, which --json lists\n" } else { calls }
}

/// With its host, if that is known.
pub fn label(all: &[RankStatus], rank: usize) -> String {
    match all.get(rank).filter(|status| !status.host.is_empty()) {
        Some(status) => format!("rank {rank} ({})", plain(&status.host)),
        None => format!("rank {rank}"),
    }
}

pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_row(heading);
    table.add_rows(rows.map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

pub fn ranks(ranks: &[usize]) -> String {
    RankSet::from_iter(ranks.iter().copied()).to_string()
}

pub fn duration(seconds: Option<f64>) -> String {
    match seconds {
        None => UNKNOWN.into(),
        Some(seconds @ ..120.0) => format!("{seconds:.0} s"),
        Some(seconds @ ..7200.0) => format!("{:.0} min", seconds / 60.0),
        Some(seconds) => format!("{:.1} h", seconds / 3600.0),
    }
}
