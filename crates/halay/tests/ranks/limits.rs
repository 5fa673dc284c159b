//! Arguments that are refused at once, on the rank that gave them, with the world still working.

use halay::{Error, ErrorKind, Op, Reduction, Shaped};

use crate::job::{Job, as_rank, assert_says};

#[track_caller]
fn refused<T>(outcome: Result<T, impl Into<Error>>, expected: &str) {
    let error = outcome.err().unwrap().into();
    assert_eq!(error.kind(), ErrorKind::InvalidCall, "{error}");
    assert_says(error, expected);
}

#[test]
fn bad_arguments_are_refused_with_their_cause() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 0 {
            let sum = |shape: &[usize]| world.allreduce(&mut Shaped::new(1f32, shape), Op::Sum);
            refused(sum(&[1; 65]), "the shape has 65 dimensions, and the limit is 64");
            refused(sum(&[2, 3]), "the shape [2, 3] does not fit 1 elements");
            refused(sum(&[1 << 40, 1 << 40]), "does not fit");
            refused(world.allreduce(&mut 1u8, Op::Adasum), "only to an allreduce of floats");
            refused(world.reduce(&mut 1f32, Op::Adasum, 0), "only to an allreduce of floats");
            refused(
                world.allreduce(&mut 1f32, Reduction::new(Op::Sum).prescale(f64::NAN)),
                "scale factor",
            );
            refused(world.alltoall(&[0u8; 3], None), "3 rows do not divide among 2 ranks");
            refused(world.alltoall(&[0u8; 3], Some(&[3])), "1 splits for 2 ranks");
            refused(world.scatter(&[0u8; 3], Some(&[usize::MAX, 2]), 0), "there are only 3 rows");
            refused(world.alltoall_into(&[0u8; 3], &mut [0; 3]), "3 elements do not divide");
            refused(
                world.allgather_into(&[0u8; 3], &mut [0; 5]),
                "has 5 elements, but this call needs 6",
            );
            refused(world.scatter_into(&[0u8; 3], &mut [0; 1], 0), "the input has 3 elements");
            refused(world.reduce_scatter_into(&[0u8; 3], &mut [0; 1], Op::Sum), "needs 2");
            refused(world.gather(&0u8, 2), "there is no root 2");
            refused(world.send(&0u8, 0), "cannot send to itself");
            refused(world.receive(&mut 0u8, 2), "there is no rank 2");
            refused(world.process_set([]), "at least one rank");
            refused(world.process_set([1, 0, 1]), "rank 1 is listed twice");
            refused(world.process_set(0..usize::MAX), "there is no rank 2");
            refused(world.remove(), "cannot be removed");
            refused(
                world.submit("g").grouped_allreduce(vec![0u8; 16_385], Op::Sum),
                "16384 tensors",
            );
        }
        // The largest call that is allowed still fits a message.
        let largest = vec![Shaped::new(1u8, [1; 64]); 16_384];
        let sums =
            world.submit("é".repeat(512)).grouped_allreduce(largest, Op::Sum).unwrap().wait();
        assert!(sums.unwrap().into_iter().all(|sum| sum.into_inner() == 2));
    });
    Job::new(2).succeed();
}

#[test]
fn a_rank_may_have_only_so_many_calls_pending() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 0 {
            let submit = |name: usize| world.submit(name.to_string()).barrier().map(drop);
            (0..1 << 20).try_for_each(submit).unwrap();
            refused(submit(1 << 20), "1048576 calls are pending, which is the limit");
        }
        world.barrier().unwrap();
    });
    Job::new(2).succeed();
}

#[test]
fn a_rank_may_be_in_only_so_many_sets() {
    as_rank(|| {
        let hard = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
        let limit = rustix::process::Rlimit { current: hard, maximum: hard };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let world = halay::init().unwrap();
        let sets: Vec<_> = (0..1024).map(|_| world.process_set([0]).unwrap().unwrap()).collect();
        refused(world.process_set([0]), "in 1024 sets, which is the limit");
        sets[5].remove().unwrap();
        world.process_set([0]).unwrap();
    });
    Job::new(1).succeed();
}

#[test]
fn every_rank_makes_room_for_a_link_to_each_other() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    as_rank(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(24), ..getrlimit(Resource::Nofile) })
            .unwrap();
        let world = halay::init().unwrap();
        let named = world.submit("all").alltoall(vec![0i32; 12], None).unwrap();
        world.alltoall(&[0i32; 12], None).unwrap();
        named.wait().unwrap();
    });
    Job::new(12).succeed();
}
