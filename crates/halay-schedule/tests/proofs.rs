//! The checker proves every schedule, and rejects each kind of broken one.

use halay_core::Algorithm;
use halay_schedule::check::{Flaw, Goal, check};
use halay_schedule::{Broadcast, Schedule, Source, Step, allreduce, barrier, broadcast};

/// One chunk, fewer chunks than the deepest pipeline, and more.
const CHUNKS: [usize; 3] = [1, 2, 14];

fn all_ranks(size: usize, build: impl Fn(usize) -> Schedule) -> Vec<Schedule> {
    (0..size).map(build).collect()
}

fn allreduces(algorithm: Algorithm, size: usize) -> Vec<Schedule> {
    all_ranks(size, |rank| allreduce(algorithm, rank, &vec![0; size]))
}

#[test]
fn every_allreduce_is_right_for_1_to_64_ranks() {
    for &algorithm in Algorithm::ALL {
        for size in (1..=64).chain([65, 100]) {
            let schedules = allreduces(algorithm, size);
            for chunks in CHUNKS {
                let outcome = check(&schedules, chunks, Goal::Allreduce);
                assert_eq!(outcome, Ok(()), "{algorithm}, {size} ranks, {chunks} chunks");
            }
        }
    }
}

#[test]
fn two_levels_are_right_and_thrifty_on_any_layout() {
    let layouts: [fn(usize) -> usize; 5] = [
        |rank| rank,
        |rank| rank / 4,
        |rank| rank % 3,
        |rank| rank.isqrt(),
        |rank| rank * rank % 7,
    ];
    for (size, host_of) in (1..=64).flat_map(|size| layouts.map(|layout| (size, layout))) {
        let hosts: Vec<_> = (0..size).map(host_of).collect();
        let schedules = all_ranks(size, |rank| allreduce(Algorithm::TwoLevel, rank, &hosts));
        assert_eq!(check(&schedules, 2, Goal::Allreduce), Ok(()), "{hosts:?}");

        let leaving = |(rank, schedule): (usize, &Schedule)| {
            let sends = schedule.steps.iter().filter_map(|step| step.send);
            sends
                .filter(|send| hosts[send.peer] != hosts[rank])
                .map(|send| send.blocks.count)
                .sum::<usize>()
        };
        let host_count = hosts.iter().collect::<std::collections::HashSet<_>>().len();
        let crossings: usize = schedules.iter().enumerate().map(leaving).sum();
        assert_eq!(crossings, 2 * (host_count - 1) * schedules[0].blocks, "{hosts:?}");
    }
}

#[test]
fn every_broadcast_is_right_from_every_root() {
    for shape in [Broadcast::Binomial, Broadcast::Chain] {
        for (size, root) in (1..=64).flat_map(|size| (0..size).map(move |root| (size, root))) {
            let schedules = all_ranks(size, |rank| broadcast(shape, root, rank, size));
            let outcome = check(&schedules, 2, Goal::Broadcast(root));
            assert_eq!(outcome, Ok(()), "{shape:?}, {size} ranks, root {root}");
        }
    }
}

#[test]
fn the_barrier_hears_from_everyone() {
    for size in 1..=64 {
        let schedules = all_ranks(size, |rank| barrier(rank, size));
        assert_eq!(check(&schedules, 1, Goal::Barrier), Ok(()), "{size} ranks");
    }
}

#[test]
fn the_circulant_schedule_sends_the_least_possible_to_few_peers() {
    for size in 2..=64usize {
        let steps = allreduce(Algorithm::Circulant, 1, &vec![0; size]).steps;
        let mut sends: Vec<_> = steps.iter().filter_map(|step| step.send).collect();
        assert_eq!(sends.iter().map(|send| send.blocks.count).sum::<usize>(), 2 * (size - 1));
        sends.dedup_by_key(|send| send.peer);
        assert!(sends.len() <= 2 * size.next_power_of_two().ilog2() as usize, "{size} ranks");
    }
}

#[test]
fn at_most_one_rank_forwards_in_both_trees() {
    for size in 2..=64 {
        let forwards = |schedule: &Schedule, block| {
            let receives = schedule.steps.iter().filter_map(|step| step.receive);
            receives.filter(|receive| receive.blocks.first == block).any(|r| r.reduce.is_some())
        };
        let schedules = allreduces(Algorithm::Tree, size);
        let busy = schedules.iter().filter(|rank| forwards(rank, 0) && forwards(rank, 1));
        assert!(busy.count() <= 1, "{size} ranks");
    }
}

/// Checks a 4-rank allreduce after `damage` has been done to each rank's steps.
fn flaw(algorithm: Algorithm, damage: impl Fn(usize, &mut Vec<Step>)) -> Flaw {
    let mut schedules = allreduces(algorithm, 4);
    for (rank, schedule) in schedules.iter_mut().enumerate() {
        damage(rank, &mut schedule.steps);
    }
    check(&schedules, 2, Goal::Allreduce).unwrap_err()
}

#[test]
fn a_missing_round_is_rejected() {
    let flaw = flaw(Algorithm::Exchange, |_, steps| steps.truncate(1));
    assert_eq!(flaw, Flaw::WrongResult { rank: 0, block: 0, held: vec![0, 1] });
}

#[test]
fn a_contribution_counted_twice_is_rejected() {
    let flaw = flaw(Algorithm::Exchange, |rank, steps| {
        steps[1].send.as_mut().unwrap().peer = rank ^ 1;
        steps[1].receive.as_mut().unwrap().peer = rank ^ 1;
    });
    assert_eq!(flaw, Flaw::WrongResult { rank: 0, block: 0, held: vec![0, 0, 1, 1] });
}

#[test]
fn sending_before_receiving_on_every_rank_is_a_deadlock() {
    let flaw = flaw(Algorithm::Ring, |_, steps| {
        let halves = |step: &Step| [Step { receive: None, ..*step }, Step { send: None, ..*step }];
        *steps = steps.iter().flat_map(halves).collect();
    });
    assert_eq!(flaw, Flaw::Deadlock { rank: 0 });
}

#[test]
fn the_wrong_block_is_rejected() {
    let flaw = flaw(Algorithm::Ring, |rank, steps| {
        if rank == 2 {
            steps[0].send.as_mut().unwrap().blocks.first = 3;
        }
    });
    assert_eq!(flaw, Flaw::WrongBlocks { sender: 2, receiver: 3 });
}

#[test]
fn a_stale_input_is_rejected() {
    let flaw =
        flaw(Algorithm::Ring, |_, steps| steps[1].send.as_mut().unwrap().source = Source::Input);
    assert!(matches!(flaw, Flaw::WrongSource { .. }), "{flaw}");
}

#[test]
fn wrong_weights_are_rejected() {
    let flaw = flaw(Algorithm::Ring, |_, steps| {
        steps[1].receive.as_mut().unwrap().reduce.as_mut().unwrap().incoming = 1;
    });
    assert!(matches!(flaw, Flaw::WrongOperands { .. }), "{flaw}");
}

#[test]
fn ranks_that_sum_in_different_orders_are_rejected() {
    // On four ranks the barrier adds each contribution once, but pairs them differently on each.
    let schedules = all_ranks(4, |rank| barrier(rank, 4));
    assert_eq!(check(&schedules, 1, Goal::Allreduce), Err(Flaw::WrongOrder { rank: 1, block: 0 }));
}
