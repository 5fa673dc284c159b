//! Workers and servers that die, freeze, stall or give up.

use std::sync::Barrier;

use halay::{Builder, ErrorKind, Loss};
use halay_ps::{Mode, Plan, Role, Servers};
use rustix::process::Signal;

use crate::processes::{Rank, as_rank, pause, start};
use crate::rough::Rough;
use crate::{filled, job};

const TCP: (&str, &str) = ("HALAY_TRANSPORT", "tcp");
const SHM: (&str, &str) = ("HALAY_TRANSPORT", "shm");

/// All pause after one step, and the test then picks on one rank. If the job outlives that, it was
/// worker 0, which also heads the control tree.
fn train(mode: &str) -> halay::Result<()> {
    let mode = match mode {
        "synchronous" => Mode::Synchronous,
        "asynchronous" => Mode::Asynchronous,
        _ => Mode::Bounded(1),
    };
    let (world, mut values) = (halay::init()?, filled(0.0));
    let role =
        Plan::new(1.0).mode(mode).servers(Servers::Dedicated(2)).start(&world, &mut values)?;
    let mut worker = match role {
        Role::Worker(worker) => worker,
        Role::Server(server) => {
            pause();
            let report = server.wait()?;
            assert_eq!((report.updates, report.lost), (11, vec![0]));
            return Ok(());
        }
    };
    worker.step(&filled(-1.0), &mut values)?;
    pause();
    (1..5).try_for_each(|_| worker.step(&filled(-1.0), &mut values))?;
    worker.finish_and_pull(&mut values)?;
    assert!(values == filled(11.0));
    Ok(())
}

/// Returns the job once the others have been let go on.
fn upset(mode: &str, settings: &[(&str, &str)], victim: usize, signal: Signal) -> [Rank; 5] {
    let mut ranks = start(mode, settings);
    ranks.iter_mut().for_each(Rank::await_pause);
    ranks[victim].signal(signal);
    (0..5).filter(|&rank| rank != victim).for_each(|rank| ranks[rank].release());
    ranks
}

#[track_caller]
fn assert_ends(ranks: &mut [Rank], code: i32, phrases: &[&str]) {
    for (own_code, said) in ranks.iter_mut().map(Rank::finish) {
        assert!(own_code == Some(code) && phrases.iter().all(|it| said.contains(it)), "{said}");
    }
}

#[test]
fn asynchronous_training_goes_on_without_a_dead_worker() {
    as_rank(train);
    for (mode, transport) in [("asynchronous", SHM), ("asynchronous", TCP), ("bounded", SHM)] {
        let mut ranks = upset(mode, &[transport], 0, Signal::KILL);
        assert_ends(&mut ranks[1..3], 0, &[]);
        assert_ends(&mut ranks[3..], 0, &["ended without finishing", "goes on without rank 0"]);
    }
}

#[test]
fn a_frozen_worker_is_given_up_and_fails_when_it_thaws() {
    as_rank(train);
    let mut ranks = upset("bounded", &[("HALAY_PEER_TIMEOUT", "4")], 0, Signal::STOP);
    assert_ends(&mut ranks[1..3], 0, &[]);
    assert_ends(&mut ranks[3..], 0, &["sent no heartbeat", "goes on without rank 0"]);
    ranks[0].signal(Signal::CONT);
    ranks[0].release();
    assert_ends(&mut ranks[..1], 1, &["lost the worker on rank 0"]);
}

#[test]
fn a_dead_worker_fails_a_synchronous_job_by_name() {
    as_rank(train);
    for transport in [SHM, TCP] {
        let mut ranks = upset("synchronous", &[transport], 0, Signal::KILL);
        assert_ends(&mut ranks[1..], 1, &["lost the worker on rank 0"]);
    }
}

#[test]
fn a_dead_server_fails_any_job_by_name() {
    as_rank(train);
    for (mode, transport) in [("synchronous", TCP), ("asynchronous", SHM)] {
        let mut ranks = upset(mode, &[transport], 4, Signal::KILL);
        assert_ends(&mut ranks[..4], 1, &["lost the server on rank 4"]);
    }
}

#[test]
fn a_worker_that_leaves_without_finishing_is_named() {
    let plan = Plan::new(1.0).servers(Servers::Dedicated(1));
    for expected in ["left the parameter server early", "gave up: no such shard", "shut its world"]
    {
        let has_left_start = Barrier::new(2);
        let (_, served) = job(
            (&Builder::new(), 3),
            plan,
            |_| filled(0.0),
            |world, mut worker, values| {
                has_left_start.wait();
                match (worker.index(), &expected[..4]) {
                    (0, _) => assert_eq!(worker.push(&values).unwrap_err().rank(), Some(1)),
                    (_, "left") => drop(worker),
                    (_, "gave") => worker.abort("no such shard"),
                    _ => {
                        world.shutdown();
                        worker.push(&values).unwrap_err();
                    }
                }
            },
        );
        assert!(served[0].as_ref().unwrap_err().to_string().contains(expected), "{served:?}");
    }
}

#[test]
fn a_stalled_worker_fails_a_synchronous_job_and_is_left_out_of_a_bounded_one() {
    let impatient = Builder::new().set("HALAY_STALL_TIMEOUT", 3);
    for mode in [Mode::Synchronous, Mode::Bounded(0)] {
        let (plan, is_over) =
            (Plan::new(1.0).mode(mode).servers(Servers::Dedicated(1)), Barrier::new(2));
        let (outcomes, served) = job(
            (&impatient, 3),
            plan,
            |_| vec![vec![0.0]],
            |_, mut worker, mut values| {
                let is_stalled = worker.index() == 1;
                is_stalled.then(|| is_over.wait());
                let outcome = worker.step(&[1.0f32], &mut values).and_then(|()| worker.finish());
                (!is_stalled).then(|| is_over.wait());
                outcome.map_err(|error| (error.kind(), error.rank()))
            },
        );
        let timed_out = Err((ErrorKind::Timeout, Some(1)));
        let is_synchronous = mode == Mode::Synchronous;
        assert_eq!(outcomes, [if is_synchronous { timed_out } else { Ok(()) }, timed_out]);
        assert_eq!(
            served[0].clone().ok().map(|report| report.lost),
            (!is_synchronous).then(|| vec![1])
        );
    }
}

#[test]
fn data_that_never_arrives_fails_both_ends_though_heartbeats_do() {
    let lossy = Builder::new().transport(Rough::BlackHole).set("HALAY_PEER_TIMEOUT", 3);
    let errors = halay::testing::run_with(&lossy, 2, |world| {
        match Plan::new(1.0).servers(Servers::Dedicated(1)).start(world, &mut filled(0.0)) {
            Ok(Role::Server(server)) => server.wait().unwrap_err(),
            started => started.unwrap_err(),
        }
    });
    for error in errors {
        assert_eq!((error.loss(), error.ends()), (Some(Loss::NoProgress), Some([0, 1])), "{error}");
    }
}
