//! `halay bench step`.

use std::path::PathBuf;

use clap::{ArgGroup, value_parser};
use halay::{Compression, DType, Op, Reduction, World};
use serde::Serialize;

use super::collective::{Collective, Kind};
use super::memory::{self, Aligned};
use super::options::Options;
use super::pattern::Pattern;
use super::resnet;
use super::row::{Row, rounded};
use super::session::Session;
use super::sizes::{positive_bytes, readable};
use super::tensors::{self, Tensor};
use super::timing::Workload;
use crate::failure::Failure;

/// As PyTorch aligns its tensors.
const ALIGNMENT_BYTES: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay bench step -np 2 --model resnet50")]
#[command(group(ArgGroup::new("list").required(true).args(["model", "tensors", "count"])))]
pub struct Arguments {
    /// A built-in list of tensors
    #[arg(long, value_enum, ignore_case = true)]
    model: Option<Model>,

    /// Lines of `name count`, in forward order
    #[arg(long, value_name = "FILE")]
    tensors: Option<PathBuf>,

    /// N equal tensors of --size bytes
    #[arg(long, value_name = "N", requires = "size")]
    #[arg(value_parser = value_parser!(u32).range(1..=tensors::MAX_TENSORS as i64))]
    count: Option<u32>,

    /// The size of each of the --count tensors, such as 1K
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["model", "tensors"])]
    #[arg(value_parser = tensor_bytes)]
    size: Option<u64>,

    /// Send the f32 gradients as a 16-bit type
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    compress: Option<Wire>,

    #[command(flatten)]
    pub options: Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Model {
    Resnet50,
}

impl Model {
    pub fn tensors(self) -> Vec<Tensor> {
        match self {
            Model::Resnet50 => resnet::resnet50(),
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Wire {
    #[value(aliases = ["fp16", "half"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

#[derive(Serialize)]
struct StepRow<'a> {
    #[serde(flatten)]
    row: &'a Row,
    case: &'a str,
    tensors: usize,
    batches: f64,
    wire_type: &'static str,
}

pub fn run(session: &Session, arguments: &Arguments) -> Result<(), Failure> {
    let world = &session.world;
    let (case, tensors) = match (&arguments.tensors, arguments.count.zip(arguments.size)) {
        (Some(path), _) => {
            // Only rank 0 reads, so that the file may be a pipe, or on one host only.
            let mut tensors = session.on_rank_0(|| tensors::read(path))?.unwrap_or_default();
            world.broadcast_value(&mut tensors, 0)?;
            (path.file_name().unwrap_or_default().to_string_lossy(), tensors)
        }
        (_, Some((count, bytes))) => {
            let elements = usize::try_from(bytes).unwrap_or(usize::MAX) / size_of::<f32>();
            let case = format!("{count} x {}", readable(bytes as f64));
            (case.into(), tensors::equal(count as usize, elements))
        }
        _ => ("resnet50".into(), resnet::resnet50()),
    };
    let count = tensors.iter().map(|tensor| tensor.count).fold(0, usize::saturating_add);
    let bytes = (count as u64).saturating_mul(size_of::<f32>() as u64);
    session.together(memory::check_room(bytes, world.local_size(), "list smaller tensors"))?;
    let mut steps = session.together(Steps::new(world, &tensors, arguments.compress))?;
    let wire = steps.wire;

    let [above, names, units] = Row::header(Kind::Allreduce, false);
    let header = format!("{above}\n{names} {:>8} {:>8}\n{units}", "tensors", "batches");
    let sent_as = arguments.compress.map(|_| format!(" sent as {wire}")).unwrap_or_default();
    session.begin(&format!("one step of {}{sent_as}", case.escape_debug()), &header, 1)?;
    let measured = session.measure(case.to_string(), &mut steps)?;

    // These steps are all the named calls that the world has made.
    let batches = rounded(world.counters().named_batches as f64 / steps.taken as f64);
    let sum = Collective::f32_sum(Kind::Allreduce, world.size());
    let row = Row::new(&sum, count, &world.named_route(wire, Op::Sum), &measured, None);
    session.print_row(
        &format!("{} {:>8} {batches:>8.1}", row.line(), tensors.len()),
        &StepRow {
            row: &row,
            case: &case,
            tensors: tensors.len(),
            batches,
            wire_type: wire.name(),
        },
    )?;
    session.end(&[row])
}

fn tensor_bytes(text: &str) -> Result<u64, String> {
    match positive_bytes(text)? {
        ..4 => Err("expected at least 4 bytes, which hold one f32".into()),
        bytes => Ok(bytes),
    }
}

pub struct Steps<'a> {
    wire: DType,
    reduction: Reduction,
    pattern: Pattern<f32>,
    /// In the order of a backward pass.
    gradients: Vec<(&'a str, Aligned<f32>)>,
    taken: usize,
}

impl<'a> Steps<'a> {
    pub fn new(
        world: &World,
        tensors: &'a [Tensor],
        compress: Option<Wire>,
    ) -> Result<Self, Failure> {
        let sum = Reduction::new(Op::Sum);
        let (wire, reduction) = match compress {
            None => (DType::F32, sum),
            Some(Wire::F16) => (DType::F16, sum.compress(Compression::F16)),
            Some(Wire::Bf16) => (DType::BF16, sum.compress(Compression::BF16)),
        };
        let mut gradients = Vec::new();
        for Tensor { name, count } in tensors.iter().rev() {
            gradients.push((name.as_str(), Aligned::new(*count, ALIGNMENT_BYTES)?));
        }
        Ok(Steps {
            wire,
            reduction,
            pattern: Pattern::sum_as(wire, world.rank(), world.size()),
            gradients,
            taken: 0,
        })
    }
}

// Each tensor starts at its own place in the pattern, so that two cannot be swapped unnoticed.
impl Workload for Steps<'_> {
    fn max_burst(&self) -> usize {
        self.pattern.max_calls()
    }

    fn fill(&mut self) {
        for (index, (_, gradient)) in self.gradients.iter_mut().enumerate() {
            self.pattern.fill(gradient, index);
        }
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        self.taken += calls;
        for _ in 0..calls {
            let gradients = self.gradients.iter_mut();
            // The scope waits for them all.
            world.scope(|scope| {
                for (name, gradient) in gradients {
                    scope.submit(*name).allreduce(&mut gradient[..], self.reduction)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        let gradients = self.gradients.iter().enumerate();
        gradients.map(|(index, (_, data))| self.pattern.count_wrong(data, index, calls)).sum()
    }
}
