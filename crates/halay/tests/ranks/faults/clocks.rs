//! A rank that is dead, paused, frozen or only busy.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use super::{count, on_all_jobs, report};
use crate::job::{Job, Rank, as_rank, assert_says, await_release};

const BYTES: usize = 1 << 20;

/// Reduces until rank 1 is released. If a call fails, it says what share of a core that call took.
fn reduce_until_released() {
    static IS_RELEASED: AtomicBool = AtomicBool::new(false);
    thread::spawn(|| {
        await_release();
        IS_RELEASED.store(true, Ordering::Relaxed);
    });
    let world = halay::init().unwrap();
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    for step in 0.. {
        let (start, used_before) = (Instant::now(), used());
        let mut stops = u8::from(IS_RELEASED.load(Ordering::Relaxed));
        match count(&world, BYTES).and_then(|()| world.allreduce(&mut stops, halay::Op::Max)) {
            Ok(()) if stops == 1 => return eprintln!("finished"),
            Ok(()) if step == 1 => eprintln!("running"),
            Ok(()) => {}
            Err(error) => {
                let share = (used() - used_before).div_duration_f64(start.elapsed());
                eprintln!("the wait was {}", if share < 0.05 { "idle" } else { "busy" });
                return report(error);
            }
        }
    }
}

fn running(job: &Job) -> Vec<Rank> {
    let mut ranks = job.start();
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("running"));
    ranks
}

#[test]
fn a_pause_of_three_seconds_in_mid_allreduce_is_survived() {
    as_rank(reduce_until_released);
    // The pause is long enough for an inquiry to begin.
    on_all_jobs(3, |index, job| {
        let (mut ranks, paused) =
            (running(&job.set("HALAY_PEER_TIMEOUT", 5.5)), [0, 2, 2, 0][index]);
        ranks[paused].signal(Signal::STOP);
        thread::sleep(Duration::from_secs(3));
        ranks[paused].signal(Signal::CONT);
        ranks[1].release();
        ranks.into_iter().for_each(|rank| assert_says(rank.succeed(), "finished"));
    });
}

#[test]
fn a_rank_stopped_for_good_is_frozen_to_all_and_to_itself() {
    as_rank(reduce_until_released);
    on_all_jobs(3, |index, job| {
        let (mut ranks, frozen) = (running(&job.set("HALAY_PEER_TIMEOUT", 3)), [0, 2, 2, 0][index]);
        let victim = ranks.remove(frozen);
        victim.signal(Signal::STOP);
        let verdict = format!("failed PeerLost Some(Frozen) Some({frozen}) None");
        for output in ranks.into_iter().map(Rank::succeed) {
            assert_says(&output, &verdict);
            assert_says(&output, "the wait was idle");
        }
        victim.signal(Signal::CONT);
        assert_says(victim.succeed(), &verdict);
    });
}

#[test]
fn a_killed_rank_has_died() {
    as_rank(reduce_until_released);
    on_all_jobs(2, |_, job| {
        let mut ranks = running(&job);
        drop(ranks.pop());
        assert_says(ranks.remove(0).succeed(), "failed PeerLost Some(Died) Some(1) None");
    });
}

#[test]
fn a_rank_that_is_busy_for_longer_than_the_peer_timeout_is_reported_and_waited_for() {
    as_rank(|| {
        let world = halay::init().unwrap();
        // It is late once with no link open, and once with its links full.
        for _ in 0..2 {
            if world.rank() == 1 {
                await_release();
            }
            count(&world, 16 << 20).unwrap();
        }
    });
    on_all_jobs(3, |_, job| {
        let mut ranks = job.set("HALAY_PEER_TIMEOUT", 1.5).set("HALAY_STALL_WARN", 3).start();
        for _ in 0..2 {
            assert_says(ranks[0].await_line("has waited"), "for rank");
            ranks[1].release();
        }
        ranks.into_iter().for_each(|rank| _ = rank.succeed());
    });
}

#[test]
fn a_rank_that_freezes_during_start_up_is_named() {
    as_rank(|| halay::init().map_or_else(report, drop));
    for frozen in [0, 1] {
        let job = Job::new(3).set("HALAY_PEER_TIMEOUT", 2).set("HALAY_START_TIMEOUT", 0);
        let (mut coordinator, twins) = (job.start_rank(0), [job.start_rank(1), job.start_rank(1)]);
        // So one of the twins has its seat.
        coordinator.await_line("is taken");
        if frozen == 0 {
            coordinator.signal(Signal::STOP);
            assert_says(
                twins.map(Rank::succeed).concat(),
                "Some(0) None: rank 1 heard nothing from rank 0",
            );
        } else {
            twins.iter().for_each(|twin| twin.signal(Signal::STOP));
            for rank in [job.start_rank(2), coordinator] {
                assert_says(
                    rank.succeed(),
                    "failed Start None Some(1) None: rank 0 heard nothing from",
                );
            }
        }
    }
}
