//! The flags that every simulation takes.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use halay_bootstrap::Environment;
use halay_core::Log;
use halay_core::settings::Settings;
use halay_simulate::{Cluster, Simulator};

use crate::arguments::rank_count;
use crate::bench::plot;
use crate::bench::types::WireType;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Options {
    /// The algorithm, as in HALAY_ALGO
    #[arg(long, value_name = "NAME")]
    algo: Option<String>,

    /// Cast the sums to 16 bits, or quantise them between hosts
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    compress: Option<WireType>,

    /// Print only JSON, one object a line
    #[arg(long)]
    pub json: bool,

    /// Draw the predictions as SVG
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,

    #[command(flatten)]
    pub cluster: Description,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The cluster")]
pub struct Description {
    /// How many hosts, or several counts such as 2,16,128
    #[arg(long, value_name = "LIST", required = true, value_delimiter = ',')]
    #[arg(value_parser = rank_count())]
    hosts: Vec<usize>,

    /// Ranks on each host, which share its network card
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = rank_count())]
    ranks_per_host: usize,

    /// The payload that a card carries each way, in Gbit/s, as iperf3 reports it
    #[arg(long, value_name = "GBIT/S", default_value_t = 10.0)]
    #[arg(default_value_if("rdma", "true", "100"), value_parser = between(0.001..=1e5))]
    bandwidth_gbits: f64,

    /// Microseconds from one host to another, which is half of what ping reports
    #[arg(long, value_name = "US", default_value_t = 25.0)]
    #[arg(default_value_if("rdma", "true", "2"), value_parser = between(0.0..=1e6))]
    latency_us: f64,

    /// The cards carry RDMA, by default with 100 Gbit/s and 2 us
    #[arg(long)]
    rdma: bool,

    /// Hosts that share one link to the other racks
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = rank_count())]
    hosts_per_rack: usize,

    /// What a rack's cards can carry, over what that link can: 4, or 4:1
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = ratio)]
    oversubscription: f64,
}

impl Options {
    /// Those that a job would have in this environment.
    pub fn settings(&self) -> Result<Settings, Failure> {
        let forced = self.algo.clone().map(|name| ("HALAY_ALGO".to_owned(), name));
        let settings = Settings::parse(Environment::of_this_process().0.into_iter().chain(forced))?;
        settings.warnings.iter().for_each(|warning| Log(settings.log).warn(warning));
        Ok(settings)
    }

    pub fn simulator<'a>(
        &self,
        cluster: Cluster,
        settings: &'a Settings,
    ) -> Result<Simulator<'a>, Failure> {
        Ok(Simulator::new(cluster, settings)?.compressing(self.compress.map(WireType::compression)))
    }

    /// One for each count of hosts. It also refuses a plot that could not be written.
    pub fn clusters(&self) -> Result<Vec<Cluster>, Failure> {
        let given = &self.cluster;
        let cluster = |&hosts| Cluster {
            hosts,
            ranks_per_host: given.ranks_per_host,
            has_rdma: given.rdma,
            latency_us: given.latency_us,
            gbits_s: given.bandwidth_gbits,
            hosts_per_rack: given.hosts_per_rack,
            oversubscription: given.oversubscription,
        };
        let clusters = Vec::from_iter(given.hosts.iter().map(cluster));
        clusters.iter().try_for_each(Cluster::check)?;
        self.plot.iter().try_for_each(|path| plot::check(path, 1))?;
        Ok(clusters)
    }
}

pub fn between(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        let (least, most) = (range.start(), range.end());
        // "-0" is in a range that starts at 0.
        number
            .map(f64::abs)
            .ok_or(format!("expected a number from {least} to {most}, with no unit"))
    }
}

fn ratio(text: &str) -> Result<f64, String> {
    between(1.0..=1e4)(text.strip_suffix(":1").unwrap_or(text))
}
