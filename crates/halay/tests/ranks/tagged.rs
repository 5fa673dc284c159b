//! Messages with tags.

use std::time::Duration;

use halay::{Builder, ErrorKind, Op, testing};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, await_release};

/// Empty, small, just too long to travel unasked, and of several parts.
const LENGTHS: [usize; 5] = [0, 3, 16_384, 16_385, 700_001];

fn message(from: usize, to: usize, number: usize) -> Vec<u32> {
    let length = LENGTHS[number % LENGTHS.len()];
    (0..length).map(|at| (((at * 5 + from) * 7 + to) * 31 + number) as u32).collect()
}

#[test]
fn they_are_matched_by_tag_in_any_order_and_keep_their_order_within_one() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (rank, mut random) = (world.rank(), fastrand::Rng::with_seed(world.rank() as u64));
        let mut plan = Vec::new();
        for (peer, tag) in
            (0..3).filter(|&peer| peer != rank).flat_map(|p| (0..4).map(move |t| (p, t)))
        {
            plan.extend([(true, peer, tag), (false, peer, tag)]);
        }
        random.shuffle(&mut plan);
        let mut pending = Vec::new();
        for (is_send, peer, tag) in plan {
            for number in 6 * tag..6 * tag + 6 {
                let tagged = world.tagged(tag as u64);
                let expected =
                    if is_send { message(rank, peer, number) } else { message(peer, rank, number) };
                let call = match is_send {
                    true => tagged.send(expected.clone(), peer),
                    false => tagged.receive(vec![0; expected.len()], peer),
                };
                pending.push((call.unwrap(), expected));
            }
        }
        world.barrier().unwrap();
        random.shuffle(&mut pending);
        for (call, expected) in pending {
            assert!(call.wait().unwrap() == expected);
        }
        assert_eq!(world.counters().ordered_calls, 1 + 2 * 2 * 24);
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_ring_of_small_sends_never_runs_out_of_credit() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
        for step in 0..600u32 {
            let sent = world.tagged(0).send(vec![step; 4096], next).unwrap();
            // The first opens the links, which needs the receiver.
            let is_first = step == 0;
            assert!(is_first || sent.wait_timeout(Duration::from_secs(20)));
            let received = world.tagged(0).receive(vec![0u32; 4096], previous).unwrap();
            assert_eq!(received.wait().unwrap()[4095], step);
            sent.wait().unwrap();
        }
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_sender_can_run_only_so_far_ahead() {
    testing::run(2, |world| match world.rank() {
        0 => {
            let sends = Vec::from_iter(
                (0..100u8).map(|n| world.tagged(1).send(vec![n; 60_000], 1).unwrap()),
            );
            world.tagged(2).send(0u8, 1).unwrap().wait().unwrap();
            assert_eq!(sends.iter().filter(|send| send.is_done()).count(), 17);
            world.barrier().unwrap();
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        _ => {
            world.tagged(2).receive(0u8, 0).unwrap().wait().unwrap();
            world.barrier().unwrap();
            for n in 0..100u8 {
                assert_eq!(
                    world.tagged(1).receive(vec![0u8; 60_000], 0).unwrap().wait().unwrap()[7],
                    n
                );
            }
        }
    });
}

#[test]
fn any_rank_is_heard_until_all_have_left() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() > 0 {
            for length in [1, 100_000] {
                let own = vec![world.rank() as u8; length];
                world.tagged(length as u64).send(own, 0).unwrap().wait().unwrap();
            }
            return;
        }
        for length in [100_000, 1] {
            let receive =
                || world.tagged(length as u64).receive_any(vec![0u8; length]).unwrap().wait();
            let mut heard =
                [(); 3].map(|()| receive().unwrap()).map(|(bytes, from)| (from, bytes[0]));
            heard.sort();
            assert_eq!(heard, [(1, 1), (2, 2), (3, 3)]);
        }
        let failed = world.tagged(1).receive_any(0u8).unwrap().wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLeft);
    });
    for transport in TRANSPORTS {
        Job::new(4).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_rank_that_has_left_fails_only_its_own_messages() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            return;
        }
        let failed = world.tagged(4).receive(0u8, 1).unwrap().wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLeft);
        assert_says(failed, "message from rank 1 with tag 4: rank 1");
        let other = 2 - world.rank();
        let sent = world.tagged(0).send(7u8, other).unwrap();
        assert_eq!(world.tagged(0).receive(0u8, other).unwrap().wait().unwrap(), 7);
        sent.wait().unwrap();
    });
    Job::new(3).succeed();
}

#[test]
fn a_death_is_named() {
    as_rank(|| {
        let world = halay::init().unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            eprintln!("ready");
            return await_release();
        }
        let failed = world.tagged(0).receive_any(0u8).unwrap().wait().unwrap_err();
        assert_eq!((failed.error().kind(), failed.error().rank()), (ErrorKind::PeerLost, Some(1)));
    });
    let mut ranks = Job::new(2).start();
    ranks[1].await_line("ready");
    ranks[1].signal(rustix::process::Signal::KILL);
    ranks.swap_remove(0).succeed();
}

#[test]
fn a_receive_that_does_not_fit_fails_alone() {
    testing::run(2, |world| {
        for length in [4, 100_000] {
            if world.rank() == 0 {
                let sent = world.tagged(0).send(vec![1u8; length], 1).unwrap().wait();
                assert_eq!(sent.is_err(), length > 4);
            } else {
                let failed = world.tagged(0).receive([9u8; 3], 0).unwrap().wait().unwrap_err();
                assert_says(&failed, &format!("rank 0 sent {length} u8, and the buffer has 3 u8"));
                assert_eq!(failed.into_buffer(), [9; 3]);
            }
        }
        let own = world.tagged(0).send(0u8, world.rank()).unwrap_err();
        assert_says(own, "cannot send to itself");
        assert_says(world.tagged(0).receive(0u8, 2).unwrap_err(), "there is no rank 2");
        world.barrier().unwrap();
    });
}

#[test]
fn the_stall_timeout_counts_from_the_wait() {
    testing::run_with(&Builder::new().set("HALAY_STALL_TIMEOUT", 1), 2, |world| {
        let other = 1 - world.rank();
        let [open, never] = [0, 1].map(|tag| world.tagged(tag).receive(0u8, other).unwrap());
        let (start, mut is_over) = (std::time::Instant::now(), 0u8);
        while is_over == 0 {
            is_over = u8::from(!open.is_done() && start.elapsed() > Duration::from_millis(1500));
            world.allreduce(&mut is_over, Op::Max).unwrap();
        }
        world.tagged(0).send(5u8, other).unwrap().wait().unwrap();
        assert_eq!(open.wait().unwrap(), 5);
        let failed = never.wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Timeout);
        assert_says(failed, "for a message from rank");
    });
}

#[test]
fn a_scope_lends_their_buffers() {
    testing::run(2, |world| {
        let (own, mut theirs, other) =
            ([world.rank() as u16; 40_000], [9u16; 40_000], 1 - world.rank());
        let exchange = world.scope(|scope| {
            scope.tagged(3).send(&own, other)?;
            scope.tagged(3).receive(&mut theirs, other)?;
            Ok(())
        });
        assert_eq!((exchange, theirs[39_999]), (Ok(()), other as u16));
    });
}
