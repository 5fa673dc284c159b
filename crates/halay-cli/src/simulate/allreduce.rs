//! `halay simulate allreduce`.

use halay_simulate::Cluster;
use serde::Serialize;

use super::options::Options;
use super::report::{Printer, Row, title};
use crate::bench::plot::{self, Across, Curve, Panel};
use crate::bench::row::rounded;
use crate::bench::sizes::Sizes;
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay simulate allreduce --hosts 4,32 --ranks-per-host 8")]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    sizes: Sizes,
}

#[derive(Serialize)]
struct Rates {
    algbw_gbytes_s: f64,
    busbw_gbytes_s: f64,
}

pub fn run(Arguments { options, sizes }: &Arguments) -> Result<(), Failure> {
    let (settings, clusters, sizes) = (options.settings()?, options.clusters()?, sizes.list()?);
    check(&clusters, options.plot.is_some())?;
    let printer = Printer { json: options.json };
    printer.begin("allreduce", &clusters[0], ["   algbw   busbw", "  (GB/s)  (GB/s)"])?;

    let (mut bandwidths, mut times) = (Vec::new(), Vec::new());
    for cluster in &clusters {
        let (mut simulator, ranks) =
            (options.simulator(*cluster, &settings)?, cluster.ranks() as f64);
        let curve = || Curve { name: format!("{ranks} ranks"), points: Vec::new() };
        let (mut bandwidth, mut time) = (curve(), curve());
        for &bytes in &sizes {
            let prediction = simulator.allreduce(bytes)?;
            let algbw = bytes as f64 / prediction.time_us / 1e3;
            let busbw = algbw * 2.0 * (ranks - 1.0) / ranks;
            let rates = Rates { algbw_gbytes_s: rounded(algbw), busbw_gbytes_s: rounded(busbw) };
            let columns = format!(" {algbw:>7.2} {busbw:>7.2}");
            printer.row(&Row::new(cluster, bytes, &prediction), &rates, &columns)?;
            bandwidth.points.push((bytes as f64, busbw));
            time.points.push((bytes as f64, prediction.time_us));
        }
        bandwidths.push(bandwidth);
        times.push(time);
    }

    let Some(path) = &options.plot else { return Ok(()) };
    let panels = [Panel::new("bus bandwidth (GB/s)", bandwidths), Panel::new("time (µs)", times)];
    plot::write_panels(path, &title("allreduce", &clusters[0]), Across::Bytes, panels)
}

fn check(clusters: &[Cluster], is_plotted: bool) -> Result<(), Failure> {
    if clusters.iter().any(|cluster| cluster.ranks() == 1) {
        return Err(Failure::usage("one rank sends nothing: raise --hosts or --ranks-per-host"));
    }
    if is_plotted && clusters.len() > plot::MAX_CURVES {
        let (curves, most) = (clusters.len(), plot::MAX_CURVES);
        return Err(Failure::usage(format!(
            "--hosts gives {curves} curves, and a plot holds {most}"
        )));
    }
    Ok(())
}
