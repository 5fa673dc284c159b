//! `halay info`: what a rank would use on this host, and why.

pub mod gpu;
mod rdma;

use std::io::{self, Write};

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use halay_bootstrap::{Choice, Environment, Inventory};
use halay_core::text::plain;
use serde::Serialize;

use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    ///
    /// It has version, host, cores, launcher, problems, and the lists interfaces, filters,
    /// libraries, gpu and settings, whose entries have name, value, taken and why. The entries of
    /// the list rdma have a port's facts in place of value.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    #[serde(flatten)]
    inventory: Inventory,
    rdma: Vec<rdma::Entry>,
    gpu: Vec<Choice>,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let environment = Environment::of_this_process();
    let mut inventory = Inventory::take(&environment);
    let rdma =
        rdma::survey(&environment).map_err(|why| inventory.problems.push(why)).unwrap_or_default();
    let report = Report { version: env!("CARGO_PKG_VERSION"), inventory, rdma, gpu: gpu::survey() };
    let text = if arguments.json {
        serde_json::to_string(&report).map_err(Failure::failed)?
    } else {
        report.text()
    };
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot print: {cause}")))
        }
        _ if report.inventory.problems.is_empty() => Ok(()),
        _ => Err(Failure::failed(report.inventory.problems.join("\nhalay: "))),
    }
}

impl Report {
    fn text(&self) -> String {
        let Inventory { host, cores, launcher, .. } = &self.inventory;
        let launcher = launcher.as_ref().map(|name| format!(", under {name}")).unwrap_or_default();
        let plural = if *cores == 1 { "" } else { "s" };
        let (version, host) = (self.version, host.escape_debug());
        [
            format!("Halay {version} on {host}, with {cores} core{plural}{launcher}"),
            section(
                "Interfaces, in the order that they are tried",
                &self.inventory.interfaces,
                TAKEN,
            ),
            section("Interface filters", &self.inventory.filters, TAKEN),
            rdma::section(&self.rdma),
            section(
                "Libraries, each loaded only when needed",
                &self.inventory.libraries,
                ["missing", "found"],
            ),
            section("GPUs", &self.gpu, ["missing", "found"]),
            section("Settings", &self.inventory.settings, ["", "set"]),
        ]
        .join("\n\n")
    }
}

const TAKEN: [&str; 2] = ["skipped", "taken"];

fn section(title: &str, choices: &[Choice], verdicts: [&str; 2]) -> String {
    if choices.is_empty() {
        return format!("{title}: none");
    }
    let mut table = Table::new();
    table.load_preset(NOTHING);
    for Choice { name, value, taken, why } in choices {
        let cells = [name.as_str(), value, verdicts[usize::from(*taken)], why];
        table.add_row(cells.map(plain));
    }
    format!("{title}\n{}", table.trim_fmt())
}
