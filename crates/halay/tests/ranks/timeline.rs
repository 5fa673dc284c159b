//! The timeline and the counters.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use halay::{ErrorKind, Op, World};
use serde_json::Value;

use crate::job::{Job, as_rank, assert_says, given};

const LATENESS: Duration = Duration::from_millis(20);
/// Ranks' clocks agree only to within a round trip.
const LEAST_WAIT: Duration = Duration::from_millis(15);
const STEPS: u32 = 20;
const ODD_NAME: &str = "\"},\n\\ </script>\u{0}\u{2028}é";

pub fn read(path: &Path) -> Vec<Value> {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn step(world: &World, name: &str) {
    world.submit(name).allreduce([1f32; 100], Op::Sum).unwrap().wait().unwrap();
}

#[test]
fn waiting_for_a_late_rank_is_told_apart_from_protocol_time() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let late: usize = given("LATE").parse().unwrap();
        for _ in 0..STEPS {
            // The late rank's delay starts only when the others have submitted.
            let submit = || world.submit(ODD_NAME).allreduce(1f32, Op::Sum).unwrap();
            let early = (world.rank() != late).then(submit);
            world.barrier().unwrap();
            let pending = early.unwrap_or_else(|| {
                thread::sleep(LATENESS);
                submit()
            });
            pending.wait().unwrap();
        }
        world.barrier().unwrap();
        let counters = world.counters();
        let expected = if world.rank() == late { vec![] } else { vec![&late] };
        assert_eq!(Vec::from_iter(counters.waited_for.keys()), expected);
        assert!(
            counters.waited_for.values().all(|&waited| waited >= STEPS * LEAST_WAIT),
            "{counters:?}"
        );
        assert!(counters.protocol_time > Duration::ZERO);
    });
    // The root, a rank in the middle of the tree, and one below that.
    for late in [0, 8, 9] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        Job::new(10).set("LATE", late).set("HALAY_TIMELINE", path.display()).succeed();
        let events = read(&path);
        let titled =
            |title: &str| Vec::from_iter(events.iter().filter(|event| event["name"] == title));
        let waits = titled(&format!("waiting for rank {late}"));
        assert_eq!(waits.len(), 9 * STEPS as usize);
        assert!(
            waits.iter().all(|wait| wait["dur"].as_f64().unwrap() >= LEAST_WAIT.as_micros() as f64)
        );
        assert_eq!(titled("negotiation").len(), 10 * STEPS as usize);
        assert_eq!(titled("process_name").len(), 10);
        assert!(titled("allreduce").iter().all(|event| event["args"]["tensor"] == ODD_NAME));
    }
}

#[test]
fn rank_0_switches_the_timeline_on_and_off_for_all() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (path, leads) = (folder.path().join("trace.json"), world.rank() == 0);
        step(&world, "before");
        // The others hear of it by another way than the steps take, so rank 0 tries until they have.
        for steps in (0..).map(|doublings| 1 << doublings) {
            if leads {
                world.start_timeline(&path).unwrap();
            }
            (0..steps).for_each(|_| step(&world, "during"));
            world.barrier().unwrap();
            let mut ranks = 0;
            if leads {
                world.stop_timeline().unwrap();
                ranks = read(&path).iter().filter(|event| event["args"]["name"] == "during").count()
                    as u8;
            }
            world.broadcast(&mut ranks, 0).unwrap();
            if ranks == 3 {
                break;
            }
            assert!(steps < 100_000);
        }
        step(&world, "after");
        world.shutdown();
        if leads {
            assert!(
                read(&path)
                    .iter()
                    .filter_map(|event| event["args"]["tensor"].as_str())
                    .all(|name| name == "during")
            );
        }
    });
    Job::new(3).succeed();
}

#[test]
fn a_timeline_stops_at_its_cap_and_stays_whole() {
    as_rank(|| {
        let world = halay::init().unwrap();
        (0..5000).for_each(|_| step(&world, "w"));
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let job = Job::new(2).set("HALAY_TIMELINE", file.path().display());
    assert_says(&job.set("HALAY_TIMELINE_BYTES", "20K").succeed()[0], "has stopped at 20480 bytes");
    assert!((19_000..=20_480).contains(&file.as_file().metadata().unwrap().len()));
    assert!(read(file.path()).len() > 100);
}

#[test]
fn a_timeline_that_cannot_be_written_is_an_error_and_training_goes_on() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let error = world.start_timeline("/no/such/trace.json").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::System);
        assert_says(error, "\"/no/such/trace.json\": No such file");
        world.start_timeline("/dev/full").unwrap();
        step(&world, "w");
        assert_says(world.stop_timeline().unwrap_err(), "No space left");
        step(&world, "w");
    });
    Job::new(1).succeed();
}
