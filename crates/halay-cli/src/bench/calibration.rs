//! Measures the cost model's constants between rank 0 and a rank across the slowest kind of link.
//!
//! The model gives one exchange `latency + message + bytes / bandwidth`. A stream of small messages
//! hides the latency, and a large allreduce shows the bandwidth.

use std::ops::RangeInclusive;

use halay::{DType, Op, ProcessSet, World};
use halay_core::settings::{Settings, Tuning};
use halay_schedule::{CostModel, Fabric};

use super::memory::{Aligned, PAGE_BYTES};
use super::options::Timing;
use super::session::Session;
use super::timing::{self, Workload};
use crate::failure::Failure;

const SMALL_BYTES: usize = 8;
const LARGE_BYTES: usize = 16 << 20;
/// Long enough that a stream's one latency is lost in it.
const BURST: usize = 1000;
/// The share of an exchange that is left to latency, however costly messages seem.
const LEAST_LATENCY: f64 = 0.1;

/// The step and fusion sizes are the built-in ones.
pub fn measure(session: &Session, timing: &Timing) -> Result<Tuning, Failure> {
    let world = &session.world;
    let (fabric, partner) = slowest_link(world);
    let pair = world.process_set([0, partner])?;
    let microseconds = |bytes: usize, one_way| -> Result<f64, Failure> {
        let data = session.together(Aligned::new(bytes / size_of::<f32>(), PAGE_BYTES))?;
        let timing = Timing { iters: None, fresh: false, average: None, blocking: None, ..*timing };
        let mut probe = Probe { pair: pair.as_ref(), data, one_way };
        Ok(timing::measure(world, &timing, &mut probe, || ())?.median_seconds * 1e6)
    };
    let exchange_us = microseconds(SMALL_BYTES, false)?;
    // In a stream, each rank does one half of the work of an exchange.
    let message_us =
        (2.0 * microseconds(SMALL_BYTES, true)?).min((1.0 - LEAST_LATENCY) * exchange_us);
    let large_us = microseconds(LARGE_BYTES, false)?;
    let bytes_us = (large_us - 2.0 * exchange_us).max(large_us / 2.0);
    Ok(Tuning {
        fabric: fabric.kind(),
        latency_us: tidy(exchange_us - message_us, Tuning::MICROSECONDS),
        message_us: tidy(message_us, Tuning::MICROSECONDS),
        gbytes_s: tidy(LARGE_BYTES as f64 / bytes_us / 1e3, Tuning::GBYTES_S),
        step_bytes: CostModel::new(2, fabric, 1.0).step_bytes() as u64,
        fusion_bytes: Settings::parse([])?.fusion_bytes,
    })
}

/// Its kind, and the rank at its far end from rank 0.
fn slowest_link(world: &World) -> (Fabric, usize) {
    let last = world.size() - 1;
    match (1..=last).find(|&rank| world.host_of(rank) != world.host_of(0)) {
        Some(remote) => (Fabric::Network { hosts: 2 }, remote),
        None if world.route(DType::F32, Op::Sum, 1).transport() == "shm" => {
            (Fabric::SharedMemory, last)
        }
        None => (Fabric::Loopback, last),
    }
}

/// Three significant digits, within what a file may hold.
fn tidy(number: f64, range: RangeInclusive<f64>) -> f64 {
    format!("{number:.2e}").parse().unwrap_or(number).clamp(*range.start(), *range.end())
}

/// Sums or sends zeros, which never overflow.
struct Probe<'a> {
    /// `None` on the ranks that only wait.
    pair: Option<&'a ProcessSet>,
    data: Aligned<f32>,
    one_way: bool,
}

impl Workload for Probe<'_> {
    fn max_burst(&self) -> usize {
        BURST
    }

    fn fill(&mut self) {}

    fn run(&mut self, _: &World, calls: usize) -> halay::Result<()> {
        let (Some(pair), data) = (self.pair, &mut self.data[..]) else { return Ok(()) };
        (0..calls).try_for_each(|_| match (self.one_way, pair.rank()) {
            (false, _) => pair.allreduce(data, Op::Sum),
            (true, 0) => pair.send(data, 1),
            (true, _) => pair.receive(data, 0),
        })
    }

    /// The trials that follow check their results.
    fn count_wrong(&self, _: usize) -> u64 {
        0
    }
}
