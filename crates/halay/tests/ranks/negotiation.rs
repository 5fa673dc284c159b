//! The cache and priorities, as a program sees them.

use halay::Op;

use crate::job::{Job, as_rank, given};

#[test]
fn a_repeated_step_puts_no_names_on_the_wire() {
    const NAME_BYTES: u64 = 1000;
    as_rank(|| {
        let world = halay::init().unwrap();
        let step = || {
            let before = world.counters().negotiation_bytes;
            let submit =
                |tensor| world.submit(format!("{tensor:1000}")).allreduce(1u8, Op::Sum).unwrap();
            Vec::from_iter((0..10).map(submit))
                .into_iter()
                .for_each(|pending| _ = pending.wait().unwrap());
            world.counters().negotiation_bytes - before
        };
        assert!(step() > 10 * NAME_BYTES);
        let (repeated, hits) = (step(), world.counters().cache_hits);
        match given("HALAY_CACHE_ENTRIES").as_str() {
            "0" => {
                assert!(repeated > 10 * NAME_BYTES && hits == 0, "{repeated} bytes, {hits} hits")
            }
            _ => assert!(repeated < NAME_BYTES && hits == 10, "{repeated} bytes, {hits} hits"),
        }
    });
    for entries in ["", "0"] {
        Job::new(3).set("HALAY_CACHE_ENTRIES", entries).succeed();
    }
}

#[test]
fn of_calls_that_become_ready_together_the_most_urgent_goes_first() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            // Joining makes all of rank 0's calls ready at one moment.
            world.barrier().unwrap();
            return assert_eq!(world.join(), Ok(0));
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        world.start_timeline(&path).unwrap();
        let submit = |priority: i32| {
            world.submit(priority.to_string()).priority(priority).allreduce(1u8, Op::Sum).unwrap()
        };
        let pending = [0, -3, 7, -9, 2].map(submit);
        world.barrier().unwrap();
        pending.into_iter().for_each(|pending| _ = pending.wait().unwrap());
        world.join().unwrap();
        world.stop_timeline().unwrap();

        let events = crate::timeline::read(&path);
        let order: Vec<_> =
            events.iter().filter_map(|event| event["args"]["tensor"].as_str()).collect();
        assert_eq!(order, ["7", "2", "0", "-3", "-9"]);
    });
    Job::new(2).set("HALAY_FUSION_BYTES", 0).succeed();
}
