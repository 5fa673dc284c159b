//! Ranks with unlike amounts of data.

use std::time::{Duration, Instant};

use halay::{Error, ErrorKind, Op, World};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says};

const BATCHES: [usize; 4] = [10, 10, 7, 0];

fn train(world: &World) -> Result<Vec<f32>, Error> {
    let mut weights = vec![0f32; 100_000];
    for _ in 0..BATCHES[world.rank()] {
        let gradient =
            world.submit("fc1").allreduce(vec![4f32; weights.len()], Op::Average)?.wait()?;
        weights.iter_mut().zip(gradient).for_each(|(weight, gradient)| *weight += gradient);
    }
    Ok(weights)
}

#[test]
fn with_join_all_finish_with_equal_weights() {
    as_rank(|| {
        let world = halay::init().unwrap();
        for _epoch in 0..3 {
            let mut weights = train(&world).unwrap();
            let last = world.join().unwrap();
            assert!(last < 2, "rank {last} had no part in the last step");
            world.broadcast(&mut weights, last).unwrap();
            assert!(weights.iter().all(|&weight| weight == 7.0 * 3.0 + 3.0 * 2.0));
        }
    });
    for transport in TRANSPORTS {
        Job::new(4).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn without_join_the_error_names_the_rank_that_left_and_the_tensor() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() != 3 {
            let error = train(&world).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLeft, Some(3)), "{error}");
            assert_says(&error, "allreduce \"fc1\": rank 3 (");
            assert_says(&error, "or call join");
        }
    });
    Job::new(4).succeed();
}

#[test]
fn a_joined_rank_changes_no_result_and_bars_other_collectives() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() != 0 {
            for (op, own, wanted) in [
                (Op::Product, 3, 9),
                (Op::Min, 5, 5),
                (Op::Max, -5, -5),
                (Op::Average, 5, 3),
                (Op::BitAnd, -5, -5),
                (Op::BitOr, 5, 5),
                (Op::BitXor, 5, 0),
            ] {
                let pending = world.submit("w").allreduce([own as i16; 3], op).unwrap();
                assert_eq!(pending.wait().unwrap(), [wanted; 3], "{op}");
            }
            let pending = world.submit("a").allreduce([2f32, 0.0], Op::Adasum).unwrap();
            assert_eq!(pending.wait().unwrap(), [2.0, 0.0]);
            world.submit("b").barrier().unwrap().wait().unwrap();
            let failed = world.submit("g").allgather(1u8).unwrap().wait().unwrap_err();
            assert_says(failed, "allgather \"g\": rank 0 called join");
        }
        assert_ne!(world.join().unwrap(), 0);
    });
    Job::new(3).succeed();
}

#[test]
fn the_worlds_join_covers_every_set_through_joins_of_their_own() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let sets = [vec![0, 1], vec![1, 2], vec![1], vec![0, 1, 2]];
        let [left, right, _alone, twin] = sets.map(|ranks| world.process_set(ranks).unwrap());
        for _epoch in 0..3 {
            let own = match world.rank() {
                0 => left.as_ref(),
                1 => None,
                _ => right.as_ref(),
            };
            if let Some(own) = own {
                for _round in 0..3 {
                    let pending = own.submit("gradient").allreduce(4f32, Op::Average).unwrap();
                    assert_eq!(pending.wait().unwrap(), 2.0);
                    own.join().unwrap();
                }
                let pending = twin.as_ref().unwrap().submit("loss").allreduce(1u8, Op::Sum);
                assert_eq!(pending.unwrap().wait().unwrap(), 2);
            }
            assert_ne!(world.join().unwrap(), 1);
            for set in [&left, &right, &twin].into_iter().flatten() {
                let pending = set.submit("gradient").allreduce(1u8, Op::Sum).unwrap();
                assert_eq!(usize::from(pending.wait().unwrap()), set.size());
            }
        }
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_join_does_not_stall_while_one_of_its_sets_is_at_work() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let [busy, _unused] = [(); 2].map(|()| world.process_set([0, 1]).unwrap().unwrap());
        let start = Instant::now();
        while world.rank() == 0 && start.elapsed() < Duration::from_secs(4) {
            busy.submit("gradient").allreduce(1f32, Op::Sum).unwrap().wait().unwrap();
        }
        assert_eq!(world.join().unwrap(), 0);
    });
    Job::new(2).set("HALAY_STALL_TIMEOUT", 3).succeed();
}
