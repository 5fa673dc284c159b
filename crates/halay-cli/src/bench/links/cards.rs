//! Each card's rates, and the verdict on each host.

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use halay_bootstrap::checkup::cards::{CardReport, Verdict, readable_rate};
use halay_bootstrap::checkup::{Finding, Level};
use halay_core::text::plain;
use serde::Serialize;

use crate::failure::Failure;

/// One host, as `--json` prints it.
#[derive(Serialize)]
struct Row<'a> {
    collective: &'static str,
    rank: usize,
    #[serde(flatten)]
    finding: &'a Finding,
    cards: &'a [CardReport],
}

pub fn json(verdicts: &[Verdict]) -> serde_json::Result<String> {
    let line = |Verdict { rank, finding, cards, .. }: &Verdict| {
        let row = Row { collective: "cards", rank: *rank, finding, cards };
        serde_json::to_string(&row).map(|line| line + "\n")
    };
    verdicts.iter().map(line).collect()
}

pub fn text(verdicts: &[Verdict]) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(["# host", "card", "MTU", "sends", "receives"]);
    let mut lines = String::new();
    for Verdict { finding, cards, .. } in verdicts {
        for card in cards {
            let mtu = card.mtu_bytes.map(|bytes| bytes.to_string());
            let rates = [card.send_gbits_s, card.receive_gbits_s].map(|it| it.map(readable_rate));
            let figures = [mtu].into_iter().chain(rates).map(|it| it.unwrap_or("-".into()));
            table.add_row([finding.host.clone(), plain(&card.name)].into_iter().chain(figures));
        }
        lines += &format!("# {:8} {}: {}\n", finding.level, finding.host, finding.what);
        lines.extend(finding.fix.iter().map(|fix| format!("# {:9}fix: {fix}\n", "")));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    format!(
        "#\n# Each card alone, at its best with any other host\n{}\n#\n{lines}",
        table.trim_fmt()
    )
}

pub fn check(verdicts: &[Verdict]) -> Result<(), Failure> {
    let findings = verdicts.iter().map(|verdict| &verdict.finding);
    let problems = findings.filter(|finding| finding.level == Level::Problem);
    let lines: Vec<_> = problems.map(|it| format!("{}: {}", it.host, it.what)).collect();
    if lines.is_empty() { Ok(()) } else { Err(Failure::failed(lines.join("\n"))) }
}
