//! A failed job is explained, and restarted.

use std::fs;

use rustix::process::Signal;

use super::trainee::{as_rank, as_trainee};
use super::{Group, Site, count};
use crate::harness::{finish, halay};

#[test]
fn a_restarted_job_goes_on_from_its_checkpoint() {
    as_trainee();
    for flags in ["-np 2", "-np 2 --min-np 2"] {
        let site = Site::offering("");
        let job = site.start(&format!("{flags} --max-restarts 1 -x SAVES=saves"));
        let first = Group::of(2, &job);
        drop([first.process(0), first.process(1)]);
        assert!(first.step == 0 && Group::of(2, &job).step > 0);
        assert_eq!(count(&site.finish(job, 2).stderr, "halay: restart 1 of 1"), 1);
    }
}

#[test]
fn restarts_run_out_and_keep_the_logs() {
    let site = Site::offering("");
    let mut command = halay("run -np 1 --max-restarts 2 --output-filename logs sh -c");
    command.arg("echo $HALAY_RESTARTS; exit 7").current_dir(site.path(""));
    let done = finish(&mut command).failed(7, "restart 2 of 2");
    assert_eq!(count(&done.stderr, "rank 0 failed first"), 3);
    assert_eq!(fs::read_to_string(site.path("logs/rank.0/stdout")).unwrap(), "0\n1\n2\n");
    let done =
        finish(&mut halay("run -np 1 --max-restarts 2 ./missing")).failed(127, "cannot start");
    assert_eq!(done.stderr.len(), 1);
}

#[test]
fn a_job_may_spare_some_ranks_but_not_all() {
    let run = |losses: usize, failing: usize| {
        let mut command = halay(&format!("run -np 3 --max-losses {losses} sh -c"));
        finish(command.arg(format!("[ $HALAY_RANK -ge {failing} ] || exit 7")))
    };
    run(1, 1).failed(0, "goes on without rank 0");
    run(1, 2).failed(7, "failed first");
    run(9, 3).failed(7, "failed first");
}

#[test]
fn the_last_line_names_a_frozen_rank_and_no_other() {
    as_trainee();
    for victim in [0, 2] {
        let site = Site::offering("");
        let job = site.start("-np 3 -x HALAY_PEER_TIMEOUT=3");
        let frozen = Group::of(3, &job).process(victim);
        frozen.signal(Signal::STOP);
        let done = job.finish().failed(1, "frozen");
        let own = Vec::from_iter(done.stderr.iter().filter(|line| line.starts_with("halay: ")));
        assert_eq!(own, [done.stderr.last().unwrap()]);
        assert!(
            own[0].contains(&format!("rank {victim} (")) && own[0].contains("frozen"),
            "{own:?}"
        );
        assert!(frozen.has_ended());
    }
}

#[test]
fn a_frozen_rank_ends_a_job_whose_other_ranks_exit_with_0() {
    as_rank(|| {
        let world = halay::init()?;
        world.barrier()?;
        if world.rank() == 1 {
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
        }
        while world.barrier().is_ok() {}
        Ok(())
    });
    let done = finish(&mut Site::offering("").command("-np 2 -x HALAY_PEER_TIMEOUT=2"));
    assert!(done.failed(1, "frozen").stderr.last().unwrap().contains("rank 1 ("));
}
