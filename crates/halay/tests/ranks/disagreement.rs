//! Ranks that make different calls all get an error that says who sent what.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use halay::{Compression, Error, ErrorKind, Failed, Op, Reduction, Shaped, World};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, given};

const SIZE: usize = 5;
const ODD_RANK: usize = 3;

fn ordered_call(world: &World, call: &str) -> Result<(), Error> {
    match call {
        "usual" => world.allreduce(&mut [1f32; 8], Op::Sum),
        "longer" => world.allreduce(&mut [1f32; 9], Op::Sum),
        // This takes another algorithm, whose schedule never meets the others'.
        "huge" => world.allreduce(&mut vec![1f32; 4_000_000], Op::Sum),
        "empty" => world.allreduce(&mut [1f32; 0], Op::Sum),
        "integers" => world.allreduce(&mut [1i32; 8], Op::Sum),
        "max" => world.allreduce(&mut [1f32; 8], Op::Max),
        "scaled" => world.allreduce(&mut [1f32; 8], Reduction::new(Op::Sum).prescale(2.0)),
        "gather" => world.allgather(&[1f32; 8]).map(drop),
        "barrier" => world.barrier(),
        // A rank that needs nothing from the odd one learns at its next call.
        root => {
            world.broadcast(&mut [1f32; 8], root.parse().unwrap()).and_then(|()| world.barrier())
        }
    }
}

#[test]
fn an_ordered_mismatch_fails_every_rank_for_good() {
    as_rank(|| {
        let world = halay::init().unwrap();
        (0..3).for_each(|_| ordered_call(&world, "usual").unwrap());
        let error =
            ordered_call(&world, &given(if world.rank() == ODD_RANK { "ODD" } else { "MOST" }))
                .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        eprintln!("{error}");
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
        assert_says(
            world.submit("w").allreduce(0u8, Op::Sum).unwrap_err(),
            "the same ordered calls",
        );
    });
    let cases = [
        ("usual", "longer", ["disagree on the length", "9 on rank 3", "8 on rank"]),
        ("usual", "huge", ["disagree on the length", "4000000 on rank 3", "8 on rank"]),
        ("usual", "empty", ["disagree on the length", "0 on rank 3", "8 on rank"]),
        ("usual", "integers", ["disagree on the type", "i32 on rank 3", "f32 on rank"]),
        ("usual", "max", ["disagree on the operation", "max on rank 3", "sum on rank"]),
        (
            "usual",
            "barrier",
            ["different calls", "barrier (call 4) on rank 3", "sum of 8 f32) on rank"],
        ),
        ("usual", "scaled", ["disagree on the shape, scaling or compression", " 3 ", "call 4"]),
        ("usual", "gather", ["different calls", "(call 4, rows of 1 f32) on rank 3", "sum of 8"]),
        // The other rank may have got as far as the barrier.
        ("0", "1", ["different calls", "from root 1) on rank 3", "the same ordered calls"]),
    ];
    for (transport, (most, odd, phrases)) in
        TRANSPORTS.into_iter().flat_map(|name| cases.map(|case| (name, case)))
    {
        let job =
            Job::new(SIZE).set("HALAY_TRANSPORT", transport).set("MOST", most).set("ODD", odd);
        for output in job.succeed() {
            phrases.iter().for_each(|phrase| assert_says(&output, phrase));
        }
    }
}

#[test]
fn two_roots_learn_of_each_other_in_that_very_broadcast() {
    as_rank(|| {
        let world = halay::init().unwrap();
        (0..50).for_each(|step| world.broadcast(&mut 0u8, step / 9 % 2).unwrap());
        eprintln!("{}", world.broadcast(&mut 0u8, world.rank()).unwrap_err());
    });
    for output in Job::new(2).succeed() {
        assert_says(&output, "broadcast (call 51, 1 u8 from root 0) on rank 0");
        assert_says(&output, "broadcast (call 51, 1 u8 from root 1) on rank 1");
    }
}

#[test]
fn after_a_hundred_cached_steps_a_change_is_still_refused() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let odd = world.rank() == ODD_RANK;
        let tensor = |shape: [usize; 2]| Shaped::new(vec![1f32; shape[0] * shape[1]], shape);
        let reduce =
            |shape, how: Reduction| world.submit("w").allreduce(tensor(shape), how).unwrap().wait();
        let spread = |root| world.submit("b").broadcast(tensor([2, 3]), root).unwrap().wait();
        let sum = Reduction::new(Op::Sum);
        let good_step = || {
            assert_eq!(reduce([2, 3], sum).unwrap().into_inner(), [5.0; 6]);
            spread(0).unwrap();
        };
        (0..100).for_each(|_| good_step());
        assert_eq!(world.counters().cache_hits, 198);

        let refused = |failed: Failed<Shaped<Vec<f32>>>, field: &str, most: &str, other: &str| {
            assert_says(
                &failed,
                &format!("the {field}: {most} on ranks 0-2, 4; {other} on rank 3;"),
            );
            assert!(failed.into_buffer().into_inner().iter().all(|&value| value == 1.0));
            good_step();
        };
        for (shape, how, field, most, other) in [
            ([2, 4], sum, "shape", "[2, 3]", "[2, 4]"),
            ([3, 2], sum, "shape", "[2, 3]", "[3, 2]"),
            ([2, 3], Op::Max.into(), "operation", "sum", "max"),
            ([2, 3], sum.prescale(0.5), "prescale factor", "1", "0.5"),
            ([2, 3], sum.postscale(2.0), "postscale factor", "1", "2"),
            ([2, 3], sum.compress(Compression::BF16), "compression", "none", "bf16"),
        ] {
            let outcome = if odd { reduce(shape, how) } else { reduce([2, 3], sum) };
            refused(outcome.unwrap_err(), field, most, other);
        }
        refused(spread(usize::from(odd)).unwrap_err(), "root", "0", "1");
        if odd {
            let integers = Shaped::new([1i32; 6], [2, 3]);
            let failed = world.submit("w").allreduce(integers, sum).unwrap().wait().unwrap_err();
            assert_says(failed, "the type: f32 on ranks 0-2, 4; i32 on rank 3");
            good_step();
        } else {
            refused(reduce([2, 3], sum).unwrap_err(), "type", "f32", "i32");
        }
    });
    Job::new(SIZE).succeed();
}

#[test]
fn groups_and_gathers_say_what_differs() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let odd = usize::from(world.rank() == ODD_RANK);
        let group = |lengths: &[usize]| {
            let members = lengths.iter().map(|&length| vec![1u8; length]).collect();
            world.submit("g").grouped_allreduce(members, Op::Sum).unwrap().wait().unwrap_err()
        };
        assert_says(
            group(&[1, 2 + odd]),
            "the length of the group's tensor 1: 2 on ranks 0-2, 4; 3 on",
        );
        assert_says(
            group(&[1, 1][..1 + odd]),
            "the number of tensors: 1 on ranks 0-2, 4; 2 on rank 3",
        );

        let rows = Shaped::new(vec![0u8; world.rank() * (2 + odd)], [world.rank(), 2 + odd]);
        let failed = world.submit("rows").allgather(rows).unwrap().wait().unwrap_err();
        assert_says(
            failed,
            "allgather \"rows\": ranks disagree on the shape: [any, 2] on ranks 0-2, 4; [any, 3]",
        );

        let error = match odd {
            0 => Error::from(world.submit("x").barrier().unwrap().wait().unwrap_err()),
            _ => world.submit("x").allgather(0u8).unwrap().wait().unwrap_err().into(),
        };
        assert_says(error, "the collective: barrier on ranks 0-2, 4; allgather on rank 3");
    });
    Job::new(SIZE).succeed();
}

#[test]
fn a_message_of_another_length_fails_the_job() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let error = match world.rank() {
            0 => world.send(&[0u8; 3], 2).and_then(|()| world.barrier()),
            1 => world.barrier(),
            _ => world.receive(&mut [0u8; 4], 0),
        };
        assert_says(error.unwrap_err(), "disagree on the length: 3 on rank 0; 4 on rank 2");
    });
    Job::new(3).succeed();
}

#[test]
fn a_value_that_cannot_be_written_or_read_leaves_the_world_working() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut path = PathBuf::from(OsStr::from_bytes(b"\xff"));
        let error = world.broadcast_value(&mut path, 1).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Value, Some(1)));
        assert_says(error, "cannot serialise its value");
        match world.rank() {
            0 => world.send_value("text", 1).unwrap(),
            _ => assert_says(world.receive_value::<u32>(0).unwrap_err(), "as u32"),
        }
        world.barrier().unwrap();
    });
    Job::new(2).succeed();
}

#[test]
fn the_first_rank_and_element_that_are_not_finite_are_named() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut data = vec![1f32; 2000];
        match world.rank() {
            1 => data[1500] = f32::NEG_INFINITY,
            2 => data[3] = f32::NAN,
            _ => {}
        }
        let failed =
            world.submit("w").allreduce(data.clone(), Op::Sum).unwrap().wait().unwrap_err();
        assert_eq!((failed.error().kind(), failed.error().rank()), (ErrorKind::NotFinite, Some(1)));
        assert_says(&failed, "allreduce \"w\": rank 1 (");
        assert_says(&failed, "contributed infinity at element 1500");

        let group = vec![vec![1f32], data[..10].to_vec()];
        let failed =
            world.submit("g").grouped_allreduce(group, Op::Sum).unwrap().wait().unwrap_err();
        assert_says(failed, "NaN at element 3 of the group's tensor 1");
        world.broadcast(&mut data.clone(), 2).unwrap();

        let error = world.allreduce(&mut data[..10], Op::Sum).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::NotFinite, Some(2)));
    });
    Job::new(3).set("HALAY_CHECK_FINITE", 1).succeed();
}

#[test]
fn a_named_mismatch_fails_that_tensor_alone() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let odd = world.rank() == ODD_RANK;
        let submit =
            |name, length, op| world.submit(name).allreduce(vec![1f32; length], op).unwrap();
        let bystander = submit("bias", 8, Op::Sum);

        let failed = submit("w", if odd { 9 } else { 8 }, Op::Sum).wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Mismatch);
        assert_says(
            &failed,
            "allreduce \"w\": ranks disagree on the length: 8 on ranks 0-2, 4; 9 on rank 3",
        );
        assert!(failed.into_buffer().iter().all(|&value| value == 1.0));

        let failed = submit("w", 8, if odd { Op::Min } else { Op::Sum }).wait().unwrap_err();
        assert_says(failed, "disagree on the operation: sum on ranks 0-2, 4; min on rank 3");

        let (mut floats, mut integers) = ([1f32; 8], [1u32; 8]);
        let outcome = world.scope(|scope| {
            match odd {
                true => drop(scope.submit("w").allreduce(&mut integers, Op::Sum)?),
                false => drop(scope.submit("w").allreduce(&mut floats, Op::Sum)?),
            }
            Ok(())
        });
        assert_says(
            outcome.unwrap_err(),
            "disagree on the type: f32 on ranks 0-2, 4; u32 on rank 3",
        );

        assert_eq!(bystander.wait().unwrap(), [5.0; 8]);
        assert_eq!(submit("w", 8, Op::Sum).wait().unwrap(), [5.0; 8]);
        world.barrier().unwrap();
        // A job that ends on a refusal must still deliver it everywhere.
        let failed = submit("last", usize::from(odd), Op::Sum).wait().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Mismatch, "{failed}");
    });
    for transport in TRANSPORTS {
        Job::new(SIZE).set("HALAY_TRANSPORT", transport).succeed();
    }
}
