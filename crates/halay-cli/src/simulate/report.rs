//! Predictions as JSON and as columns. Each form says that nothing was measured.

use std::io::{self, Write};

use halay_simulate::{Cluster, Prediction};
use rustix::process::Signal;
use serde::Serialize;

use crate::bench::row::rounded;
use crate::failure::Failure;

/// The field names are the JSON keys, on which users rely.
#[derive(Serialize)]
pub struct Row {
    simulated: bool,
    pub ranks: usize,
    hosts: usize,
    ranks_per_host: usize,
    bandwidth_gbits_s: f64,
    latency_us: f64,
    hosts_per_rack: usize,
    oversubscription: f64,
    bytes: u64,
    algo: &'static str,
    transport: &'static str,
    peers: usize,
    pub time_us: f64,
}

pub struct Printer {
    pub json: bool,
}

impl Row {
    pub fn new(cluster: &Cluster, bytes: u64, prediction: &Prediction) -> Self {
        Row {
            simulated: true,
            ranks: cluster.ranks(),
            hosts: cluster.hosts,
            ranks_per_host: cluster.ranks_per_host,
            bandwidth_gbits_s: cluster.gbits_s,
            latency_us: cluster.latency_us,
            hosts_per_rack: cluster.hosts_per_rack,
            oversubscription: cluster.oversubscription,
            bytes,
            algo: prediction.algorithm,
            transport: match (cluster.hosts > 1, cluster.ranks_per_host > 1, cluster.has_rdma) {
                (false, false, _) => "none",
                (false, true, _) => "shm",
                (true, false, false) => "tcp",
                (true, false, true) => "verbs",
                (true, true, false) => "shm+tcp",
                (true, true, true) => "shm+verbs",
            },
            peers: prediction.peers,
            time_us: rounded(prediction.time_us),
        }
    }

    fn columns(&self) -> String {
        let Row { hosts, ranks, bytes, algo, peers, time_us, .. } = self;
        format!(" {hosts:>6} {ranks:>6} {bytes:>12} {algo:>9} {peers:>5} {time_us:>12.1}")
    }
}

impl Printer {
    /// The lines above the rows. `names` and `units` head the columns that follow the usual ones.
    pub fn begin(
        &self,
        what: &str,
        cluster: &Cluster,
        [names, units]: [&str; 2],
    ) -> Result<(), Failure> {
        let Cluster { gbits_s, latency_us, hosts_per_rack, oversubscription, .. } = cluster;
        let network = if cluster.has_rdma { "RDMA" } else { "TCP" };
        let header = format!(
            "# Halay {}: SIMULATED {what}; nothing was measured\n\
             # {network} at {gbits_s} Gbit/s and {latency_us} us; racks of {hosts_per_rack} hosts, \
             oversubscribed {oversubscription}:1\n#\n\
             # hosts  ranks         size      algo peers         time{names}\n\
             #                       (B)                         (us){units}",
            env!("CARGO_PKG_VERSION"),
        );
        if self.json { Ok(()) } else { print(&header) }
    }

    /// Prints `row` and what is `more` to it, whose `columns` those are.
    pub fn row(&self, row: &Row, more: &impl Serialize, columns: &str) -> Result<(), Failure> {
        #[derive(Serialize)]
        struct Both<'a, T> {
            #[serde(flatten)]
            row: &'a Row,
            #[serde(flatten)]
            more: &'a T,
        }
        print(&match self.json {
            true => serde_json::to_string(&Both { row, more }).map_err(Failure::failed)?,
            false => row.columns() + columns,
        })
    }
}

/// What a plot is called.
pub fn title(what: &str, cluster: &Cluster) -> String {
    format!("SIMULATED: Halay {what}, {} Gbit/s, {} µs", cluster.gbits_s, cluster.latency_us)
}

fn print(line: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::silent(128 + Signal::PIPE.as_raw() as u8),
        _ => Failure::failed(format!("cannot print: {cause}")),
    })
}
