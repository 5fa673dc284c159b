//! Ranks that make different calls all get an error that says who sent what.

use halay::{Error, ErrorKind, Op, World};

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
        assert_says(world.submit("w").allreduce(0u8, Op::Sum).unwrap_err(), "on rank 3");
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
