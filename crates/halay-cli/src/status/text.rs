//! Jobs and their ranks, as tables.

use halay_bootstrap::RECENT;
use halay_bootstrap::checkup::cards::readable_rate;
use halay_core::text::plain;
use halay_runtime::status::{Overview, RankStatus, SlowLink, State};

use super::Report;
use super::words::{UNKNOWN, duration, label, pending_calls, ranks, table};

const LINKS_SHOWN: usize = 4;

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

fn details(overview: &Overview) -> String {
    let Overview { pending, ranks: all, .. } = overview;
    let mut text =
        if pending.is_empty() { "no call is pending\n".into() } else { pending_calls(pending) };
    let heading = ["rank", "host", "pid", "state", "in calls", "sent", "received", "last finished"];
    text += &format!("\n{}\n{}", table(heading, all.iter().map(rank_row)), bottleneck(overview));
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

fn bottleneck(overview: &Overview) -> String {
    let Overview { most_waited_for, late_share, slow_links, ranks: all, .. } = overview;
    if let Some(rank) = *most_waited_for {
        let why = late_share.map(|share| {
            let (share, seconds) = (percent(share), RECENT.as_secs());
            format!(", which was late for its calls for {share} of the last {seconds} s")
        });
        return format!("most waited for: {}{}\n", label(all, rank), why.unwrap_or_default());
    }
    if slow_links.is_empty() {
        return "no rank is late, and no link stands out\n".into();
    }
    let line = |link: &SlowLink| {
        format!(
            "slow link: {} to {}, at {}, is busy {} of the time where others need {}\n",
            label(all, link.from),
            label(all, link.to),
            rate(link.bytes_s),
            percent(link.busy_share),
            percent(link.usual_busy_share),
        )
    };
    let host = |rank: usize| all.get(rank).map_or(UNKNOWN, |status| &status.host);
    let ends = |link: &SlowLink| [link.from, link.to].map(host);
    let mut shared = Vec::from(ends(&slow_links[0]));
    shared.retain(|host| slow_links.iter().all(|link| ends(link).contains(host)));
    let suspect = match shared[..] {
        [host] => format!("all slow links end on {}; ", plain(host)),
        _ => String::new(),
    };
    let lines = String::from_iter(slow_links.iter().take(LINKS_SHOWN).map(line));
    format!("{lines}no rank is late; {suspect}`halay bench links` tries each card\n")
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn rate(bytes_s: f64) -> String {
    readable_rate(bytes_s * 8e-9)
}

fn rank_row(status: &RankStatus) -> [String; 8] {
    let state = match status.state {
        State::Computing => "computing",
        State::InCall => "in a call",
        State::Failed => "failed",
        State::Frozen => "frozen",
        State::Ended => "ended",
        State::Unreachable => "unreachable",
        State::Unknown => "unknown",
    };
    let [pid, in_calls, sent, received, last] =
        status.record.as_ref().map_or_else(Default::default, |record| {
            let last = record.recent.first().map_or("nothing".into(), |last| {
                format!("{}, made {} ago", last.call, duration(last.age_s))
            });
            let (sent, received) = (rate(record.sent_bytes_s), rate(record.received_bytes_s));
            [record.pid.to_string(), percent(record.in_calls_share), sent, received, last]
        });
    let (rank, host) = (status.rank.to_string(), status.host.clone());
    [rank, host, pid, state.into(), in_calls, sent, received, last]
}
