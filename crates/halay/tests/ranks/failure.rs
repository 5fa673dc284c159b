//! Whatever happens to one rank, the others get an error that names it.

use std::time::{Duration, Instant};
use std::{panic, process, thread};

use halay::{Error, ErrorKind, Op, World};
use rustix::process::Signal;

use crate::job::{Job, Rank, TRANSPORTS, as_rank, assert_says, await_release, given};

const STYLES: [&str; 2] = ["ordered", "named"];

fn reduce(world: &World, data: &mut [f32]) -> Result<(), Error> {
    match given("STYLE").as_str() {
        "ordered" => world.allreduce(data, Op::Max),
        _ => world.scope(|scope| Ok(scope.submit("w").allreduce(data, Op::Max).map(drop)?)),
    }
}

fn report(error: Error) {
    eprintln!("failed {:?} {:?}: {error}", error.kind(), error.rank());
}

/// Reduces large buffers until that fails.
fn reduce_for_ever() {
    let (world, mut data) = (halay::init().unwrap(), vec![0f32; 2 << 20]);
    for step in 0.. {
        match reduce(&world, &mut data) {
            Ok(()) if step == 1 => eprintln!("running"),
            Ok(()) => {}
            Err(error) => return report(error),
        }
    }
}

fn jobs(size: usize) -> impl Iterator<Item = Job> {
    let job = move |transport, style| {
        Job::new(size).set("HALAY_TRANSPORT", transport).set("STYLE", style)
    };
    TRANSPORTS.into_iter().flat_map(move |transport| STYLES.map(|style| job(transport, style)))
}

/// Signals `victim` in mid-transfer, and returns it apart from the others.
fn strike(job: &Job, victim: usize, signal: Signal) -> (Rank, Vec<Rank>) {
    let mut ranks = job.start();
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("running"));
    ranks[victim].signal(signal);
    (ranks.remove(victim), ranks)
}

#[test]
fn a_killed_rank_is_named_everywhere_within_two_seconds() {
    as_rank(reduce_for_ever);
    // The root of the control tree, a node with a child, and a leaf.
    for (job, victim) in jobs(10).flat_map(|job| [0, 8, 5].map(|victim| (job.clone(), victim))) {
        let (_victim, mut survivors) = strike(&job, victim, Signal::KILL);
        let killed = Instant::now();
        for survivor in &mut survivors {
            let line = survivor.await_line("failed");
            assert_says(&line, &format!("PeerLost Some({victim})"));
            assert_says(&line, &format!("rank {victim} ("));
        }
        assert!(killed.elapsed() < Duration::from_secs(2), "{:?}", killed.elapsed());
        survivors.into_iter().for_each(|rank| _ = rank.succeed());
    }
}

#[test]
fn a_frozen_rank_is_named_once_its_heartbeats_stop() {
    as_rank(reduce_for_ever);
    for (job, victim) in jobs(3).zip([0, 2, 1, 0]) {
        let (_victim, survivors) =
            strike(&job.set("HALAY_PEER_TIMEOUT", 1.5), victim, Signal::STOP);
        for output in survivors.into_iter().map(Rank::succeed) {
            assert_says(&output, &format!("PeerLost Some({victim})"));
            assert_says(&output, "no heartbeat within HALAY_PEER_TIMEOUT");
        }
    }
}

#[test]
fn a_rank_that_leaves_early_is_named_and_its_calls_finish() {
    as_rank(|| {
        panic::set_hook(Box::new(|_| ()));
        let outcome = panic::catch_unwind(|| {
            let (world, mut data) = (halay::init().unwrap(), vec![0f32; 1 << 20]);
            (0..3).for_each(|_| reduce(&world, &mut data).unwrap());
            match (world.rank(), given("EXIT").as_str()) {
                (1, "panic") => panic!(),
                (1, "exit") => process::exit(0),
                (1, _) => {}
                _ => report(reduce(&world, &mut data).unwrap_err()),
            }
        });
        assert!(outcome.is_ok() || given("HALAY_RANK") == "1");
    });
    for job in jobs(4) {
        for (exit, kind, cause) in [
            ("return", "PeerLeft", "shut down without finishing this call"),
            ("panic", "PeerLeft", "panicked"),
            ("exit", "PeerLost", "ended without shutting down"),
        ] {
            let outputs = job.clone().set("EXIT", exit).succeed();
            for rank in [0, 2, 3] {
                assert_says(&outputs[rank], &format!("{kind} Some(1)"));
                assert_says(&outputs[rank], cause);
            }
        }
    }
}

#[test]
fn a_late_rank_is_reported_and_waited_for() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            await_release();
        }
        reduce(&world, &mut [0.0]).map_or_else(report, |()| eprintln!("reduced"));
    });
    for (style, awaited) in
        STYLES.into_iter().zip(["for rank 1 in allreduce", "to make the call \"w\""])
    {
        let job = Job::new(2).set("STYLE", style).set("HALAY_STALL_WARN", 0.05);
        let mut ranks = job.start();
        (0..2).for_each(|_| assert_says(ranks[0].await_line("warning"), awaited));
        ranks[1].release();
        ranks.into_iter().for_each(|rank| assert_says(rank.succeed(), "reduced"));

        let mut ranks = job.set("HALAY_STALL_TIMEOUT", 0.2).start();
        assert_says(ranks[0].await_line("failed Timeout"), awaited);
        ranks[1].release();
        assert_says(ranks[1].await_line("failed"), "HALAY_STALL_TIMEOUT");
    }
}

#[test]
fn a_shutdown_ends_the_waits_of_other_threads() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            return await_release();
        }
        let pending = world.submit("w").allreduce(0u8, Op::Sum).unwrap();
        thread::scope(|threads| {
            threads.spawn(|| {
                assert_eq!(pending.wait().unwrap_err().error().kind(), ErrorKind::ShutDown)
            });
            threads.spawn(|| assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::ShutDown));
            await_release();
            world.shutdown();
        });
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::ShutDown);
    });
    let mut ranks = Job::new(2).set("HALAY_STALL_WARN", 0.02).start();
    ranks[0].await_line("in barrier");
    ranks[0].await_line("to make the call");
    for mut rank in ranks {
        rank.release();
        rank.succeed();
    }
}

#[test]
fn a_panic_in_a_scope_fails_the_job_instead_of_waiting() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 0 {
            return report(world.barrier().unwrap_err());
        }
        let mut data = [0u8];
        let unmatched = panic::AssertUnwindSafe(|| {
            world.scope::<()>(|scope| {
                scope.submit("w").allreduce(&mut data, Op::Sum)?;
                panic!("on purpose")
            })
        });
        assert!(panic::catch_unwind(unmatched).is_err());
    });
    let outputs = Job::new(2).succeed();
    assert_says(&outputs[0], "Some(1)");
    assert_says(&outputs[0], "panicked");
}
