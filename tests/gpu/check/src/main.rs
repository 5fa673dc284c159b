//! Checks of the GPU path. Each runs as one rank under any launcher, on real GPUs or on the test
//! double, and panics if anything is wrong. A call that fails exits with 1.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod bench;
mod costs;
mod double;
mod exchanges;
mod faults;
mod kernel;
mod library;
mod order;
mod reductions;
mod speed;
mod streams;
mod training;

use std::process::ExitCode;
use std::{env, thread};

use bench::Bench;
use halay::{ProcessSet, Result, World};

/// None, fewer than most sets have ranks, odd, and over a tile.
const LENGTHS: [usize; 4] = [0, 2, 777, 9001];

type Check = fn(&World) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("conformance", conformance),
    ("large", large),
    ("types", |world| reductions::every_type(&Bench::new(world), world)),
    ("kernel", kernel::check),
    ("streams", streams::check),
    ("edges", reductions::edges),
    ("order", order::overlapping_sets),
    ("crossed", order::crossed_styles),
    ("threads", order::brief_threads),
    ("overlap", order::independent_sets),
    ("rounds", costs::rounds),
    ("training", training::check),
    ("refusals", faults::refusals),
    ("speed", speed::measure),
    // These are for the double, or for a machine that lacks something.
    ("steady", costs::steady_step),
    ("host-time", speed::on_the_host),
    ("fusion", reductions::one_batch),
    ("sums", faults::sums),
    ("hungry", faults::hungry),
    ("greedy", faults::greedy),
    ("death", faults::death),
    ("mixed", faults::mixed),
    ("race", faults::race),
    ("cpu", library::cpu_job),
    ("open", library::open),
    ("nccl", library::nccl),
    ("header", library::header),
];

fn main() -> ExitCode {
    let names: Vec<_> = env::args().skip(1).collect();
    let find = |name: &String| CHECKS.iter().find(|(known, _)| known == name);
    let checks: Option<Vec<_>> = names.iter().map(find).collect();
    let Some(checks) = checks.filter(|checks| !checks.is_empty()) else {
        let known: Vec<_> = CHECKS.iter().map(|(name, _)| *name).collect();
        eprintln!("usage: gpu-check CHECK...\nchecks: {}", known.join(" "));
        return ExitCode::from(2);
    };
    let run = |world: World| checks.iter().try_for_each(|(_, check)| check(&world));
    match halay::init().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{:?}: {error}", error.kind());
            ExitCode::FAILURE
        }
    }
}

/// Every collective against the CPU's: on the world, and at once on two subsets that overlap.
fn conformance(world: &World) -> Result<()> {
    let size = world.size();
    let subsets: [Vec<_>; 2] = [(size / 3..size).collect(), (0..size).step_by(2).collect()];
    let mut sets = Vec::new();
    for ranks in subsets {
        sets.extend(world.process_set(ranks)?);
    }
    thread::scope(|threads| {
        let check = |set| threads.spawn(move || every_collective(world, set, &LENGTHS));
        let others = Vec::from_iter(sets.iter().map(check));
        every_collective(world, world, &LENGTHS)?;
        others.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    // A join covers the sets within its own, so they take turns.
    let bench = Bench::new(world);
    for set in sets.iter().chain([&**world]) {
        LENGTHS.into_iter().try_for_each(|length| reductions::join(&bench, set, length))?;
    }
    sets.into_iter().try_for_each(|set| set.remove())
}

/// More than the windows of the path through host memory hold at once.
fn large(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    reductions::few(&bench, world, 2_300_003)?;
    exchanges::uneven(&bench, world, 1_200_000, 0)
}

fn every_collective(world: &World, set: &ProcessSet, lengths: &[usize]) -> Result<()> {
    let bench = Bench::new(world);
    for (turn, &length) in lengths.iter().enumerate() {
        let root = turn % set.size();
        reductions::check(&bench, set, length, root)?;
        exchanges::even(&bench, set, length, root)?;
        exchanges::uneven(&bench, set, length, root)?;
    }
    set.gpu().synchronize()
}
