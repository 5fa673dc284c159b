//! Ordered calls that return at once.

use std::thread;
use std::time::Duration;

use halay::{ErrorKind, Op};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, await_release};

#[test]
fn they_keep_their_order_among_blocking_and_named_calls() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (rank, mut random) = (world.rank(), fastrand::Rng::with_seed(world.rank() as u64));
        let mut pending = Vec::new();
        for step in 0..300u32 {
            let mut own = vec![step; [1, 50, 70_000][step as usize % 3]];
            if step % 7 == 0 {
                pending
                    .push((step, world.submit(format!("{step}")).allreduce(own, Op::Sum).unwrap()));
            } else if random.u8(..4) == 0 {
                world.allreduce(&mut own, Op::Sum).unwrap();
                assert!(own.iter().all(|&sum| sum == 3 * step));
            } else {
                pending.push((step, world.start().allreduce(own, Op::Sum).unwrap()));
            }
        }
        let rows = world.start().allgather(vec![rank as u8; rank]).unwrap();
        let group = world.start().grouped_allreduce(vec![vec![1u8; 2], vec![2; 5000]], Op::Sum);
        match rank {
            0 => world.barrier().unwrap(),
            _ => world.start().barrier().unwrap().wait().unwrap(),
        }
        assert!(rows.is_done());
        assert_eq!(rows.wait().unwrap().1.elements(), [1, 2, 2]);
        assert_eq!(group.unwrap().wait().unwrap(), [vec![3; 2], vec![6; 5000]]);
        random.shuffle(&mut pending);
        for (step, sums) in pending {
            assert!(sums.wait().unwrap().iter().all(|&sum| sum == 3 * step));
        }
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn one_finishes_though_nobody_waits_for_it() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let pending = world.start().allreduce(vec![1u8; 1 << 22], Op::Sum).unwrap();
        match world.rank() {
            0 => await_release(),
            _ => assert!(pending.wait().unwrap().iter().all(|&sum| sum == 2)),
        }
    });
    let [mut idle, waiting] = <[_; 2]>::try_from(Job::new(2).start()).ok().unwrap();
    waiting.succeed();
    idle.release();
    idle.succeed();
}

#[test]
fn a_scope_lends_them_buffers_and_threads_may_share_the_order() {
    halay::testing::run(2, |world| {
        let mut values = [1u8; 8];
        let (left, right) = values.split_at_mut(3);
        let lend = world.scope(|scope| {
            scope.start().allreduce(left, Op::Sum)?;
            scope.start().broadcast(right, 0)?;
            Ok(())
        });
        assert_eq!((lend, values), (Ok(()), [2, 2, 2, 1, 1, 1, 1, 1]));

        // Every call is alike, so it does not matter which matches which.
        thread::scope(|threads| {
            threads.spawn(|| (0..500).for_each(|_| world.barrier().unwrap()));
            (0..500).for_each(|_| world.start().barrier().unwrap().wait().unwrap());
        });
    });
}

#[test]
fn a_mismatch_fails_the_job_and_every_call_behind_it() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let group = vec![vec![1u8; 4], vec![1; 4 + world.rank()]];
        let first = world.start().grouped_allreduce(group, Op::Sum).unwrap();
        let behind = world.start().allreduce(7u8, Op::Sum).and_then(halay::Pending::wait);
        let failed = first.wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Mismatch);
        assert_says(failed, "disagree on the shape");
        assert_eq!(behind.unwrap_err().into_buffer(), 7);
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
    });
    Job::new(2).succeed();
}

#[test]
fn a_missing_rank_is_named_when_it_leaves_or_stalls() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            return await_release();
        }
        let pending = world.start().allreduce(1u8, Op::Sum).unwrap();
        assert!(!pending.wait_timeout(Duration::from_millis(10)));
        eprintln!("waiting");
        eprintln!("{}", pending.wait().unwrap_err());
    });
    for (timeout, words) in [(0, "shut down without finishing"), (2, "for rank 1 in allreduce")] {
        let mut ranks = Job::new(2).set("HALAY_STALL_TIMEOUT", timeout).start();
        ranks[0].await_line("waiting");
        if timeout == 0 {
            ranks[1].release();
        }
        ranks[0].await_line(words);
    }
}
