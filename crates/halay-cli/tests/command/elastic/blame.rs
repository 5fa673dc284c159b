//! The launcher's last line names the rank at fault, and not the first of its victims to exit.

use std::time::Duration;
use std::{env, thread};

use halay::Op;
use halay::checkpoint::Snapshot;
use halay::elastic::Member;
use rustix::process::{Signal, getpid, kill_process};

use super::Site;
use super::trainee::as_rank;
use crate::harness::{Running, finish};

fn hang() {
    thread::sleep(Duration::from_secs(600));
}

fn freeze() {
    kill_process(getpid(), Signal::STOP).unwrap();
    // The signal may go to another thread, and let this one run on for a moment.
    hang();
}

fn fault() -> String {
    env::var("FAULT").unwrap()
}

/// Runs a job on three hosts for each `FAULT`, all at once, and checks how its last line starts.
#[track_caller]
fn assert_last_lines(flags: &str, cases: &[(&str, &str)]) {
    let site = Site::offering("");
    let start =
        |(fault, _): &(&str, &str)| site.start(&format!("-H a,b:2,c {flags} -x FAULT={fault}"));
    let jobs: Vec<Running> = cases.iter().map(start).collect();
    for (job, (fault, expected)) in jobs.into_iter().zip(cases) {
        let done = job.finish();
        let last = done.stderr.last().and_then(|line| line.strip_prefix("halay: "));
        let is_right = done.code == Some(1) && last.is_some_and(|line| line.starts_with(expected));
        assert!(is_right, "{fault}: {done:#?}");
    }
}

#[test]
fn a_rank_that_hangs_in_its_own_code() {
    as_rank(|| {
        let world = halay::init()?;
        world.barrier()?;
        match (&fault()[..], world.rank()) {
            ("ordered" | "named" | "caught", 2) | ("two", 1 | 2) => hang(),
            ("ordered" | "two", _) => world.allreduce(&mut vec![0u8; 1 << 20], Op::Max)?,
            ("caught", _) => _ = world.barrier(),
            ("named", _) => _ = world.submit("w").allreduce(1u32, Op::Sum)?.wait()?,
            (_, rank) => _ = world.submit(format!("w{rank}")).allreduce(1u32, Op::Sum)?.wait()?,
        }
        Ok(())
    });
    let one = "rank 2 (b) failed first: the others waited in vain";
    let cases = [
        ("ordered", one),
        ("named", one),
        ("caught", one),
        ("two", "ranks 1-2 (b) failed first"),
        ("misspelt", "the ranks waited for each other"),
    ];
    assert_last_lines("-x HALAY_STALL_TIMEOUT=3", &cases);
}

#[test]
fn workers_that_wait_for_each_other() {
    as_rank(|| {
        Member::join(halay::Builder::new())?.run(&mut Snapshot::default(), |member, _| {
            let call = member.world().submit(format!("w{}", member.world().rank()));
            Ok(call.allreduce(1u32, Op::Sum)?.wait()?)
        })?;
        Ok(())
    });
    let cases = [("", "the ranks waited for each other")];
    assert_last_lines("--min-np 2 -x HALAY_STALL_TIMEOUT=3", &cases);
}

#[test]
fn a_rank_that_leaves_early_or_freezes_after_its_last_call() {
    as_rank(|| {
        let world = halay::init()?;
        world.barrier()?;
        match (&fault()[..], world.rank()) {
            ("leaves", 3) => {}
            ("freezes", 3) => {
                world.shutdown();
                freeze();
            }
            _ => {
                // Rank 3 has left by the time that this fails.
                let outcome = world.barrier();
                if fault() == "leaves" {
                    outcome?;
                }
            }
        }
        Ok(())
    });
    let cases = [
        ("leaves", "rank 3 (c) failed first: "),
        ("freezes", "rank 3 (c) failed first: it is frozen"),
    ];
    assert_last_lines("-x HALAY_PEER_TIMEOUT=4", &cases);
}

#[test]
fn a_tests_ranks_do_not_wait_for_each_other_for_long() {
    as_rank(|| {
        let limits = halay::testing::run(1, |world| world.as_ref().job().settings.stall_timeout);
        println!("limit {limits:?}");
        Ok(())
    });
    for (flags, limit) in [("", "[Some(20s)]"), ("-x HALAY_STALL_TIMEOUT=0", "[None]")] {
        let lines = finish(&mut Site::offering("").command(&format!("-np 1 {flags}"))).succeeded();
        assert!(lines.contains(&format!("[0] limit {limit}")), "{lines:?}");
    }
}

#[test]
fn a_rank_that_never_calls_init() {
    as_rank(|| {
        match (&fault()[..], &env::var("HALAY_RANK")?[..]) {
            ("hangs", "3") | ("first", "0") | ("host", "1" | "2") => hang(),
            ("freezes", "3") => freeze(),
            ("exits", "3") | ("first-exits", "0") => {}
            _ => _ = halay::Builder::new().set("HALAY_START_TIMEOUT", 4).init()?,
        }
        Ok(())
    });
    let (first, last) = ("rank 0 (a) failed first", "rank 3 (c) failed first");
    let cases = [
        ("hangs", last),
        ("freezes", last),
        ("exits", last),
        ("first", first),
        ("first-exits", first),
        ("host", "rank 1 (b) failed first"),
    ];
    assert_last_lines("", &cases);
}

#[test]
fn a_test_inside_a_rank_tells_the_launcher_nothing() {
    as_rank(|| {
        halay::testing::run(2, |world| match world.rank() {
            0 => assert!(world.barrier().is_err()),
            _ => world.abort("only a test"),
        });
        let world = halay::init()?;
        world.barrier()?;
        if world.rank() == 1 {
            thread::sleep(Duration::from_millis(1500));
        }
        Ok(())
    });
    finish(&mut Site::offering("").command("-np 2")).succeeded();
}
