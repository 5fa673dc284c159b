//! Worlds that come and go.

use std::time::{Duration, Instant};
use std::{fs, thread};

use halay::Op;

use crate::job::{Job, TRANSPORTS, as_rank};

/// Threads, descriptors, shared segments, and all mappings.
fn held() -> [usize; 4] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let segments = maps.matches("memfd:halay").count();
    [entries("/proc/self/task"), entries("/proc/self/fd"), segments, maps.lines().count()]
}

#[test]
fn a_thousand_cycles_of_init_and_shutdown_leak_nothing() {
    /// The C library keeps a few stacks and arenas for the next threads.
    const CACHED_MAPPINGS: usize = 16;
    as_rank(|| {
        let threads = held()[0];
        let cycle = |number: usize| {
            let world = halay::Builder::new()
                .set("HALAY_TRANSPORT", TRANSPORTS[number % 2])
                .init()
                .unwrap();
            assert_eq!(world.submit("w").allreduce(1u8, Op::Sum).unwrap().wait().unwrap(), 2);
            world.barrier().unwrap();
            assert!(held()[0] > threads);
        };
        (0..10).for_each(cycle);
        let before = held();
        (0..1000).for_each(cycle);
        // A thread that has been joined takes a moment to leave the kernel's list.
        let start = Instant::now();
        while held()[0] > threads && start.elapsed() < Duration::from_secs(10) {
            thread::yield_now();
        }
        let after = held();
        assert_eq!(after[..3], [threads, before[1], 0]);
        assert!(after[3] <= before[3] + CACHED_MAPPINGS, "from {before:?} to {after:?}");
        eprintln!("from {before:?} to {after:?}");
    });
    eprintln!("{:?}", Job::new(2).succeed());
}
