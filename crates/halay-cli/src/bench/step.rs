//! `halay bench step`.

use std::path::PathBuf;

use halay::{DType, Op, World};
use serde::Serialize;

use super::allreduce::Allreduce;
use super::memory::{self, Aligned};
use super::options::Options;
use super::pattern::Pattern;
use super::resnet;
use super::row::{Row, rounded};
use super::session::Session;
use super::sweep::Collective;
use super::tensors::{self, Tensor};
use super::timing::Workload;
use crate::failure::Failure;

/// As PyTorch aligns its tensors.
const ALIGNMENT_BYTES: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay bench step -np 2 --model resnet50")]
pub struct Arguments {
    /// A built-in list of tensors
    #[arg(long, value_enum, ignore_case = true, required_unless_present = "tensors")]
    model: Option<Model>,

    /// Lines of `name count`, in forward order
    #[arg(long, value_name = "FILE", conflicts_with = "model")]
    tensors: Option<PathBuf>,

    #[command(flatten)]
    pub options: Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Model {
    Resnet50,
}

#[derive(Serialize)]
struct StepRow<'a> {
    #[serde(flatten)]
    row: &'a Row,
    case: &'a str,
    tensors: usize,
    batches: f64,
}

pub fn run(session: &Session, arguments: &Arguments) -> Result<(), Failure> {
    let world = &session.world;
    let (case, tensors) = match &arguments.tensors {
        Some(path) => {
            let tensors = share(world, session.on_rank_0(|| tensors::read(path))?)?;
            (path.file_name().unwrap_or_default().to_string_lossy(), tensors)
        }
        None => ("resnet50".into(), resnet::resnet50()),
    };
    let count = tensors.iter().map(|tensor| tensor.count).fold(0, usize::saturating_add);
    let bytes = (count as u64).saturating_mul(size_of::<f32>() as u64);
    session.together(memory::check_room(bytes, world.local_size(), "list smaller tensors"))?;
    let mut steps = session.together(Steps::new(world, &tensors))?;

    let [above, names, units] = Row::header(false);
    let header = format!("{above}\n{names} {:>8} {:>8}\n{units}", "tensors", "batches");
    session.begin(&format!("one step of {}", case.escape_debug()), &header, 1)?;
    let measured = session.measure(case.to_string(), &mut steps)?;

    // These steps are all the named calls that the world has made.
    let batches = rounded(world.counters().named_batches as f64 / steps.taken as f64);
    let subject = Allreduce { dtype: DType::F32, op: Op::Sum }.subject(world.size());
    let row = Row::new(&subject, count, &world.named_route(DType::F32, Op::Sum), &measured, None);
    session.print_row(
        &format!("{} {:>8} {batches:>8.1}", row.line(), tensors.len()),
        &StepRow { row: &row, case: &case, tensors: tensors.len(), batches },
    )?;
    session.end(&[row])
}

/// Gives every rank the list that rank 0 read, so that the file may be a pipe, or on one host only.
fn share(world: &World, tensors: Option<Vec<Tensor>>) -> Result<Vec<Tensor>, Failure> {
    let mut bytes = serde_json::to_vec(&tensors).map_err(Failure::failed)?;
    let mut length = bytes.len() as u64;
    world.broadcast(&mut length, 0)?;
    bytes.resize(length as usize, 0);
    world.broadcast(&mut bytes, 0)?;
    serde_json::from_slice(&bytes)
        .map_err(|cause| Failure::failed(format!("the tensor list arrived damaged: {cause}")))
}

struct Steps<'a> {
    pattern: Pattern<f32>,
    /// In the order of a backward pass.
    gradients: Vec<(&'a str, Aligned<f32>)>,
    taken: usize,
}

impl<'a> Steps<'a> {
    fn new(world: &World, tensors: &'a [Tensor]) -> Result<Self, Failure> {
        let mut gradients = Vec::new();
        for Tensor { name, count } in tensors.iter().rev() {
            gradients.push((name.as_str(), Aligned::new(*count, ALIGNMENT_BYTES)?));
        }
        Ok(Steps {
            pattern: Pattern::new(Op::Sum, world.rank(), world.size()),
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
                    scope.submit(*name).allreduce(&mut gradient[..], Op::Sum)?;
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
