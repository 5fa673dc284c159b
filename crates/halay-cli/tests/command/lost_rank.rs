//! A rank is killed in the middle of a transfer.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, iter};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{HALAY, Process, Running, ranks_of};
use crate::status::{eventually, status};

const RANKS: usize = 3;

#[test]
fn rank_0_over_shared_memory() {
    kill_in_mid_transfer(0, "shm");
}

#[test]
fn rank_2_over_shared_memory() {
    kill_in_mid_transfer(2, "shm");
}

#[test]
fn rank_0_over_tcp() {
    kill_in_mid_transfer(0, "tcp");
}

#[test]
fn rank_1_over_tcp() {
    kill_in_mid_transfer(1, "tcp");
}

fn kill_in_mid_transfer(victim: usize, transport: &str) {
    let script = format!(
        "echo $$; exec \"$0\" bench allreduce --json --transport {transport} \
         --in-place-only -b 64M -e 64M -w 0 -n 1000000000"
    );
    let job = Running::start(ranks_of(RANKS, &script).arg(HALAY));
    let ranks = job.announced(RANKS);
    wait_until_busy(&ranks[victim]);
    let held: BTreeSet<_> = ranks.iter().flat_map(resources).collect();
    assert!(held.iter().any(|name| still_exists(name)), "{held:?}");

    let killed = Instant::now();
    ranks[victim].signal(Signal::KILL);
    let errors: Vec<_> = iter::from_fn(|| job.stderr.next_timed()).collect();
    assert_eq!(job.finish().code, Some(137), "{errors:#?}");

    for rank in (0..RANKS).filter(|&rank| rank != victim) {
        let named = errors.iter().find(|(_, line)| {
            line.starts_with(&format!("[{rank}] ")) && line.contains(&format!("rank {victim}"))
        });
        let (arrived, _) = named.unwrap_or_else(|| panic!("rank {rank} is silent: {errors:#?}"));
        assert!(*arrived - killed < Duration::from_secs(2), "{errors:#?}");
    }
    let (_, last) = errors.last().unwrap();
    assert!(last.starts_with(&format!("halay: rank {victim} failed first")), "{last}");
    assert!(ranks.iter().all(Process::has_ended));
    let left: Vec<_> = held.iter().filter(|name| still_exists(name)).collect();
    assert!(left.is_empty(), "{left:?}");
}

/// Nothing is printed during a measurement, so only its status shows that a rank is in one.
fn wait_until_busy(rank: &Process) {
    let is_reducing = |other: &Value| {
        other["pid"] == rank.pid.as_raw_pid()
            && other["pending"].to_string().contains("sum of 16777216 f32")
            && other["recent"][0].to_string().contains("sum of 16777216 f32")
    };
    eventually(|| {
        status(&job_of(rank)?).pop()?["ranks"]
            .as_array()?
            .iter()
            .find(|other| is_reducing(other))
            .map(drop)
    });
}

/// The name of the job, from that of the rank's socket for `halay status`.
pub fn job_of(rank: &Process) -> Option<String> {
    let (own, table) = (resources(rank), fs::read("/proc/net/unix").unwrap());
    String::from_utf8_lossy(&table).lines().find_map(|row| {
        let (inode, name) = (row.split_whitespace().nth(6)?, row.split_once("@halay-status-")?.1);
        own.contains(&format!("socket:[{inode}]")).then(|| Some(name.split('-').nth(1)?.into()))?
    })
}

/// The sockets, as `socket:[INODE]`, and the files in /dev/shm that a rank has open or mapped.
fn resources(rank: &Process) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.pid)).unwrap().flatten();
    let open =
        descriptors.flat_map(|fd| fs::read_link(fd.path())).map(|to| to.display().to_string());
    let maps = fs::read_to_string(format!("/proc/{}/maps", rank.pid)).unwrap();
    let mapped = maps.split_whitespace().map(str::to_owned);
    let is_shared = |name: &String| name.starts_with("socket:") || name.starts_with("/dev/shm/");
    open.chain(mapped).filter(is_shared).collect()
}

fn still_exists(resource: &str) -> bool {
    let Some(inode) = resource.strip_prefix("socket:[") else {
        return Path::new(resource).exists();
    };
    [("unix", 6), ("tcp", 9), ("tcp6", 9)].into_iter().any(|(table, column)| {
        let table = fs::read(format!("/proc/net/{table}")).unwrap_or_default();
        let table = String::from_utf8_lossy(&table);
        table.lines().any(|row| row.split_whitespace().nth(column) == inode.strip_suffix(']'))
    })
}
