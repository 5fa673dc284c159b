//! Process sets and messages: independent of each other, and gone without a trace.

use std::{fs, thread};

use halay::{ErrorKind, Op};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, await_release};

#[test]
fn a_stuck_set_holds_up_no_other() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (slow, quick) =
            (world.process_set([0, 1]).unwrap(), world.process_set([2, 0]).unwrap());
        if world.rank() == 1 {
            await_release();
        }
        thread::scope(|threads| {
            if let Some(slow) = &slow {
                let pending = slow.submit("w").allreduce(1u8, Op::Sum).unwrap();
                threads.spawn(|| slow.barrier().and_then(|()| Ok(pending.wait()?)).unwrap());
            }
            if let Some(quick) = &quick {
                assert_eq!(quick.submit("w").allreduce(3u8, Op::Sum).unwrap().wait().unwrap(), 6);
                quick.remove().unwrap();
                eprintln!("done");
            }
        });
        world.barrier().unwrap();
    });
    let mut ranks = Job::new(3).start();
    ranks[0].await_line("done");
    ranks[1].release();
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}

#[test]
fn sets_come_and_go_and_leave_nothing_behind() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let cycle = || {
            let set = world.process_set(0..3).unwrap().unwrap();
            assert_eq!(set.submit("w").allreduce(1u8, Op::Sum).unwrap().wait().unwrap(), 3);
            set.send_receive(&1u8, (set.rank() + 1) % 3, &mut 0u8, (set.rank() + 2) % 3).unwrap();
            set.remove().unwrap();
            assert_says(set.barrier().unwrap_err(), "this process set was removed");
        };
        let held = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = held();
        (0..100).for_each(|_| cycle());
        // A faster rank may have begun to dial for this barrier.
        assert!(held() <= before + 2, "{} descriptors, from {before}", held());
        world.barrier().unwrap();
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_rank_that_leaves_ends_only_its_own_sets() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (with, without) =
            (world.process_set([1, 2]).unwrap(), world.process_set([0, 1]).unwrap());
        let left = |error: halay::Error| {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLeft, Some(2)), "{error}");
        };
        match world.rank() {
            0 => left(world.process_set([0, 2]).unwrap_err()),
            1 => {
                left(
                    with.unwrap()
                        .submit("w")
                        .allreduce(1u8, Op::Sum)
                        .unwrap()
                        .wait()
                        .unwrap_err()
                        .into(),
                );
                left(world.receive(&mut 0u8, 2).unwrap_err());
            }
            _ => return,
        }
        without.unwrap().barrier().unwrap();
    });
    Job::new(3).succeed();
}

#[test]
fn a_mismatch_in_a_set_names_ranks_as_the_world_does() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if let Some(set) = world.process_set([1, 3]).unwrap() {
            let pending = set.submit("w").allreduce(vec![0u8; world.rank()], Op::Sum).unwrap();
            assert_says(pending.wait().unwrap_err(), "the length: 1 on rank 1; 3 on rank 3");
        }
        world.barrier().unwrap();
    });
    Job::new(4).succeed();
}

#[test]
fn threads_send_and_receive_at_once_beside_collectives() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (peer, mut received) = (1 - world.rank(), vec![0u32; 3_000_000]);
        thread::scope(|threads| {
            threads.spawn(|| world.send(&vec![7u32; 3_000_000], peer).unwrap());
            threads.spawn(|| world.barrier().unwrap());
            world.receive(&mut received, peer).unwrap();
        });
        assert!(received.iter().all(|&value| value == 7));
        assert_eq!(world.counters().ordered_calls, 3);
    });
    for transport in TRANSPORTS {
        Job::new(2).set("HALAY_TRANSPORT", transport).succeed();
    }
}
