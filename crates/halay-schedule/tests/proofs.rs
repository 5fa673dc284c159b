//! The checker proves every schedule, and rejects each kind of broken one.

use std::collections::HashSet;

use halay_core::Algorithm;
use halay_schedule::check::{Flaw, check};
use halay_schedule::{Broadcast, Pattern, Scatter, Schedule, Source, Step};

/// One chunk, fewer chunks than the deepest pipeline, and more.
const CHUNKS: [usize; 3] = [1, 2, 14];

const ALLREDUCE: Pattern = Pattern::Allreduce(Algorithm::Ring);

fn all_ranks(pattern: Pattern, hosts: &[usize]) -> Vec<Schedule> {
    pattern.schedules(hosts).collect()
}

fn prove(pattern: Pattern, size: usize) {
    let outcome = check(&all_ranks(pattern, &vec![0; size]), 2, pattern);
    assert_eq!(outcome, Ok(()), "{pattern:?}, {size} ranks");
}

fn allreduces(algorithm: Algorithm, size: usize) -> Vec<Schedule> {
    all_ranks(Pattern::Allreduce(algorithm), &vec![0; size])
}

#[test]
fn every_allreduce_is_right_for_1_to_64_ranks() {
    for &algorithm in Algorithm::ALL {
        for size in (1..=64).chain([65, 100]) {
            let schedules = allreduces(algorithm, size);
            for chunks in CHUNKS {
                let outcome = check(&schedules, chunks, ALLREDUCE);
                assert_eq!(outcome, Ok(()), "{algorithm}, {size} ranks, {chunks} chunks");
            }
        }
    }
}

#[test]
fn a_quantised_round_cannot_deadlock_on_any_layout() {
    let layouts: [fn(usize) -> usize; 4] = [|r| r, |r| r / 4, |r| r % 3, |r| r * r % 7];
    for (layout, size) in layouts.into_iter().flat_map(|it| (2..30).map(move |size| (it, size))) {
        let schedules = all_ranks(Pattern::Quantised, &Vec::from_iter((0..size).map(layout)));
        assert_eq!(check(&schedules, 2, Pattern::Quantised), Ok(()), "{size} ranks");
    }
}

#[test]
fn two_levels_are_right_and_thrifty_on_any_layout() {
    let layouts: [fn(usize) -> usize; 8] = [
        |rank| rank,
        |rank| rank / 4,
        |rank| rank % 3,
        |rank| rank.isqrt(),
        |rank| rank * rank % 7,
        // These reach grids of hosts, with several lanes and with unlike hosts.
        |rank| rank % 18,
        |rank| rank * 2 / 5,
        |rank| rank * rank % 43,
    ];
    for (size, host_of) in (1..=64).flat_map(|size| layouts.map(|layout| (size, layout))) {
        let hosts: Vec<_> = (0..size).map(host_of).collect();
        let schedules = all_ranks(Pattern::Allreduce(Algorithm::TwoLevel), &hosts);
        assert_eq!(check(&schedules, 2, ALLREDUCE), Ok(()), "{hosts:?}");

        let leaving = |(rank, schedule): (usize, &Schedule)| {
            let sends = schedule.steps.iter().filter_map(|step| step.send);
            sends
                .filter(|send| hosts[send.peer] != hosts[rank])
                .map(|send| send.blocks.count)
                .sum::<usize>()
        };
        let host_count = hosts.iter().collect::<HashSet<_>>().len();
        let crossings: usize = schedules.iter().enumerate().map(leaving).sum();
        assert_eq!(crossings, 2 * (host_count - 1) * schedules[0].blocks, "{hosts:?}");
    }
}

#[test]
fn every_rooted_collective_is_right_from_every_root() {
    for (size, root) in (1..=64).flat_map(|size| (0..size).map(move |root| (size, root))) {
        prove(Pattern::Broadcast { shape: Broadcast::Binomial, root }, size);
        prove(Pattern::Broadcast { shape: Broadcast::Chain, root }, size);
        prove(Pattern::Reduce { root }, size);
        prove(Pattern::Gather { root }, size);
        prove(Pattern::Scatter { root }, size);
    }
}

#[test]
fn every_other_collective_is_right_for_1_to_64_ranks() {
    for size in 1..=64 {
        prove(Pattern::Barrier, size);
        prove(Pattern::Allgather, size);
        prove(Pattern::Alltoall, size);
        prove(Pattern::ReduceScatter(Scatter::Pairwise), size);
        prove(Pattern::ReduceScatter(Scatter::Circulant), size);
    }
}

#[test]
fn a_forgotten_copy_or_a_write_without_scratch_is_rejected() {
    let mut schedules = all_ranks(Pattern::Alltoall, &[0; 3]);
    schedules[1].steps.pop();
    let flaw = Flaw::WrongOutput { rank: 1, block: 1 };
    assert_eq!(check(&schedules, 1, Pattern::Alltoall), Err(flaw));

    let schedules = all_ranks(Pattern::ReduceScatter(Scatter::Circulant), &[0; 4]);
    let flaw = Flaw::WrongOutput { rank: 0, block: 1 };
    assert_eq!(check(&schedules, 1, Pattern::ReduceScatter(Scatter::Pairwise)), Err(flaw));
}

#[test]
fn the_circulant_schedule_sends_the_least_possible_to_few_peers() {
    for size in 2..=64usize {
        let steps = Pattern::Allreduce(Algorithm::Circulant).schedule(1, &vec![0; size]).steps;
        let mut sends: Vec<_> = steps.iter().filter_map(|step| step.send).collect();
        assert_eq!(sends.iter().map(|send| send.blocks.count).sum::<usize>(), 2 * (size - 1));
        sends.dedup_by_key(|send| send.peer);
        assert!(sends.len() <= 2 * size.next_power_of_two().ilog2() as usize, "{size} ranks");
    }
}

#[test]
fn a_rank_has_logarithmically_many_peers_in_any_allreduce() {
    for size in [256usize, 1000, 4096, 16_384, 65_536] {
        let hosts = Vec::from_iter((0..size).map(|rank| rank / 8));
        let doublings = size.next_power_of_two().ilog2() as usize;
        for (&algorithm, rank) in Algorithm::ALL.iter().flat_map(|a| [(a, 0), (a, size / 3)]) {
            let steps = Pattern::Allreduce(algorithm).schedule(rank, &hosts).steps;
            let ends = |step: &Step| [step.send.map(|to| to.peer), step.receive.map(|of| of.peer)];
            let peers: HashSet<_> = steps.iter().flat_map(ends).flatten().collect();
            // The star's hub has 7 spokes for each 3 doublings.
            let most = if algorithm == Algorithm::Star {
                7 * doublings.div_ceil(3)
            } else {
                2 * doublings
            };
            assert!(peers.len() <= most, "{algorithm}, {size} ranks: {} peers", peers.len());
            let is_short = steps.len() <= 14 + 6 * doublings;
            assert!(is_short || algorithm == Algorithm::Ring, "{algorithm}: {} steps", steps.len());
        }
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
    check(&schedules, 2, ALLREDUCE).unwrap_err()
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
    let schedules = all_ranks(Pattern::Barrier, &[0; 4]);
    assert_eq!(check(&schedules, 1, ALLREDUCE), Err(Flaw::WrongOrder { rank: 1, block: 0 }));
}

#[test]
fn a_copy_that_could_land_on_data_in_use_is_rejected() {
    // Both ranks have the sum after the exchange, and rank 1 then sends it over rank 0's.
    let mut schedules = allreduces(Algorithm::Exchange, 2);
    let Step { send, receive, .. } = schedules[0].steps[0];
    let (mut send, mut receive) = (send.unwrap(), receive.unwrap());
    (send.peer, send.source, receive.reduce) = (0, Source::Output, None);
    schedules[0].steps.push(Step { receive: Some(receive), ..Step::default() });
    schedules[1].steps.push(Step { send: Some(send), ..Step::default() });
    assert_eq!(check(&schedules, 1, ALLREDUCE), Err(Flaw::EarlyCopy { rank: 0, block: 0 }));
}

#[test]
fn only_ranks_that_neither_reduce_nor_forward_may_write_past_the_cache() {
    let storing = |pattern, size| {
        Vec::from_iter(all_ranks(pattern, &vec![0; size]).iter().map(Schedule::only_stores))
    };
    let chain = Pattern::Broadcast { shape: Broadcast::Chain, root: 0 };
    assert_eq!(storing(chain, 3), [true, false, true]);
    assert_eq!(storing(Pattern::Alltoall, 3), [true; 3]);
    assert_eq!(storing(Pattern::Allgather, 2), [true; 2]);
    assert_eq!(storing(Pattern::Allgather, 4), [false; 4]);
    assert_eq!(storing(ALLREDUCE, 2), [false; 2]);
}
