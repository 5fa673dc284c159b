//! A job is suspended for longer than all its timeouts, and resumed.

use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::trainee::as_trainee;
use super::{Group, Site, count};
use crate::status::eventually;

const PAUSE: Duration = Duration::from_secs(6);

fn family(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let children = Vec::from_iter(lists).join(" ");
    let children = children.split_whitespace().map(number);
    [pid].into_iter().chain(children.flat_map(family)).collect()
}

fn number(pid: &str) -> Pid {
    Pid::from_raw(pid.parse().unwrap()).unwrap()
}

fn is_stopped(pid: &Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT")
}

#[test]
fn as_a_whole_or_its_ranks_alone_or_by_ctrl_z() {
    as_trainee();
    let cases = ["", "--min-np 1"].map(|kind| ["whole", "ranks", "ctrl-z"].map(|how| (kind, how)));
    let suspend = |(kind, how): (&str, &str)| {
        let site = Site::offering("");
        let job = site.start(&format!("-np 2 -H localhost,far {kind} -x HALAY_PEER_TIMEOUT=4"));
        let ranks = Vec::from_iter(Group::of(2, &job).pids.iter().map(|pid| number(pid)));
        let (targets, signal) = match how {
            "whole" => (family(job.process.pid), Signal::STOP),
            "ranks" => (ranks.clone(), Signal::STOP),
            _ => (vec![job.process.pid], Signal::TSTP),
        };
        targets.iter().for_each(|&pid| kill_process(pid, signal).unwrap());
        eventually(|| ranks.iter().chain(&targets).all(is_stopped).then_some(()));
        (site, job, targets)
    };
    let jobs = Vec::from_iter(cases.into_iter().flatten().map(suspend));
    thread::sleep(PAUSE);
    for (site, job, targets) in jobs {
        targets.iter().for_each(|&pid| kill_process(pid, Signal::CONT).unwrap());
        assert_eq!(count(&site.finish(job, 2).stderr, "group 2"), 0);
    }
}
