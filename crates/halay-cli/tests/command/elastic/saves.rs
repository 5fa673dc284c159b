//! A checkpoint that is being saved while the job ends.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, process, thread};

use halay::checkpoint::{Checkpoints, Snapshot, State};
use rustix::process::Signal;

use super::trainee::as_rank;
use super::{Group, Site, await_remark, count};
use crate::harness::{Process, Running};

/// Its save lasts until the file `go` exists.
struct Slow;

impl State for Slow {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        println!("saving");
        while !Path::new("go").exists() {
            thread::sleep(Duration::from_millis(10));
        }
        to.put_value("step", &7u64)
    }

    fn restore(&mut self, _: &Snapshot) -> halay::Result<()> {
        Ok(())
    }
}

fn as_saver() {
    as_rank(|| {
        let world = halay::init()?;
        if env::var_os("CATCHES").is_some() {
            world.catch_stop_requests()?;
        }
        println!("trains one {} {} 0 {}", world.rank(), world.size(), process::id());
        while !Path::new("begin").exists() {
            thread::sleep(Duration::from_millis(10));
        }
        Ok(Checkpoints::new("saves").save(&world, &Slow)?)
    });
}

/// Also returns rank 1, which writes nothing.
fn start_saving(site: &Site, flags: &str) -> (Running, Process) {
    let job = site.start(&format!("-H far,localhost {flags}"));
    let other = Group::of(2, &job).process(1);
    fs::write(site.path("begin"), "").unwrap();
    while job.stdout.next().unwrap() != "[0] saving" {}
    (job, other)
}

#[test]
fn no_grace_period_ends_a_save() {
    as_saver();
    let catches = "-x CATCHES=1 -x HALAY_STOP_GRACE=2";
    let cases = [
        (catches, "launcher", Signal::TERM),
        (catches, "rank", Signal::TERM),
        ("", "launcher", Signal::TERM),
        ("", "launcher", Signal::INT),
        ("", "rank", Signal::KILL),
    ];
    let jobs = cases.map(|(flags, target, signal)| {
        let site = Site::offering("");
        let (job, rank) = start_saving(&site, flags);
        if target == "rank" { &rank } else { &job.process }.signal(signal);
        await_remark(&job, "to finish saving a checkpoint");
        (site, job, rank, flags)
    });
    assert!(!jobs[0].1.process.ends_within(Duration::from_secs(3)));
    for (site, job, _rank, flags) in jobs {
        fs::write(site.path("go"), "").unwrap();
        let done = job.finish();
        assert!(flags.is_empty() || done.code == Some(0), "{done:#?}");
        let files = fs::read_dir(site.path("saves")).unwrap().flatten();
        let mut saved = files.filter_map(|file| Snapshot::read(file.path()).ok());
        assert_eq!(saved.next().map(|saved| saved.value("step")), Some(Ok(7u64)), "{done:#?}");
    }
}

#[test]
fn a_second_ctrl_c_ends_a_save() {
    as_saver();
    let site = Site::offering("");
    let (job, _rank) = start_saving(&site, "-x CATCHES=1");
    job.process.signal(Signal::INT);
    await_remark(&job, "a second Ctrl-C kills the job");
    job.process.signal(Signal::INT);
    job.finish().failed(130, "stopped by SIGINT");
}

#[test]
fn a_save_that_is_stuck_is_given_up_in_words() {
    as_saver();
    let site = Site::offering("");
    let (job, rank) = start_saving(&site, "-x HALAY_STALL_TIMEOUT=3");
    drop(rank);
    let done = job.finish();
    let said = "the save on rank 0 did not finish within HALAY_STALL_TIMEOUT";
    assert!(done.code == Some(137) && count(&done.stderr, said) == 1, "{done:#?}");
}
