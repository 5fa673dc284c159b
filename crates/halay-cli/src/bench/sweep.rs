//! Measures collectives over a range of sizes.

use std::path::PathBuf;
use std::sync::Arc;

use halay::gpu::cudarc::driver::CudaStream;
use halay::{DType, Op, World};

use super::collective::{Collective, Kind, Placement};
use super::gpu::{self, OnGpu};
use super::nccl_tests::{self, InertFlags};
use super::options::{Blocking, Options};
use super::row::Row;
use super::session::Session;
use super::sizes::{Sizes, readable};
use super::timing::Workload;
use super::types::Operands;
use super::{help, memory, plot};
use crate::failure::Failure;

const EXAMPLE: &str = "Example:\n  halay bench allreduce -np 2 -b 8 -e 64M -f 2";

#[derive(clap::Subcommand)]
pub enum Sweep {
    /// Allreduce over a range of sizes, with the flags and columns of nccl-tests
    #[command(aliases = ["all_reduce", "all-reduce"])]
    Allreduce(Arguments),
    /// The root's buffer to every rank
    Broadcast(Arguments),
    /// Every rank's piece to every rank
    #[command(aliases = ["all_gather", "all-gather"])]
    Allgather(Arguments),
    /// A different piece from every rank to every rank
    #[command(aliases = ["all_to_all", "all-to-all"])]
    Alltoall(Arguments),
    /// A reduction of which each rank gets one piece
    #[command(aliases = ["reduce_scatter", "reducescatter"])]
    ReduceScatter(Arguments),
    /// A reduction that only the root gets
    Reduce(Arguments),
    /// Every rank's piece to the root
    Gather(Arguments),
    /// A piece from the root to each rank
    Scatter(Arguments),
    /// A ring: each rank sends to the next while it receives from the one before
    #[command(aliases = ["send_recv", "send-receive"])]
    Sendrecv(Arguments),
    /// A barrier, which has no size
    Barrier(Options),
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
#[command(after_long_help = [nccl_tests::HELP, help::SWEEP, help::KEYS, help::TUNING, EXAMPLE].join("\n\n"))]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    #[command(flatten, next_help_heading = "Sweep")]
    operands: Operands,

    /// Where the buffers are. With cuda, each rank takes the GPU of its place on its host
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    device: Device,

    /// Take an allreduce's buffers from `alloc`, which ranks on one host reduce with no copy
    #[arg(long, conflicts_with = "device")]
    shared_buffer: bool,

    /// Skip an allreduce's out-of-place pass
    #[arg(long)]
    in_place_only: bool,

    /// Draw bandwidth and time against size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    /// Run the whole sweep this many times, or with 0 until it fails
    #[arg(short = 'N', long, alias = "run_cycles", value_name = "N", default_value_t = 1)]
    run_cycles: u64,

    #[command(flatten)]
    sizes: Sizes,

    #[command(flatten)]
    _inert: InertFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

impl Sweep {
    pub fn options(&self) -> &Options {
        self.parts().map_or_else(|options| options, |(_, arguments)| &arguments.options)
    }

    pub fn run(&self, session: &Session) -> Result<(), Failure> {
        match self.parts() {
            Ok((kind, arguments)) => sweep(session, kind, arguments),
            Err(options) => barrier(session, options),
        }
    }

    /// The error holds all that a barrier has.
    fn parts(&self) -> Result<(Kind, &Arguments), &Options> {
        Ok(match self {
            Sweep::Allreduce(arguments) => (Kind::Allreduce, arguments),
            Sweep::Broadcast(arguments) => (Kind::Broadcast, arguments),
            Sweep::Allgather(arguments) => (Kind::Allgather, arguments),
            Sweep::Alltoall(arguments) => (Kind::Alltoall, arguments),
            Sweep::ReduceScatter(arguments) => (Kind::ReduceScatter, arguments),
            Sweep::Reduce(arguments) => (Kind::Reduce, arguments),
            Sweep::Gather(arguments) => (Kind::Gather, arguments),
            Sweep::Scatter(arguments) => (Kind::Scatter, arguments),
            Sweep::Sendrecv(arguments) => (Kind::Sendrecv, arguments),
            Sweep::Barrier(options) => return Err(options),
        })
    }
}

fn sweep(session: &Session, kind: Kind, arguments: &Arguments) -> Result<(), Failure> {
    let world = &session.world;
    let two_passes = kind == Kind::Allreduce && !arguments.in_place_only;
    session.together(check(kind, arguments))?;
    let mut collectives = session.together(arguments.operands.collectives(kind, world.size()))?;
    collectives.iter_mut().for_each(|collective| collective.is_shared = arguments.shared_buffer);
    let sizes = session.together(checked_sizes(world, arguments, &collectives, two_passes))?;
    if let Some(path) = &arguments.plot {
        session.on_rank_0(|| plot::check(path, collectives.len()))?;
    }
    let stream = (arguments.device == Device::Cuda).then(|| gpu::open(world));
    let stream = session.together(stream.transpose().map_err(Failure::from))?;
    stream.iter().try_for_each(|stream| gpu::choose_path(world, stream))?;
    let title = format!("{}{}", kind.name(), if stream.is_some() { " on GPUs" } else { "" });

    let measurements = collectives.len() * sizes.len() * (1 + usize::from(two_passes));
    let cycles = if arguments.run_cycles == 0 { u64::MAX } else { arguments.run_cycles };
    for _ in 0..cycles {
        session.begin(&title, &Row::header(kind, two_passes).join("\n"), measurements)?;
        let mut rows = Vec::new();
        for collective in &collectives {
            for &size in &sizes {
                let count = collective.count(size);
                rows.push(measure(session, collective, count, two_passes, stream.as_ref())?);
            }
        }
        if let Some(path) = &arguments.plot {
            session.on_rank_0(|| plot::write(path, kind.name(), &rows))?;
        }
        session.end(&rows)?;
    }
    Ok(())
}

fn check(kind: Kind, arguments: &Arguments) -> Result<(), Failure> {
    let waits = arguments.options.timing.blocking == Some(Blocking::Wait);
    if arguments.shared_buffer && kind != Kind::Allreduce {
        Err(Failure::usage("only an allreduce takes --shared-buffer"))
    } else if waits && arguments.device == Device::Cuda {
        Err(Failure::usage("on GPUs a wait after each call comes with a barrier: use -z 3, not 2"))
    } else {
        Ok(())
    }
}

fn barrier(session: &Session, options: &Options) -> Result<(), Failure> {
    let refusal = Failure::usage("a barrier moves no data, so leave out --min-busbw");
    session.together(if options.min_busbw.is_some() { Err(refusal) } else { Ok(()) })?;
    session.begin("barrier", &Row::header(Kind::Barrier, false).join("\n"), 1)?;
    let collective = Collective::f32_sum(Kind::Barrier, session.world.size());
    session.end(&[measure(session, &collective, 0, false, None)?])
}

/// Measures one size, on the GPU of `stream` if there is one, and prints its row.
fn measure(
    session: &Session,
    collective: &Collective,
    count: usize,
    two_passes: bool,
    stream: Option<&Arc<CudaStream>>,
) -> Result<Row, Failure> {
    let world = &session.world;
    let pass = |placement| -> Result<_, Failure> {
        let place = |host| -> Result<Box<dyn Workload>, Failure> {
            match stream {
                Some(stream) => Ok(Box::new(OnGpu::new(stream, collective, count, host)?)),
                None => Ok(host),
            }
        };
        let mut workload =
            session.together(collective.workload(world, count, placement).and_then(place))?;
        let label = format!("{} {}", readable(collective.bytes(count) as f64), collective.label());
        Ok(session.measure(label, workload.as_mut())?)
    };
    let out_of_place = two_passes.then(|| pass(Placement::OutOfPlace)).transpose()?;
    let shared_before = world.counters().shared_bytes;
    let measured = pass(collective.kind.placement())?;
    let route = match stream {
        None => world.route(collective.dtype, collective.op, count),
        Some(_) if collective.kind.reduces() => world.gpu().route(collective.dtype, collective.op),
        // Elements that are only moved go as bytes.
        Some(_) => world.gpu().route(DType::U8, Op::Sum),
    };
    let mut row = Row::new(collective, count, &route, &measured, out_of_place.as_ref());
    row.note_sharing(world.counters().shared_bytes - shared_before);
    row.note_quantisation(world, collective, row.bytes / collective.dtype.size());
    row.device = stream.map_or("cpu", |_| "cuda");
    session.print_row(&row.line(), &row)?;
    Ok(row)
}

fn checked_sizes(
    world: &World,
    arguments: &Arguments,
    collectives: &[Collective],
    two_passes: bool,
) -> Result<Vec<u64>, Failure> {
    let sizes = arguments.sizes.list()?;
    let (least, most) =
        sizes.iter().fold((u64::MAX, 0), |(a, b), &size| (size.min(a), size.max(b)));
    let mut footprint = 0.0;
    for collective @ Collective { kind, dtype, .. } in collectives {
        if least < dtype.size() as u64 && !kind.has_pieces() {
            return Err(Failure::usage(format!(
                "a size of {least} B holds no {dtype}: the least is {} B",
                dtype.size()
            )));
        }
        let placement = if two_passes { Placement::OutOfPlace } else { kind.placement() };
        footprint = collective.footprint(placement, world.local_size());
    }
    let advice = match two_passes {
        true => "measure smaller sizes, or halve the need with --in-place-only",
        false => "measure smaller sizes",
    };
    memory::check_room((most as f64 * footprint) as u64, world.local_size(), advice)?;
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_check_notices_a_call_that_was_not_made() {
        use Kind::*;
        halay::testing::run(3, |world| {
            for kind in
                [Broadcast, Allgather, Alltoall, ReduceScatter, Reduce, Gather, Scatter, Sendrecv]
            {
                let collective = Collective { root: 1, ..Collective::f32_sum(kind, 3) };
                let mut workload = collective.workload(world, 61, kind.placement()).unwrap();
                let is_root = world.rank() == 1;
                let pieces = match kind {
                    Broadcast => u64::from(!is_root),
                    Reduce => u64::from(is_root),
                    Gather => 3 * u64::from(is_root),
                    Allgather => 2,
                    Alltoall => 3,
                    _ => 1,
                };
                for _burst in 0..2 {
                    workload.fill();
                    assert_eq!(workload.count_wrong(1), 61 * pieces, "{}", kind.name());
                    workload.run(world, 1).unwrap();
                    assert_eq!(workload.count_wrong(1), 0, "{}", kind.name());
                }
            }
        });
    }
}
