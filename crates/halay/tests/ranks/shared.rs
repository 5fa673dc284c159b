//! Buffers from `alloc`, which ranks on one host reduce where they lie.

use halay::{Element, ErrorKind, Op, World, bf16};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::job::{Job, as_rank, assert_says, await_release, given};

fn noise(world: &World, count: usize) -> impl Iterator<Item = f32> + use<> {
    let mut random = fastrand::Rng::with_seed((world.rank() + count) as u64);
    (0..count).map(move |_| random.f32() - 0.5)
}

/// One batch of named tensors, in heap memory and again with those in `shared` from `alloc`.
fn check_same_bits<T: Element>(world: &World, op: Op, shared: &[bool], make: fn(f32) -> T) {
    let counts = [300_001, 3, 0, 5000];
    let mut plain = counts.map(|count| noise(world, count).map(make).collect::<Vec<T>>());
    let (mut copies, mut memory) = (plain.clone(), world.alloc::<T>(400_000).unwrap());
    let mut rest = &mut memory[1..];
    let mut mixed: Vec<&mut [T]> = Vec::new();
    for (copy, &is_shared) in copies.iter_mut().zip(shared) {
        let place = rest.split_off_mut(..copy.len()).unwrap();
        place.copy_from_slice(copy);
        mixed.push(if is_shared { place } else { copy });
    }
    let reduce = |tensors: Vec<&mut [T]>| {
        let done =
            world.scope(|scope| Ok(scope.submit("all").grouped_allreduce(tensors, op)?.wait()?));
        done.unwrap().concat()
    };
    let found = reduce(mixed);
    let expected = reduce(plain.iter_mut().map(|tensor| &mut tensor[..]).collect());
    assert!(bytemuck::cast_slice::<T, u8>(&found) == bytemuck::cast_slice::<T, u8>(&expected));
}

#[test]
fn named_tensors_get_the_same_bits_shared_or_not() {
    as_rank(|| {
        let world = halay::init().unwrap();
        check_same_bits(&world, Op::Average, &[true; 4], |x| x);
        assert_eq!(world.counters().shared_bytes, 4 * 305_004);
        check_same_bits(&world, Op::Average, &[true; 4], bf16::from_f32);
        check_same_bits(&world, Op::Min, &[true; 4], |x| (x * 1e4) as i16);
        let before = world.counters().shared_bytes;
        check_same_bits(&world, Op::Sum, &[world.rank() > 0, false, true, true], f64::from);
        assert_eq!(world.counters().shared_bytes - before, 8 * 5000);
    });
    for size in [2, 3, 5, 8] {
        Job::new(size).succeed();
    }
}

#[test]
fn ordered_calls_find_shared_buffers_after_others_and_as_they_grow() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut heap = vec![0u32; 10_000];
        (0..20).for_each(|_| world.allreduce(&mut heap, Op::Sum).unwrap());
        for count in (0..16).map(|_| 10_000).chain([2_000_000, 7777]) {
            let (mut buffer, before) = (world.alloc::<u32>(count).unwrap(), world.counters());
            buffer
                .iter_mut()
                .zip(world.rank() as u32..)
                .for_each(|(element, value)| *element = value);
            world.allreduce(&mut buffer, Op::Sum).unwrap();
            assert!(buffer.iter().zip(0..).all(|(&sum, index)| sum == 3 * index + 3));
            let shared = world.counters().shared_bytes - before.shared_bytes;
            let expected = if given("HALAY_TRANSPORT") == "shm" { 4 * count as u64 } else { 0 };
            assert!(count == 10_000 || shared == expected);
        }
    });
    for transport in crate::job::TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn buffers_that_cannot_be_shared_are_copied() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let limit = |resource, most| {
            setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })
        };
        world.allreduce(&mut 0u8, Op::Sum).unwrap();
        let is_limited = |how| world.rank() == 1 && given("LIMIT") == how;
        if is_limited("file size") {
            limit(Resource::Fsize, 4096).unwrap();
        }
        let mut buffer = world.alloc::<u32>(100_000).unwrap();
        if is_limited("descriptors") {
            // As many as a poll may watch, and none that is free.
            limit(Resource::Nofile, 3).unwrap();
        }
        buffer.fill(1);
        (0..3).for_each(|_| world.allreduce(&mut buffer, Op::Sum).unwrap());
        assert!(buffer.iter().all(|&sum| sum == 8));
        assert_eq!(world.counters().shared_bytes, 0);
    });
    assert_eq!(Job::new(2).set("LIMIT", "file size").succeed(), ["", ""]);
    let said = &Job::new(2).set("LIMIT", "descriptors").succeed()[1];
    assert_says(said, "cannot map the buffers of rank 0");
    assert_eq!(said.lines().count(), 1);
}

#[test]
fn a_rank_that_wakes_after_a_failure_cannot_write_to_a_buffer_that_was_given_back() {
    as_rank(|| {
        let world = halay::init().unwrap();
        // Nearly all of the time goes to reducing, so that is where the rank freezes.
        let mut buffer = world.alloc::<f32>(16 << 20).unwrap();
        buffer.fill(1.0);
        world.allreduce(&mut buffer, Op::Max).unwrap();
        eprintln!("running");
        let error = (0..).find_map(|_| world.allreduce(&mut buffer, Op::Max).err()).unwrap();
        assert!(matches!(error.kind(), ErrorKind::PeerLost));
        buffer.fill(0.0);
        eprintln!("failed");
        await_release();
        assert!(buffer.iter().all(|&element| element == 0.0));
    });
    let mut ranks = Job::new(2).set("HALAY_PEER_TIMEOUT", 2).start();
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("running"));
    ranks[1].signal(Signal::STOP);
    ranks[0].await_line("failed");
    ranks[1].signal(Signal::CONT);
    ranks[1].await_line("failed");
    for mut rank in ranks {
        rank.release();
        rank.succeed();
    }
}
