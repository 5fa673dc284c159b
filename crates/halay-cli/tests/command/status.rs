//! `halay status`, asking jobs of `halay bench`. Other tests' jobs run beside them.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{HALAY, PATIENCE, Process, Running, finish, halay, ranks_of};

pub fn status(arguments: &str) -> Vec<Value> {
    let lines = finish(&mut halay(&format!("status --json {arguments}"))).succeeded();
    lines
        .iter()
        .map(|line| serde_json::from_str(&line.replace("\\\\", "\\")).expect(line))
        .collect()
}

pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never came about");
        thread::sleep(Duration::from_millis(100));
    }
}

/// Three ranks that run `benchmark` without end, and the name of their job.
fn endless(benchmark: &str) -> (Running, Vec<Process>, String) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("train");
    std::os::unix::fs::symlink(HALAY, &program).unwrap();
    let script = format!("echo $$; exec \"$0\" bench {benchmark} --json");
    let job = Running::start(ranks_of(3, &script).arg(&program).env("HALAY_PEER_TIMEOUT", "0"));
    let ranks = job.announced(3);
    let is_ours = |listed: &Value| listed["program"] == program.to_str().unwrap();
    let listed = eventually(|| status("--list").into_iter().find(is_ours));
    assert_eq!((&listed["size"], &listed["ranks"]), (&json!(3), &Value::Null));
    (job, ranks, listed["job"].as_str().unwrap().to_owned())
}

#[test]
fn a_frozen_rank_0_is_found_with_the_call_that_waits_for_it() {
    let (job, ranks, name) = endless("allreduce --in-place-only -b 64K -e 64K -w 0 -n 1000000000");
    let is_moving = |all: &Value| {
        (0..3).all(|rank| all["ranks"][rank]["recent"].to_string().contains("sum of 16384 f32"))
    };
    let moving = eventually(|| status(&name).pop().filter(is_moving));
    assert!(moving["ranks"][1]["sent_bytes_s"].as_f64().unwrap() > 0.0, "{moving}");

    ranks[0].signal(Signal::STOP);
    let is_stuck = |all: &Value| all["pending"][0]["age_s"].as_f64() >= Some(1.0);
    let stuck = eventually(|| status(&name.to_uppercase()[..7]).pop().filter(is_stuck));
    let states = [0, 1, 2].map(|rank| stuck["ranks"][rank]["state"].as_str().unwrap());
    assert_eq!(states, ["frozen", "in-call", "in-call"]);
    assert_eq!(stuck["most_waited_for"], 0);
    assert_eq!(stuck["ranks"][2]["pid"], ranks[2].pid.as_raw_pid());
    assert_eq!(stuck["pending"][0]["missing"][0], 0, "{stuck}");

    let text = finish(&mut halay(&format!("status {name}"))).succeeded().join("\n");
    for phrase in ["frozen", "allreduce (call ", "most waited for: rank 0 ("] {
        assert!(text.contains(phrase), "{text}");
    }

    ranks[1..].iter().for_each(|rank| rank.signal(Signal::STOP));
    finish(&mut halay(&format!("status {name}"))).failed(1, "its ranks on this host are frozen");

    ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
    job.finish();
    finish(&mut halay(&format!("status {name}"))).failed(1, "no job named");
    let sockets = fs::read("/proc/net/unix").unwrap();
    assert!(!String::from_utf8_lossy(&sockets).contains(&name));
}
