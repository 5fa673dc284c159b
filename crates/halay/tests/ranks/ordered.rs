//! Ordered calls give the right numbers, and the same bytes on every rank.

use std::sync::mpsc;
use std::thread;

use halay::{Builder, DType, ErrorKind, Op, World, bf16, f16};
use halay_core::Algorithm;

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, await_release, given};
use crate::reference::{Case, Number, digest};

/// More than twice what one step moves on one host, so each rank's block has several chunks.
const LONG_BLOCK_BYTES: usize = 530_000;

/// One world after another in the same process, for each value of `HALAY_ALGO`.
fn with_each_algorithm(mut work: impl FnMut(&World)) {
    for name in Algorithm::ALL.iter().map(|algorithm| algorithm.name()).chain(["auto"]) {
        let world = Builder::new().set("HALAY_ALGO", name).init().unwrap();
        let route = world.route(DType::F32, Op::Sum, 1);
        assert!(name == "auto" || route.algorithm() == name, "{route}");
        assert!(world.size() == 1 || route.transport() == given("HALAY_TRANSPORT"));
        work(&world);
    }
}

/// All ranks must print the same.
fn succeed_alike(sizes: &[usize]) {
    for (&size, transport) in sizes.iter().flat_map(|size| TRANSPORTS.map(|name| (size, name))) {
        let outputs = Job::new(size).set("HALAY_TRANSPORT", transport).succeed();
        assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:#?}");
    }
}

fn reduce_every_way<T: Number>(world: &World) {
    let (rank, size) = (world.rank(), world.size());
    let mut seen = 0;
    for (turn, &op) in Op::ELEMENTWISE.iter().enumerate() {
        let case = Case::<T>::new(op, size);
        let long = (size * LONG_BLOCK_BYTES / size_of::<T>()) | 1;
        for (length, offset) in [(0, 0), (1, 0), (size - 1, 1), (1001, 0), (4099, 3), (long, 1)] {
            let context = (world.route(T::DTYPE, op, length), T::DTYPE, op, length);
            // The offset takes the data off every boundary but its element's.
            let mut input = [vec![T::zeroed(); offset], case.input(rank, length)].concat();
            let mut output = vec![T::zeroed(); length + 2];
            // Ranks need not agree on whether they work in place.
            for in_place in
                if length == long { vec![(turn + rank) % 2 == 0] } else { vec![false, true] }
            {
                let result = if in_place {
                    world.allreduce(&mut input[offset..], op).unwrap();
                    &input[offset..]
                } else {
                    world.allreduce_into(&input[offset..], &mut output[1..=length], op).unwrap();
                    assert_eq!([output[0], output[length + 1]], [T::zeroed(); 2]);
                    &output[1..=length]
                };
                case.check(result, &context);
                seen = digest(seen, result);
            }
        }
    }
    eprintln!("{} {seen:x}", T::DTYPE);
}

#[test]
fn every_type_operation_algorithm_and_length_matches_the_reference() {
    as_rank(|| {
        with_each_algorithm(|world| {
            macro_rules! each {
                ($($type:ty),*) => { $(reduce_every_way::<$type>(world);)* };
            }
            each!(f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64);
        });
    });
    succeed_alike(&[1, 2, 3, 5, 8]);
}

#[test]
fn ranks_agree_on_bytes_that_depend_on_the_order() {
    as_rank(|| {
        with_each_algorithm(|world| {
            let nan = f32::from_bits(0xffc0_0001 + world.rank() as u32);
            let values = [1e8, 1.0, -1e8, 1.0, 0.0, -0.0, 1e-45, nan];
            for &op in Op::ELEMENTWISE {
                let mut random = fastrand::Rng::with_seed(world.rank() as u64);
                let mut data: Vec<f32> = (0..5000).map(|_| values[random.usize(..8)]).collect();
                world.allreduce(&mut data, op).unwrap();
                assert!(
                    data.iter()
                        .filter(|value| value.is_nan())
                        .all(|nan| nan.to_bits() == 0x7fc0_0000)
                );
                eprintln!("{:x}", digest(0, &data));
            }
        });
    });
    succeed_alike(&[3, 4, 7]);
}

#[test]
fn averages_neither_overflow_nor_vanish() {
    as_rank(|| {
        with_each_algorithm(|world| {
            let first = world.rank() == 0;
            let expected = [30000.0, 0.5f32.powi(24), f32::INFINITY].map(f16::from_f32);
            let mut halves =
                [expected[0], expected[1], if first { f16::INFINITY } else { f16::ONE }];
            world.allreduce(&mut halves, Op::Average).unwrap();
            assert_eq!(halves, expected);

            let own = if first { 1 } else { 2 };
            let mut integers = [own, -own, i64::MAX, i64::MIN];
            world.allreduce(&mut integers, Op::Average).unwrap();
            assert_eq!(integers, [1, -1, i64::MAX, i64::MIN]);
        });
    });
    succeed_alike(&[3, 4]);
}

#[test]
fn a_broadcast_reaches_everyone_from_every_root() {
    as_rank(|| {
        let world = halay::init().unwrap();
        for (root, length) in
            (0..world.size()).flat_map(|root| [0, 1, 777, 1_000_003].map(|length| (root, length)))
        {
            let case = Case::<u16>::new(Op::Sum, world.size());
            let mut data = case.input(world.rank(), length);
            world.broadcast(&mut data, root).unwrap();
            assert!(data == case.input(root, length), "{length} from {root}");
        }
    });
    succeed_alike(&[1, 2, 3, 5, 8]);
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_rank_enters() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 3 {
            await_release();
        }
        world.barrier().unwrap();
        eprintln!("through");
    });
    let mut ranks = Job::new(6).set("HALAY_STALL_WARN", 0.05).start();
    for rank in [0, 1, 2, 4, 5] {
        assert_says(ranks[rank].await_line("has waited"), "in barrier (call 1)");
    }
    ranks[3].release();
    ranks.into_iter().for_each(|rank| assert_says(rank.succeed(), "through"));
}

#[test]
fn sixty_five_ranks_form_a_deep_tree() {
    as_rank(|| {
        let world = halay::init().unwrap();
        assert_eq!((world.local_rank(), world.local_size()), (world.rank(), 65));
        let case = Case::<f32>::new(Op::Sum, 65);
        let pending =
            world.submit("named").allreduce(case.input(world.rank(), 10_000), Op::Sum).unwrap();
        let mut ordered = case.input(world.rank(), 100_000);
        world.allreduce(&mut ordered, Op::Sum).unwrap();
        case.check(&ordered, "ordered");
        case.check(&pending.wait().unwrap(), "named");
    });
    succeed_alike(&[65]);
}

#[test]
fn refused_arguments_leave_the_world_working() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            let error = world.broadcast(&mut 0u8, 2).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidCall);
            assert_says(error, "no root 2");
            let error = world.allreduce_into(&[0u8; 3], &mut [0; 4], Op::Sum).unwrap_err();
            assert_says(error, "the output has 4 elements, but this call needs 3");
        }
        let (sender, receiver) = mpsc::channel();
        let clone = world.clone();
        thread::spawn(move || sender.send(clone.barrier()));
        receiver.recv().unwrap().unwrap();
        assert_eq!(world.counters().ordered_calls, 1);
    });
    Job::new(2).succeed();
}

#[test]
fn the_call_after_a_refused_one_is_not_taken_for_it() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut total = [0u8; 2];
        world.allreduce_into(&[1], &mut total, Op::Sum).unwrap_err();
        world.allreduce_into(&[1, 1], &mut total, Op::Sum).unwrap();
        assert_eq!(total, [2, 2]);

        if world.rank() == 1 {
            world.allreduce_into(&[1], &mut total, Op::Sum).unwrap_err();
        }
        let error = world.allreduce_into(&[10, 10], &mut total, Op::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_says(error, "rank 1 went on after its arguments for a call were refused");
    });
    Job::new(2).succeed();
}

#[test]
fn copies_too_large_for_the_cache_arrive_whole_at_any_alignment() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (rank, size, piece) = (world.rank(), world.size(), (8 << 20) + 37);
        let of = |rank: usize| Vec::from_iter((0..size * piece).map(|at| (at % 251 + rank) as u8));
        let (own, all) = (of(rank), Vec::from_iter((0..size).map(of)));
        let mut buffer = vec![0; size * piece + 3];
        let output = &mut buffer[3..];
        world.allgather_into(&own[..piece], &mut *output).unwrap();
        assert!(output.chunks(piece).zip(&all).all(|(got, sent)| got == &sent[..piece]));
        world.alltoall_into(&own[..], &mut *output).unwrap();
        let mine = rank * piece..(rank + 1) * piece;
        assert!(output.chunks(piece).zip(&all).all(|(got, sent)| got == &sent[mine.clone()]));
        output.copy_from_slice(&own);
        world.broadcast(&mut *output, 1).unwrap();
        assert!(output == all[1]);
    });
    succeed_alike(&[2, 3]);
}

#[test]
fn a_reduction_too_large_for_the_cache_has_the_same_bits_in_place_and_apart() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let count = (4 << 20) + 37;
        let own = Vec::from_iter((0..count).map(|at| (at % 251 + world.rank()) as f32 / 7.0));
        let mut buffer = vec![0.0; count + 3];
        for op in [Op::Sum, Op::Average] {
            let mut in_place = own.clone();
            world.allreduce(&mut in_place, op).unwrap();
            world.allreduce_into(&own[..], &mut buffer[3..], op).unwrap();
            assert!(buffer[3..] == in_place && in_place != own && buffer[..3] == [0.0; 3]);
        }
    });
    Job::new(2).succeed();
}
