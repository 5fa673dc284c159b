//! What a rank costs beyond its work: memory, idle time, and what it leaves behind.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;
use std::{fs, thread};

use halay::Op;
use rustix::time::{ClockId, clock_gettime};

use crate::job::{Job, TRANSPORTS, as_rank, given};

fn status_kib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn reducing_a_gibibyte_takes_under_64_mib_more() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut data = vec![1u32; 1 << 28];
        world.allreduce(&mut data, Op::Sum).unwrap();
        let mut data = world.submit("w").allreduce(data, Op::Sum).unwrap().wait().unwrap();
        world.allreduce(&mut data[..1 << 25], Op::Average).unwrap();
        assert!(data.chunks(1024).all(|chunk| chunk == [4; 1024]));
        // This counts the whole process, its code and shared memory included.
        let beyond_kib = status_kib("VmHWM:") - (1 << 20);
        assert!(beyond_kib < 64 << 10, "{beyond_kib} KiB");
        eprintln!("{beyond_kib} KiB beyond the buffer");
    });
    for transport in TRANSPORTS {
        eprintln!("{transport}: {:?}", Job::new(2).set("HALAY_TRANSPORT", transport).succeed());
    }
}

#[test]
fn an_idle_or_waiting_rank_uses_under_one_percent_of_a_core() {
    const IDLE: Duration = Duration::from_secs(2);
    as_rank(|| {
        let world = halay::init().unwrap();
        let step = || {
            let pending = world.submit("w").allreduce(1u8, Op::Sum).unwrap();
            world.barrier().unwrap();
            pending.wait().unwrap();
        };
        step();
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = used();
        // Rank 0 is idle, and rank 1 waits for it in both styles.
        if world.rank() == 0 {
            thread::sleep(IDLE);
        }
        step();
        let used = used() - before;
        assert!(used < IDLE / 100, "{used:?} over {}", given("HALAY_TRANSPORT"));
        eprintln!("{used:?} of processor time");
    });
    for transport in TRANSPORTS {
        eprintln!("{transport}: {:?}", Job::new(2).set("HALAY_TRANSPORT", transport).succeed());
    }
}

#[test]
fn a_world_leaves_no_descriptor_or_mapping_behind() {
    as_rank(|| {
        let held = || {
            let segments =
                fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:halay").count();
            (fs::read_dir("/proc/self/fd").unwrap().count(), segments)
        };
        // With its signal feature on, tokio keeps one socket pair for the whole process.
        drop(halay::init().unwrap());
        let before = held();
        for _ in 0..20 {
            let world = halay::init().unwrap();
            world.submit("w").allreduce(1u8, Op::Sum).unwrap().wait().unwrap();
            world.barrier().unwrap();
            assert_ne!(held(), before);
        }
        assert_eq!(held(), before);
    });
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_million_steps_leave_memory_flat() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let is_fresh = given("NAMES") == "fresh";
        // Steps overlap, so that a loaded machine gets through them in good time.
        let mut window = VecDeque::new();
        let mut run = |steps: Range<u32>| {
            for step in steps {
                let name = if is_fresh { step } else { step % 100 };
                window
                    .push_back(world.submit(format!("t{name}")).allreduce(step, Op::Sum).unwrap());
                if window.len() == 50 {
                    assert_eq!(window.pop_front().unwrap().wait().unwrap(), 2 * (step - 49));
                }
            }
            status_kib("RssAnon:")
        };
        let (early_kib, late_kib) = (run(0..100_000), run(100_000..1_100_000));
        // That is under two bytes a step.
        assert!(late_kib < early_kib + 1900, "from {early_kib} to {late_kib} KiB");
        eprintln!("from {early_kib} to {late_kib} KiB");
        window.into_iter().for_each(|pending| _ = pending.wait().unwrap());
    });
    for names in ["fresh", "repeated"] {
        eprintln!("{names}: {:?}", Job::new(2).set("NAMES", names).succeed());
    }
}
