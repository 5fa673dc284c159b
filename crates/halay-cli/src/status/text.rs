//! Jobs and their ranks, as tables.

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use halay_core::RankSet;
use halay_runtime::status::{Overview, RankStatus, State, Wait};

use super::Report;
use crate::terminal::plain;

const CALLS_SHOWN: usize = 10;
const UNKNOWN: &str = "?";

pub fn render(reports: &[Report]) -> String {
    let row = |report: &Report| {
        [
            report.job.clone(),
            report.program.clone().unwrap_or("(frozen)".into()),
            report.size.map_or(UNKNOWN.into(), |size| size.to_string()),
            ranks(&report.local_ranks),
            duration(report.age_s),
        ]
    };
    let jobs = table(["job", "program", "ranks", "on this host", "age"], reports.iter().map(row));
    match reports {
        [] => "no job of yours has a rank on this host\n".into(),
        [Report { overview: Some(overview), .. }] => format!("{jobs}\n{}", details(overview)),
        _ => format!("{jobs}\n`halay status JOB` asks one\n"),
    }
}

fn details(Overview { pending, most_waited_for, ranks: all }: &Overview) -> String {
    let call = |wait: &Wait| {
        [wait.call.clone(), duration(wait.age_s), ranks(&wait.ranks), ranks(&wait.missing)]
    };
    let mut text = match pending.len() {
        0 => "no call is pending\n".into(),
        _ => table(["pending", "for", "on", "missing"], pending.iter().take(CALLS_SHOWN).map(call)),
    };
    if pending.len() > CALLS_SHOWN {
        text += "and more, which --json lists\n";
    }
    let heading = ["rank", "host", "pid", "state", "sent", "received", "last finished"];
    text += &format!("\n{}", table(heading, all.iter().map(rank_row)));
    if let Some(RankStatus { rank, host, .. }) = most_waited_for.and_then(|rank| all.get(rank)) {
        text += &format!("\nmost waited for: rank {rank} ({})\n", plain(host));
    }
    let counts =
        all.iter().filter_map(|status| Some((status.rank, status.record.as_ref()?.reconnections)));
    let (healed, counts): (Vec<_>, Vec<_>) = counts.filter(|&(_, count)| count > 0).unzip();
    if !healed.is_empty() {
        // Both ends count each.
        let total = counts.into_iter().fold(0, u64::saturating_add).div_ceil(2);
        text += &format!("\nreconnections: {total}, on {}\n", ranks(&healed));
    }
    if let Some(failure) = all.iter().find_map(|status| status.record.as_ref()?.failure.as_ref()) {
        text += &format!("\nthe job has failed: {}\n", plain(failure));
    }
    text
}

fn rank_row(status: &RankStatus) -> [String; 7] {
    let state = match status.state {
        State::Computing => "computing",
        State::InCall => "in a call",
        State::Failed => "failed",
        State::Frozen => "frozen",
        State::Ended => "ended",
        State::Unreachable => "unreachable",
        State::Unknown => "unknown",
    };
    let [pid, sent, received, last] =
        status.record.as_ref().map_or_else(Default::default, |record| {
            let rate = |bytes_s: f64| format!("{:.1} MB/s", bytes_s / 1e6);
            let last = record.recent.first().map_or("nothing".into(), |last| {
                format!("{}, made {} ago", last.call, duration(last.age_s))
            });
            [record.pid.to_string(), rate(record.sent_bytes_s), rate(record.received_bytes_s), last]
        });
    [status.rank.to_string(), status.host.clone(), pid, state.into(), sent, received, last]
}

fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_row(heading);
    table.add_rows(rows.map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

fn ranks(ranks: &[usize]) -> String {
    RankSet::from_iter(ranks.iter().copied()).to_string()
}

fn duration(seconds: Option<f64>) -> String {
    match seconds {
        None => UNKNOWN.into(),
        Some(seconds @ ..120.0) => format!("{seconds:.0} s"),
        Some(seconds @ ..7200.0) => format!("{:.0} min", seconds / 60.0),
        Some(seconds) => format!("{:.1} h", seconds / 3600.0),
    }
}
