//! Named calls that the program walks away from, by forgetting them or by a panic.

use std::{mem, panic};

use halay::Op;

use crate::job::{Job, as_rank, assert_says, given};

#[test]
fn a_forgotten_call_still_serves_the_other_ranks() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let pending = world.submit("w").allreduce(vec![3u32; 1 << 20], Op::Sum).unwrap();
        match world.rank() {
            0 => mem::forget(pending),
            _ => assert!(pending.wait().unwrap().iter().all(|&sum| sum == 6)),
        }
        // Memory that was freed too soon would be handed out again here.
        let bystander = vec![7u32; 1 << 20];
        world.barrier().unwrap();
        assert!(bystander.iter().all(|&element| element == 7));
        world.shutdown();
    });
    Job::new(2).succeed();
}

#[test]
fn the_other_ranks_quote_a_panic_in_a_scope() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 0 {
            return eprintln!("{}", world.barrier().unwrap_err());
        }
        let doomed = panic::AssertUnwindSafe(|| {
            world.scope::<()>(|_| match given("PAYLOAD").as_str() {
                "literal" => panic!("the loss is NaN"),
                "long" => panic!("{}", "é\n".repeat(1 << 20)),
                _ => panic::panic_any(7),
            })
        });
        panic::set_hook(Box::new(|_| ()));
        assert!(panic::catch_unwind(doomed).is_err());
    });
    for (payload, expected) in [
        ("literal", r#" panicked with "the loss is NaN"; see"#.to_owned()),
        ("long", format!(r#" panicked with "{}"; see"#, r"é\n".repeat(250))),
        ("number", " panicked; see".to_owned()),
    ] {
        assert_says(&Job::new(2).set("PAYLOAD", payload).succeed()[0], &expected);
    }
}
