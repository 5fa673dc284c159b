//! The timing method, which the peers' benchmark programs share.
//!
//! A *burst* fills the buffers, meets the other ranks, times calls back to back, meets them again,
//! and checks every element. A *repeat* is enough bursts to fill `--repeat-ms`, and its time is the
//! slowest rank's mean per call, unless `--average` chooses another.

use std::time::Instant;

use halay::{Op, Result, World};

use super::options::{Average, Blocking, Timing};

/// The fewest calls in a repeat whose length is chosen by time.
const MIN_CALLS: u64 = 3;
/// Below this time per call, three calls are too few to estimate it.
const SHORT_CALL_SECONDS: f64 = 1e-4;
/// How many times `--repeat-ms` a repeat may take with filling and checking. Without this bound,
/// calls that cost nothing, as on one rank, would mean checking a large buffer for hours.
const MAX_WALL_FACTOR: f64 = 4.0;

/// Calls to time, and the check of what they leave.
pub trait Workload {
    /// The most calls in a row after which the result can still be checked.
    fn max_burst(&self) -> usize;
    fn fill(&mut self);
    /// Copies what was filled to where the calls work, if that is elsewhere.
    fn send_off(&mut self) -> Result<()> {
        Ok(())
    }
    /// Makes the calls, and does nothing else: this is on the clock.
    fn run(&mut self, world: &World, calls: usize) -> Result<()>;
    /// Copies the results back.
    fn fetch(&mut self, _world: &World) -> Result<()> {
        Ok(())
    }
    fn count_wrong(&self, calls: usize) -> u64;
}

pub struct Measurement {
    pub median_seconds: f64,
    pub worst_seconds: f64,
    /// Wrong elements in all bursts, on all ranks.
    pub wrong: u64,
}

pub fn measure(
    world: &World,
    timing: &Timing,
    workload: &mut dyn Workload,
    after_repeat: impl Fn(),
) -> Result<Measurement> {
    let times_barrier = timing.blocking == Some(Blocking::TimedBarrier);
    let is_alone =
        timing.fresh || times_barrier || timing.blocking == Some(Blocking::UntimedBarrier);
    let max_burst = if is_alone { 1 } else { workload.max_burst() as u64 };
    let mut bursts = Bursts { world, workload, max_burst, times_barrier, wrong: 0 };

    // One call is checked alone, since a second minimum, say, would repair a wrong first one.
    bursts.time(1)?;
    bursts.time(timing.warmup_iters)?;
    let calls = match timing.iters {
        Some(calls) => calls,
        None => bursts.calls_to_fill(f64::from(timing.repeat_ms) / 1e3)?,
    };
    let mut means = Vec::new();
    for _ in 0..timing.repeats {
        let mut mean = bursts.time(calls)? / calls as f64;
        match timing.average.unwrap_or(Average::Slowest) {
            Average::First => world.broadcast(&mut mean, 0)?,
            Average::Mean => world.allreduce(&mut mean, Op::Average)?,
            Average::Fastest => world.allreduce(&mut mean, Op::Min)?,
            Average::Slowest => world.allreduce(&mut mean, Op::Max)?,
        }
        means.push(mean);
        after_repeat();
    }
    means.sort_by(f64::total_cmp);

    let mut wrong = bursts.wrong;
    world.allreduce(&mut wrong, Op::Sum)?;
    Ok(Measurement {
        median_seconds: means[means.len() / 2],
        worst_seconds: means[means.len() - 1],
        // That sum came from the code under test.
        wrong: wrong.max(bursts.wrong),
    })
}

struct Bursts<'a> {
    world: &'a World,
    workload: &'a mut dyn Workload,
    max_burst: u64,
    times_barrier: bool,
    wrong: u64,
}

impl Bursts<'_> {
    /// The seconds that this rank spends in `calls` calls.
    fn time(&mut self, mut calls: u64) -> Result<f64> {
        let mut seconds = 0.0;
        while calls > 0 {
            let burst = calls.min(self.max_burst) as usize;
            self.workload.fill();
            self.workload.send_off()?;
            self.world.barrier()?;
            let start = Instant::now();
            self.workload.run(self.world, burst)?;
            let took = start.elapsed();
            // Checking must not take a core from a rank that is still on the clock.
            self.world.barrier()?;
            seconds += if self.times_barrier { start.elapsed() } else { took }.as_secs_f64();
            self.workload.fetch(self.world)?;
            self.wrong += self.workload.count_wrong(burst);
            calls -= burst as u64;
        }
        // A coarse clock may not have moved, and rates divide by this.
        Ok(seconds.max(1e-9))
    }

    /// The calls that take about `seconds`, in equal bursts. The same on every rank.
    fn calls_to_fill(&mut self, seconds: f64) -> Result<u64> {
        let mut per_call = self.estimate(MIN_CALLS)?;
        if per_call[0] < SHORT_CALL_SECONDS && self.max_burst > MIN_CALLS {
            per_call = self.estimate(self.max_burst)?;
        }
        let [timed, wall] = per_call;
        let wanted = ((seconds / timed.max(wall / MAX_WALL_FACTOR)) as u64).max(MIN_CALLS);
        let whole_bursts = wanted - wanted % wanted.min(self.max_burst);
        Ok(whole_bursts.max(MIN_CALLS))
    }

    /// The slowest rank's seconds per call: on the clock, and with filling and checking.
    fn estimate(&mut self, calls: u64) -> Result<[f64; 2]> {
        let start = Instant::now();
        let mut seconds = [self.time(calls)?, start.elapsed().as_secs_f64()];
        self.world.allreduce(&mut seconds, Op::Max)?;
        Ok(seconds.map(|total| total / calls as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records its bursts, and finds one wrong element in each.
    struct Faulty(Vec<usize>);

    impl Workload for Faulty {
        fn max_burst(&self) -> usize {
            4
        }

        fn fill(&mut self) {}

        fn run(&mut self, _: &World, calls: usize) -> Result<()> {
            self.0.push(calls);
            Ok(())
        }

        fn count_wrong(&self, _: usize) -> u64 {
            1
        }
    }

    #[test]
    fn calls_are_cut_into_bursts_and_every_burst_is_checked() {
        let world = halay::Builder::new().rank(0, 1).init().unwrap();
        for (fresh, blocking, expected) in [
            (false, None, vec![1, 2, 4, 1, 4, 1]),
            (true, None, vec![1; 13]),
            (false, Some(Blocking::TimedBarrier), vec![1; 13]),
        ] {
            let timing = Timing {
                iters: Some(5),
                warmup_iters: 2,
                repeats: 2,
                fresh,
                blocking,
                ..Timing::default()
            };
            let mut workload = Faulty(Vec::new());
            let measurement = measure(&world, &timing, &mut workload, || ()).unwrap();
            assert_eq!(workload.0, expected);
            assert_eq!(measurement.wrong, expected.len() as u64);
        }
    }
}
