//! `halay bench step`.

mod allreduce;
mod arguments;
mod backward;
mod push_pull;

pub use allreduce::Steps;
pub use arguments::Arguments;
use arguments::{Update, Waiting};
use backward::{Backward, Overlap, Training};
use clap::ValueEnum;
use halay::{DType, Op};
use halay_ps::Mode;
use push_pull::PushPull;
use serde::Serialize;

use super::collective::{Collective, Kind};
use super::row::{Row, rounded};
use super::session::Session;
use super::sizes::readable;
use super::tensors::{self, Tensor};
use super::timing::Measurement;
use super::types::WireType;
use super::{Model, memory};
use crate::failure::Failure;

/// As PyTorch aligns its tensors.
const ALIGNMENT_BYTES: usize = 64;

#[derive(Serialize)]
struct StepRow<'a> {
    #[serde(flatten)]
    row: Row,
    case: &'a str,
    tensors: usize,
    wire_type: &'static str,
    #[serde(flatten)]
    way: Way,
    #[serde(flatten)]
    overlap: Option<Overlap>,
}

#[derive(Serialize)]
#[serde(tag = "update", rename_all = "kebab-case")]
enum Way {
    Allreduce {
        batches: f64,
    },
    ParameterServer {
        workers: usize,
        servers: usize,
        mode: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        staleness: Option<u32>,
    },
}

/// One model, on one rank.
struct Case<'a> {
    session: &'a Session<'a>,
    arguments: &'a Arguments,
    name: String,
    tensors: Vec<Tensor>,
    count: usize,
}

pub fn run(session: &Session, arguments: &Arguments) -> Result<(), Failure> {
    let (name, tensors) = list(session, arguments)?;
    let count = tensors.iter().map(|tensor| tensor.count).fold(0, usize::saturating_add);
    let case = Case { session, arguments, name, tensors, count };
    let result = match arguments.update {
        Update::Allreduce => case.allreduce(),
        Update::ParameterServer => case.push_pull(),
    }?;
    let last = match result.way {
        Way::Allreduce { batches } => format!("{batches:.1}"),
        Way::ParameterServer { workers, .. } => workers.to_string(),
    };
    session
        .print_row(&format!("{} {:>8} {last:>8}", result.row.line(), result.tensors), &result)?;
    result.overlap.iter().try_for_each(|overlap| session.comment(&overlap.lines()))?;
    session.end(&[result.row])
}

/// The case's name, and its tensors.
fn list(session: &Session, arguments: &Arguments) -> Result<(String, Vec<Tensor>), Failure> {
    Ok(match (&arguments.tensors, arguments.count.zip(arguments.size)) {
        (Some(path), _) => {
            // Only rank 0 reads, so that the file may be a pipe, or on one host only.
            let mut tensors = session.on_rank_0(|| tensors::read(path))?.unwrap_or_default();
            session.world.broadcast_value(&mut tensors, 0)?;
            (path.file_name().unwrap_or_default().to_string_lossy().into(), tensors)
        }
        (_, Some((count, bytes))) => {
            let elements = usize::try_from(bytes).unwrap_or(usize::MAX) / size_of::<f32>();
            let name = format!("{count} x {}", readable(bytes as f64));
            (name, tensors::equal(count as usize, elements))
        }
        _ => {
            let model = arguments.model.unwrap_or(Model::Resnet50);
            let name = model.to_possible_value().unwrap_or_default();
            (name.get_name().into(), model.tensors())
        }
    })
}

impl Case<'_> {
    fn allreduce(&self) -> Result<StepRow<'_>, Failure> {
        let (world, compress) = (&self.session.world, self.arguments.compress);
        self.check_room(1)?;
        let steps = Steps::new(world, &self.tensors, compress, self.arguments.shared_buffer);
        let mut steps = self.session.together(steps)?;
        let sent_as = compress.map(|wire| format!(" sent as {}", wire.name())).unwrap_or_default();
        let measured = self.measure(&mut steps, &sent_as, "batches")?;
        // These steps are all the named calls that the world has made.
        let batches = rounded(world.counters().named_batches as f64 / steps.taken as f64);
        let mut result = self.row(measured, Way::Allreduce { batches });
        result.row.note_sharing(world.counters().shared_bytes);
        Ok(result)
    }

    fn push_pull(&self) -> Result<StepRow<'_>, Failure> {
        let (world, &Arguments { servers, staleness, .. }) = (&self.session.world, self.arguments);
        let (mode, name) = match (staleness, self.arguments.mode) {
            (Some(bound), _) => (Mode::Bounded(bound), "asynchronous"),
            (_, Some(Waiting::Asynchronous)) => (Mode::Asynchronous, "asynchronous"),
            _ => (Mode::Synchronous, "synchronous"),
        };
        // Gradients, values, and a shard.
        self.check_room(3)?;
        let buffers = self.session.together(PushPull::allocate(&self.tensors))?;
        let mut steps = match PushPull::start(world, buffers, servers, mode) {
            // Every rank has the same refusal.
            Err(failure) if failure.status == 2 => self.session.together(Err(failure)),
            started => started,
        }?;
        let workers = steps.workers();
        let servers = if workers < world.size() { world.size() - workers } else { workers };
        let how = format!(" with {servers} of the ranks serving, {mode}");
        let measured = self.measure(&mut steps, &how, "workers")?;
        steps.finish()?;
        let way = Way::ParameterServer { workers, servers, mode: name, staleness };
        let result = self.row(measured, way);
        Ok(StepRow { row: result.row.pushed_and_pulled(), ..result })
    }

    fn check_room(&self, copies: u64) -> Result<(), Failure> {
        let bytes = (self.count as u64).saturating_mul(copies * size_of::<f32>() as u64);
        let local_ranks = self.session.world.local_size();
        self.session.together(memory::check_room(bytes, local_ranks, "list smaller tensors"))
    }

    /// Prints the header, and times steps with no compute, and then with it if there is any.
    fn measure(
        &self,
        steps: &mut impl Training,
        how: &str,
        last_column: &str,
    ) -> Result<(Measurement, Option<Overlap>), Failure> {
        let (session, compute) = (self.session, self.arguments.compute_ms);
        let [above, names, units] = Row::header(Kind::Allreduce, false);
        let header = format!("{above}\n{names} {:>8} {last_column:>8}\n{units}", "tensors");
        let title = format!("one step of {}{how}", self.name.escape_debug());
        session.begin(&title, &header, 1 + usize::from(compute.is_some()))?;
        let alone = session.measure(self.name.clone(), steps)?;
        let Some(compute) = compute else { return Ok((alone, None)) };
        steps.set_backward(Backward::new(&self.tensors, compute));
        let step = session.measure(format!("{}, with compute", self.name), steps)?;
        let overlap =
            Overlap::new(compute.as_secs_f64(), alone.median_seconds, step.median_seconds);
        Ok((Measurement { wrong: alone.wrong + step.wrong, ..step }, Some(overlap)))
    }

    fn row(&self, measured: (Measurement, Option<Overlap>), way: Way) -> StepRow<'_> {
        let (world, compress) = (&self.session.world, self.arguments.compress);
        let sum = Collective { compress, ..Collective::f32_sum(Kind::Allreduce, world.size()) };
        let route = world.named_route(sum.reduction().wire_type(DType::F32), Op::Sum);
        let mut row = Row::new(&sum, self.count, &route, &measured.0, None);
        let longest = self.tensors.iter().map(|tensor| tensor.count).max();
        row.note_quantisation(world, &sum, longest.unwrap_or(0));
        StepRow {
            row,
            case: &self.name,
            tensors: self.tensors.len(),
            wire_type: compress.map_or("f32", WireType::name),
            way,
            overlap: measured.1,
        }
    }
}
