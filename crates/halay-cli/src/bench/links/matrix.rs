//! The measurements of every direction, and what they add up to.

use std::collections::{HashMap, HashSet};

use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, Table};
use halay_bootstrap::checkup::cards::readable_rate;
use halay_core::text::plain;
use serde::Serialize;

use crate::failure::Failure;

const FINDINGS_SHOWN: usize = 10;

pub struct Host {
    pub rank: usize,
    /// Fit to print, and unlike any other's.
    pub name: String,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Cell {
    pub gbits_s: f64,
    pub round_trip_us: f64,
    /// Words that arrived changed.
    pub wrong: u64,
    /// Whether it passes a card or a link that was found dead or slow.
    #[serde(skip)]
    pub is_slowed: bool,
}

pub struct Matrix {
    pub hosts: Vec<Host>,
    /// Row by row, and a row is a sender.
    cells: Vec<Cell>,
    /// The unit of the figures, and how many of it make 1 Gbit/s.
    pub unit: (&'static str, f64),
}

/// One direction, as `--json` prints it.
#[derive(Serialize)]
struct Row<'a> {
    collective: &'static str,
    from: &'a str,
    to: &'a str,
    from_rank: usize,
    to_rank: usize,
    #[serde(flatten)]
    cell: Cell,
    slow: bool,
}

impl Host {
    /// Hosts that share a name are told apart by their ranks.
    pub fn list<'a>(named: impl Iterator<Item = (usize, &'a str)> + Clone) -> Vec<Self> {
        let mut uses = HashMap::<&str, usize>::new();
        named.clone().for_each(|(_, name)| *uses.entry(name).or_default() += 1);
        let host = |(rank, name): (usize, &str)| {
            let suffix = if uses[name] > 1 { format!(" (rank {rank})") } else { String::new() };
            Host { rank, name: plain(name) + &suffix }
        };
        named.map(host).collect()
    }
}

impl Cell {
    pub fn figures(&self) -> [f64; 3] {
        [self.gbits_s, self.round_trip_us, self.wrong as f64]
    }

    pub fn from_figures(&[gbits_s, round_trip_us, wrong]: &[f64; 3]) -> Self {
        Cell { gbits_s, round_trip_us, wrong: wrong as u64, is_slowed: false }
    }
}

impl Matrix {
    /// `slowed` has the ranks of the sender and the receiver of each direction with a fault.
    pub fn new(hosts: Vec<Host>, mut cells: Vec<Cell>, slowed: &HashSet<[usize; 2]>) -> Self {
        for (at, cell) in cells.iter_mut().enumerate() {
            let ends = [at / hosts.len(), at % hosts.len()];
            cell.is_slowed = slowed.contains(&ends.map(|host| hosts[host].rank));
        }
        let is_fast = cells.iter().any(|cell| cell.gbits_s >= 1.0);
        Matrix { hosts, cells, unit: if is_fast { ("Gbit/s", 1.0) } else { ("Mbit/s", 1e3) } }
    }

    /// The sender's place in `hosts`, the receiver's, and what was measured.
    pub fn directions(&self) -> impl Iterator<Item = (usize, usize, Cell)> + Clone {
        let count = self.hosts.len();
        let all =
            self.cells.iter().enumerate().map(move |(at, &cell)| (at / count, at % count, cell));
        all.filter(|(from, to, _)| from != to)
    }

    /// Whether `cell` is slowed by some fault, or is below the user's `floor`.
    pub fn is_slow(&self, cell: Cell, floor: Option<f64>) -> bool {
        cell.is_slowed || cell.gbits_s < floor.unwrap_or(0.0)
    }

    /// In the matrix's unit, to three significant digits.
    pub fn figure(&self, gbits_s: f64) -> String {
        let number = gbits_s * self.unit.1;
        format!("{number:.*}", (2.0 - number.log10().floor()).clamp(0.0, 6.0) as usize)
    }

    pub fn json(&self, floor: Option<f64>) -> serde_json::Result<String> {
        let line = |(from, to, cell): (usize, usize, Cell)| {
            let (from, to, slow) = (&self.hosts[from], &self.hosts[to], self.is_slow(cell, floor));
            let (from_rank, to_rank, collective) = (from.rank, to.rank, "links");
            let row =
                Row { collective, from: &from.name, to: &to.name, from_rank, to_rank, cell, slow };
            serde_json::to_string(&row).map(|line| line + "\n")
        };
        self.directions().map(line).collect()
    }

    pub fn text(&self, floor: Option<f64>) -> String {
        let mut table = Table::new();
        let names = self.hosts.iter().map(|host| format!("{} ", host.name));
        table
            .load_preset(NOTHING)
            .set_header([format!("# {}", self.unit.0)].into_iter().chain(names));
        for (from, cells) in self.cells.chunks(self.hosts.len()).enumerate() {
            let figure = |(to, &cell): (usize, &Cell)| match self.is_slow(cell, floor) {
                _ if to == from => "- ".to_owned(),
                slow => format!("{}{}", self.figure(cell.gbits_s), if slow { '*' } else { ' ' }),
            };
            let name = self.hosts[from].name.clone();
            table.add_row([name].into_iter().chain(cells.iter().enumerate().map(figure)));
        }
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 1)));
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        let is_marked = self.directions().any(|(.., cell)| self.is_slow(cell, floor));
        let note = "# * passes a dead or slow card or link, or is below --min-gbps\n";
        format!("{}\n{}", table.trim_fmt(), if is_marked { note } else { "" })
    }

    pub fn check(&self, floor: Option<f64>) -> Result<(), Failure> {
        let (corrupt, floor) = (self.name_all(|cell| cell.wrong > 0), floor.unwrap_or(0.0));
        let below = self.name_all(|cell| cell.gbits_s < floor);
        let complaint = match (corrupt.is_empty(), below.is_empty()) {
            (true, true) => return Ok(()),
            (false, _) => format!("data arrived changed: {corrupt}"),
            (true, false) => format!("below --min-gbps {floor}: {below}"),
        };
        Err(Failure::failed(format!(
            "{complaint}; check the cards, cables and switch ports on the way"
        )))
    }

    /// The directions that are `faulty`, slowest first. Where that is all from one host, or all to it,
    /// the host is named in their place.
    fn name_all(&self, faulty: impl Fn(Cell) -> bool) -> String {
        let mut found: Vec<_> = self.directions().filter(|&(.., cell)| faulty(cell)).collect();
        found.sort_by(|a, b| a.2.gbits_s.total_cmp(&b.2.gbits_s));
        let others = self.hosts.len() - 1;
        if let [(.., worst), .., (.., best)] = found[..]
            && found.len() == others * (others + 1)
        {
            return format!(
                "every direction, at {} to {}",
                readable_rate(worst.gbits_s),
                readable_rate(best.gbits_s)
            );
        }
        let (mut sending, mut receiving) = (vec![0; others + 1], vec![0; others + 1]);
        for &(from, to, _) in &found {
            (sending[from], receiving[to]) = (sending[from] + 1, receiving[to] + 1);
        }
        let mut findings: Vec<(String, f64)> = Vec::new();
        for (from, to, cell) in found {
            let (sender, receiver) = (&self.hosts[from].name, &self.hosts[to].name);
            let way = match others > 1 {
                true if sending[from] == others => format!("everything from {sender}"),
                true if receiving[to] == others => format!("everything to {receiver}"),
                _ => format!("{sender} to {receiver}"),
            };
            if findings.len() == FINDINGS_SHOWN {
                return list(&findings) + "; and more";
            } else if findings.iter().all(|(known, _)| *known != way) {
                findings.push((way, cell.gbits_s));
            }
        }
        list(&findings)
    }
}

fn list(findings: &[(String, f64)]) -> String {
    let finding = |(way, gbits_s): &(String, f64)| format!("{way}, at {}", readable_rate(*gbits_s));
    findings.iter().map(finding).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn matrix(names: &[&str], gbits_s: impl Fn(usize, usize) -> f64) -> Matrix {
        let count = names.len();
        let cell = |at| Cell { gbits_s: gbits_s(at / count, at % count), ..Cell::default() };
        Matrix::new(
            Host::list(names.iter().copied().enumerate()),
            (0..count * count).map(cell).collect(),
            &HashSet::new(),
        )
    }

    #[test]
    fn the_floor_names_a_direction_or_the_host_behind_several() {
        let below = |names: &[&str], is_slow: fn(usize, usize) -> bool, floor: f64| {
            let matrix = matrix(names, |from, to| if is_slow(from, to) { 0.1 } else { 10.0 });
            matrix.name_all(|cell| cell.gbits_s < floor)
        };
        let four = ["a", "b", "c", "d"];
        assert_eq!(below(&four, |from, to| (from, to) == (2, 1), 5.0), "c to b, at 100 Mbit/s");
        assert_eq!(
            below(&four, |from, to| from == 1 || to == 1, 5.0),
            "everything to b, at 100 Mbit/s; everything from b, at 100 Mbit/s"
        );
        assert_eq!(
            below(&four, |from, _| from == 0, 25.0),
            "every direction, at 100 Mbit/s to 10.0 Gbit/s"
        );
        assert_eq!(
            below(&["a", "a"], |from, _| from == 1, 5.0),
            "a (rank 1) to a (rank 0), at 100 Mbit/s"
        );
    }

    #[test]
    fn the_floor_and_changed_data_fail_the_run() {
        let mut uneven = matrix(&["a", "b"], |from, _| [1.0, 10.0][from]);
        assert!(uneven.check(None).is_ok() && uneven.check(Some(1.0)).is_ok());
        assert_eq!(uneven.check(Some(1.1)).unwrap_err().status, 1);
        uneven.cells[1].wrong = 1;
        assert_eq!(uneven.check(None).unwrap_err().status, 1);
    }
}
