//! `halay run`: how a job ends, and that nothing outlives it.

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process_group};

use crate::harness::{HALAY, PATIENCE, Process, Running, finish, isolated, ranks_of};

const GRACE: Duration = Duration::from_secs(5);

/// A rank that announces itself, and then does nothing.
const IDLE: &str = "echo $$; exec sleep 600";

/// A rank with a child, and an orphan in a session of its own. All ignore SIGTERM, and announce
/// themselves.
const STUBBORN: &str = "trap '' TERM
    (setsid sh -c 'echo 3 $$; exec sleep 600' &)
    sh -c 'echo 2 $$; exec sleep 600' &
    echo 1 $$; wait";

#[test]
fn the_first_failure_sets_the_status_and_the_last_line() {
    let script = "[ $HALAY_RANK = 1 ] && { echo why >&2; exit 42; }; exec sleep 600";
    let done = finish(&mut ranks_of(3, script)).failed(42, "[1] why");
    let last = done.stderr.last().unwrap();
    assert_eq!(last, "halay: rank 1 failed first: it exited with status 42");
}

/// A script that leads its session, as under a scheduler or in a container.
#[test]
fn a_jobs_end_leaves_the_callers_other_processes_alone() {
    let script = r#"sh -c 'kill -STOP $$' &
        until grep -q '^State:.T' /proc/$!/status; do sleep 0.01; done
        "$0" run -np 1 sh -c 'until [ $(cut -d" " -f5 /proc/$PPID/stat) = $PPID ]; do sleep 0.01; done'
        grep ^State: /proc/$!/status | cut -f2; kill -KILL $!"#;
    let lines = finish(isolated("setsid").args(["--wait", "sh", "-c", script, HALAY])).succeeded();
    assert_eq!(lines, ["T (stopped)"]);
}

#[test]
fn the_others_get_a_moment_and_then_sigterm() {
    let job = Running::start(&mut ranks_of(3, IDLE));
    let ranks = job.announced(3);
    let start = Instant::now();
    ranks[2].signal(Signal::USR1);
    ranks[1].signal(Signal::STOP);
    job.finish().failed(138, "rank 2 failed first: it was killed by SIGUSR1");
    assert!((Duration::from_secs(1)..GRACE).contains(&start.elapsed()), "{:?}", start.elapsed());
    assert!(ranks.iter().all(Process::has_ended));
}

#[test]
fn what_ignores_sigterm_is_killed_after_the_grace() {
    let job = Running::start(&mut ranks_of(2, STUBBORN));
    let processes = job.announced(6);
    let start = Instant::now();
    processes[0].signal(Signal::KILL);
    job.finish().failed(137, "rank 0 failed first: it was killed by SIGKILL");
    assert!(start.elapsed() > GRACE);
    assert!(processes.iter().all(Process::has_ended));
}

#[test]
fn a_job_that_succeeds_leaves_nothing_either() {
    let script = "setsid sh -c 'echo $$; exec sleep 600' & read line";
    let mut job = Running::start(ranks_of(1, script).stdin(Stdio::piped()));
    let stray = job.announced(1).remove(0);
    job.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    job.finish().succeeded();
    assert!(stray.has_ended());
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    for whole_group in [false, true] {
        let job = Running::start(&mut ranks_of(2, STUBBORN));
        let processes = job.announced(6);
        if whole_group {
            kill_process_group(job.process.pid, Signal::KILL).unwrap();
        } else {
            job.process.signal(Signal::KILL);
        }
        assert!(processes.iter().all(|process| process.ends_within(PATIENCE)));
    }
}

#[test]
fn a_rank_dies_with_its_keeper() {
    let job = Running::start(&mut ranks_of(1, "echo 1 $PPID; echo 2 $$; exec sleep 600"));
    let processes = job.announced(2);
    processes[0].signal(Signal::KILL);
    job.finish().failed(137, "rank 0");
    assert!(processes[1].ends_within(PATIENCE));
}

/// `halay run` with these signals ignored and the rest at their defaults, whatever the tester has.
fn launcher(ignoring: &[&str], script: &str) -> Running {
    let mut command = isolated("env");
    command.arg("--default-signal");
    command.args(ignoring.iter().map(|name| format!("--ignore-signal={name}")));
    Running::start(command.args([HALAY, "run", "-np", "2", "sh", "-c", script]))
}

#[test]
fn a_signal_to_the_launcher_stops_the_job() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        let job = launcher(&[], IDLE);
        let ranks = job.announced(2);
        job.process.signal(signal);
        job.finish().failed(128 + signal.as_raw(), &format!("stopped by SIG{name}"));
        assert!(ranks.iter().all(Process::has_ended));
    }
}

#[test]
fn a_second_ctrl_c_skips_the_grace() {
    let script = "trap '' INT; trap 'echo asked' TERM; echo $$; while :; do sleep 600 & wait; done";
    let job = launcher(&[], script);
    let ranks = job.announced(2);
    let start = Instant::now();
    kill_process_group(job.process.pid, Signal::INT).unwrap();
    assert!(job.stdout.next().unwrap().ends_with("asked"));
    kill_process_group(job.process.pid, Signal::INT).unwrap();
    job.finish().failed(130, "SIGINT");
    assert!(start.elapsed() < GRACE);
    assert!(ranks.iter().all(Process::has_ended));
}

#[test]
fn a_hangup_is_ignored_under_nohup() {
    let job = launcher(&["HUP"], IDLE);
    let ranks = job.announced(2);
    kill_process_group(job.process.pid, Signal::HUP).unwrap();
    ranks[1].signal(Signal::USR1);
    job.finish().failed(138, "rank 1");
}

#[test]
fn a_reader_that_stalls_does_not_hold_up_stopping() {
    let (mut reader, writer) = io::pipe().unwrap();
    let job = Running::start(ranks_of(2, "exec yes").stdout(writer));
    reader.read_exact(&mut [0; 1 << 20]).unwrap();
    job.process.signal(Signal::TERM);
    job.finish().failed(143, "SIGTERM");
}
