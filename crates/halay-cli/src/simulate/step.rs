//! `halay simulate step`.

use std::path::PathBuf;

use clap::ArgGroup;
use serde::Serialize;

use super::options::{Options, between};
use super::report::{Printer, Row, title};
use crate::bench::plot::{self, Across, Curve, Panel};
use crate::bench::row::rounded;
use crate::bench::{Model, tensors};
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    halay simulate step --model resnet50 --compute-ms 150 --hosts 1,4,16,64 --ranks-per-host 8")]
#[command(group(ArgGroup::new("list").required(true).args(["model", "tensors"])))]
pub struct Arguments {
    /// A built-in list of tensors
    #[arg(long, value_enum, ignore_case = true)]
    model: Option<Model>,

    /// Lines of `name count`, in forward order
    #[arg(long, value_name = "FILE")]
    tensors: Option<PathBuf>,

    /// Milliseconds that the forward and backward passes take on one rank by itself
    #[arg(long, value_name = "MS", value_parser = between(0.0..=1e7))]
    compute_ms: f64,

    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct Scaling {
    tensors: usize,
    compute_us: f64,
    efficiency: f64,
    batches: usize,
    control_messages: usize,
    control_bytes: usize,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (options, compute_us) = (&arguments.options, arguments.compute_ms * 1e3);
    let (settings, clusters) = (options.settings()?, options.clusters()?);
    let tensors = match &arguments.tensors {
        Some(path) => tensors::read(path)?,
        None => arguments.model.map(Model::tensors).unwrap_or_default(),
    };
    let tensors = Vec::from_iter(tensors.iter().map(|tensor| (&tensor.name[..], tensor.count)));
    let bytes = tensors.iter().map(|&(_, count)| (count * size_of::<f32>()) as u64).sum();

    let what = format!("step of {} tensors and {} ms", tensors.len(), arguments.compute_ms);
    let printer = Printer { json: options.json };
    let heads = [" efficiency batches    control", "        (%)         (messages)"];
    printer.begin(&what, &clusters[0], heads)?;
    let curve = || Curve { name: "simulated".into(), points: Vec::new() };
    let (mut efficiencies, mut times) = (curve(), curve());
    for cluster in &clusters {
        let step = options.simulator(*cluster, &settings)?.step(&tensors, compute_us)?;
        let (row, time_us) = (Row::new(cluster, bytes, &step.whole), step.whole.time_us);
        let efficiency = if time_us > 0.0 { compute_us / time_us } else { 1.0 };
        let scaling = Scaling {
            tensors: tensors.len(),
            compute_us,
            efficiency: rounded(efficiency),
            batches: step.batches,
            control_messages: step.control_messages,
            control_bytes: step.control_bytes,
        };
        let percent = 100.0 * efficiency;
        let columns = format!(" {percent:>10.1} {:>7} {:>10}", step.batches, step.control_messages);
        printer.row(&row, &scaling, &columns)?;
        efficiencies.points.push((row.ranks as f64, percent));
        times.points.push((row.ranks as f64, row.time_us / 1e3));
    }

    let Some(path) = &options.plot else { return Ok(()) };
    let panels = [
        Panel::linear("scaling efficiency (%)", vec![efficiencies]),
        Panel::linear("time of a step (ms)", vec![times]),
    ];
    plot::write_panels(path, &title(&what, &clusters[0]), Across::Ranks, panels)
}
