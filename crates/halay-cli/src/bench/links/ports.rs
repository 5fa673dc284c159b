//! The bandwidth of each pair of two hosts' RDMA ports, in each direction.

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use halay_bootstrap::checkup::cards::{Host, readable_rate};
use halay_core::text::plain;
use halay_verbs::Speed;
use serde::Serialize;

use crate::rdma::Placed;

/// One direction of one pair, as `--json` prints it.
#[derive(Serialize)]
struct Row<'a> {
    collective: &'static str,
    from: &'a str,
    to: &'a str,
    from_port: &'a str,
    to_port: &'a str,
    mtu_bytes: u32,
    #[serde(flatten)]
    speed: Option<Speed>,
    unreachable: Option<&'a str>,
}

pub fn json(hosts: &[Host], trials: &[Placed]) -> serde_json::Result<String> {
    rows(hosts, trials).map(|row| serde_json::to_string(&row).map(|line| line + "\n")).collect()
}

pub fn text(hosts: &[Host], trials: &[Placed]) -> String {
    if trials.is_empty() {
        return String::new();
    }
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(["# from", "to", "MTU", "bandwidth", "round trip (us)"]);
    for row in rows(hosts, trials) {
        let [gbits_s, round_trip] = match row.speed {
            Some(speed) => [readable_rate(speed.gbits_s), format!("{:.1}", speed.round_trip_us)],
            None => ["-".into(), row.unreachable.unwrap_or_default().into()],
        };
        let (from, to) =
            (format!("{} {}", row.from, row.from_port), format!("{} {}", row.to, row.to_port));
        let cells = [from, to, row.mtu_bytes.to_string(), gbits_s, round_trip];
        table.add_row(cells.map(|cell| plain(&cell)));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    format!("#\n# Each pair of RDMA ports alone\n{}\n", table.trim_fmt())
}

fn rows<'a>(hosts: &'a [Host], trials: &'a [Placed]) -> impl Iterator<Item = Row<'a>> {
    trials.iter().filter_map(|(from, to, trial)| {
        Some(Row {
            collective: "rdma-ports",
            from: &hosts.get(*from)?.name,
            to: &hosts.get(*to)?.name,
            from_port: &trial.from,
            to_port: &trial.to,
            mtu_bytes: trial.mtu_bytes,
            speed: trial.outcome.clone().ok().flatten(),
            unreachable: trial.outcome.as_ref().err().map(String::as_str),
        })
    })
}
