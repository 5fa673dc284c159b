//! `halay status`, asking real jobs. Other tests' jobs run beside them.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use halay::Op;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::elastic::Site;
use crate::elastic::trainee::as_rank;
use crate::harness::{HALAY, PATIENCE, Process, Running, finish, halay, ranks_of};
use crate::lost_rank::job_of;

pub fn status(arguments: &str) -> Vec<Value> {
    let output = halay(&format!("status --json {arguments}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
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

fn metrics_of(job: &str) -> Vec<String> {
    let output = halay("status --prometheus").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter(|line| line.contains(job)).map(str::to_owned).collect()
}

/// The next rank to print its process number, and the name of its job.
fn next_rank(job: &Running) -> (Process, String) {
    let rank =
        Process::named_by(&eventually(|| job.stdout.next().filter(|it| it.contains("] pid "))));
    let name = job_of(&rank).unwrap();
    (rank, name)
}

/// Three ranks that run `benchmark` without end, and the name of their job.
fn endless(benchmark: &str) -> (Running, Vec<Process>, String) {
    let folder = tempfile::tempdir().unwrap();
    // A label must keep it as text.
    let program = folder.path().join("tr\"ain}");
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

    let metrics = metrics_of(&name);
    let has = |parts: [&str; 2]| {
        metrics.iter().any(|line| line.starts_with(parts[0]) && line.contains(parts[1]))
    };
    assert!(has(["halay_job_ranks{", r#"/tr\"ain}",uid="#]), "{metrics:#?}");
    let states = metrics.iter().filter(|line| line.contains("state=") && line.ends_with(" 1"));
    let states = Vec::from_iter(states.filter_map(|line| line.split('"').nth(5)));
    assert_eq!(states, ["frozen", "in-call", "in-call"]);

    ranks[1..].iter().for_each(|rank| rank.signal(Signal::STOP));
    finish(&mut halay(&format!("status {name}"))).failed(1, "its ranks on this host are frozen");

    ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
    job.finish();
    finish(&mut halay(&format!("status {name}"))).failed(1, "no job named");
    let sockets = fs::read("/proc/net/unix").unwrap();
    assert!(!String::from_utf8_lossy(&sockets).contains(&name));
}

#[test]
fn the_rank_that_is_late_now_is_named_for_ordered_and_named_calls() {
    as_rank(|| {
        let world = halay::init()?;
        println!("pid {}", std::process::id());
        loop {
            let mut late = if Path::new("changed").exists() { 2 } else { 1 };
            world.broadcast(&mut late, 0)?;
            if world.rank() as u32 == late {
                thread::sleep(Duration::from_millis(60));
            }
            match late {
                1 => _ = world.submit("w").allreduce(1u32, Op::Sum)?.wait()?,
                _ => _ = world.stop_requested()?,
            }
        }
    });
    let site = Site::offering("");
    let job = site.start("-np 3");
    let (_rank, name) = next_rank(&job);
    let watch = Running::start(&mut halay(&format!("status --watch {name}")));
    let await_line = |parts: [&str; 2]| {
        let start = Instant::now();
        while !watch.stdout.next().is_some_and(|line| parts.iter().all(|part| line.contains(part)))
        {
            assert!(start.elapsed() < PATIENCE, "no line has {parts:?}");
        }
    };
    await_line(["most waited for: rank 1 (", "which was late for its calls"]);
    fs::write(site.path("changed"), "").unwrap();
    await_line(["most waited for: rank 2 (", "which was late for its calls"]);
    await_line(["Halay's own allreduce (call ", "max of 1 u8) in stop_requested"]);
    let recent = status(&name)[0]["ranks"][0]["recent"].to_string();
    assert!(recent.contains("\"broadcast (call ") && !recent.contains("own broadcast"), "{recent}");
}

#[test]
fn counters_outlast_the_process_sets_that_they_count() {
    as_rank(|| {
        let world = halay::init()?;
        let set = world.process_set([0, 1])?.unwrap();
        (0..100).try_for_each(|_| set.allreduce(&mut [0u8; 1000], Op::Max))?;
        set.submit("w").allreduce(1u32, Op::Sum)?.wait()?;
        set.remove()?;
        println!("pid {}", std::process::id());
        thread::sleep(10 * PATIENCE);
        Ok(())
    });
    let site = Site::offering("");
    let job = site.start("-np 2");
    let [(_first, name), _second] = [next_rank(&job), next_rank(&job)];
    let metrics = metrics_of(&name);
    let values = |metric: &str| {
        let lines = metrics.iter().filter(|line| line.starts_with(metric));
        Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()))
    };
    // Making and removing the set are calls too.
    assert_eq!(values("halay_calls_total"), [103.0; 2]);
    assert_eq!(values("halay_pending_calls"), [0.0; 2]);
    for metric in ["halay_sent_bytes_total", "halay_received_bytes_total"] {
        assert!(matches!(values(metric)[..], [1e5..2e5, 1e5..2e5]), "{metrics:#?}");
    }
}
