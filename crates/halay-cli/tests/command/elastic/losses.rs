//! An elastic job loses workers.

use std::{env, fs, process};

use halay::Op;
use rustix::process::Signal;

use super::trainee::{as_rank, as_trainee, as_trainee_with};
use super::{Group, Site, await_remark, count};
use crate::harness::{PATIENCE, finish, halay};

fn worker() -> usize {
    env::var("HALAY_WORKER").unwrap().parse().unwrap()
}

#[test]
fn a_host_then_rank_0_then_another_during_recovery_and_one_returns() {
    as_trainee();
    let site = Site::offering("a b c d e");
    let job = site.start("-np 5 --min-np 2 DISCOVER --blacklist-cooldown-range 5 5");
    let first = Group::of(5, &job);
    first.kill(2);
    site.offer("a b d e");
    let second = Group::of(4, &job);
    assert_eq!(second.tags, [0, 1, 3, 4]);

    let straggler = second.process(3);
    straggler.signal(Signal::STOP);
    site.offer("a b d");
    second.kill(0);
    await_remark(&job, "halay: worker 0 (a), which was rank 0, was killed by SIGKILL");
    drop(straggler);

    let last = Group::of(3, &job);
    assert_eq!((&last.tags[..2], &last.pids[..2]), (&[1, 3][..], &second.pids[1..3]));
    assert!(0 < second.step && second.step < last.step);
    site.finish(job, 3);
}

#[test]
fn a_death_while_the_new_group_meets_does_not_hold_it_up() {
    as_trainee();
    let site = Site::offering("localhost:3");
    let job = site.start("--min-np 3 DISCOVER --blacklist-cooldown-range 600 600");
    let first = Group::of(3, &job);
    first.kill(1);
    await_remark(&job, "training waits, since the job is 1 short of --min-np");
    let guest = first.process(2);
    guest.signal(Signal::STOP);
    site.offer("localhost:3 127.0.0.2");
    await_remark(&job, "group 2 has workers 0, 2-3 as ranks 0-2");
    drop(guest);
    site.offer("localhost:3 127.0.0.2:2");
    assert_eq!(Group::of(3, &job).tags, [0, 3, 4]);
    site.finish(job, 3);
}

#[test]
fn the_highest_commit_is_adopted_wherever_it_is() {
    as_trainee_with(|member, training| match (training.step, worker(), member.world().size()) {
        // Worker 1 commits this step, and waits in vain for the others to.
        (5, 0, 3) => Ok(member.world().receive_value(2)?),
        (5, 2, 3) => {
            member.world().receive_value::<()>(1)?;
            process::exit(3)
        }
        (5, 1, 3) => Ok(member.world().send_value(&(), 2)?),
        _ => Ok(()),
    });
    let site = Site::offering("");
    let job = site.start("-np 3 --min-np 2");
    assert_eq!(Group::of(2, &job).step, 5);
    site.finish(job, 2);
}

#[test]
fn a_frozen_rank_0_is_put_out() {
    as_trainee();
    let site = Site::offering("");
    let job =
        site.start("-np 3 --min-np 2 -x HALAY_PEER_TIMEOUT=3 --blacklist-cooldown-range 600 600");
    let frozen = Group::of(3, &job).process(0);
    frozen.signal(Signal::STOP);
    assert_eq!(Group::of(2, &job).tags, [1, 2]);
    assert!(frozen.ends_within(PATIENCE));
    assert_eq!(
        count(&site.finish(job, 2).stderr, "worker 0 (localhost) is frozen or unreachable"),
        1
    );
}

#[test]
fn work_is_redone_if_a_rank_dies_after_the_others_are_done() {
    as_rank(|| {
        let mut state = halay::checkpoint::Snapshot::default();
        halay::elastic::Member::join(halay::Builder::new())?.run(&mut state, |member, _| {
            member.world().barrier()?;
            match (member.world().rank(), worker()) {
                (0, 0) => Err("the disk is gone".into()),
                (0, _) => Ok(fs::write("model", "")?),
                _ => Ok(()),
            }
        })?;
        Ok(())
    });
    let site = Site::offering("");
    finish(&mut site.command("-np 3 --min-np 2")).failed(0, "rank 0, exited with status 1");
    assert!(site.path("model").exists());
}

#[test]
fn a_mismatch_ends_the_job_and_is_never_retried() {
    as_trainee_with(|member, _| {
        let (world, mut data) = (member.world(), vec![0u8; 1 + member.world().rank() / 2]);
        match env::var_os("NAMED").is_some() {
            true => Ok(world.submit("odd").allreduce(data, Op::Sum)?.wait().map(drop)?),
            false => Ok(world.allreduce(&mut data, Op::Sum)?),
        }
    });
    let site = Site::offering("");
    for flags in ["--min-np 1", "", "--min-np 1 -x NAMED=1"] {
        let done = finish(&mut site.command(&format!("-np 3 --max-restarts 2 {flags}")))
            .failed(1, "disagree");
        assert_eq!(count(&done.stderr, "group 2") + count(&done.stderr, "restart"), 0, "{done:#?}");
        assert!(flags.is_empty() || done.stderr.last().unwrap().contains("disagree"), "{done:#?}");
    }
}

#[test]
fn limits_end_the_job_in_words() {
    as_trainee();
    for (flags, last) in [
        ("--min-np 1 --reset-limit 0", "re-formed 0 times, which is --reset-limit"),
        (
            "--min-np 2 --elastic-timeout 3",
            "needs 2 ranks, and had 1 when --elastic-timeout passed",
        ),
    ] {
        let site = Site::offering("");
        let job = site.start(&format!("-np 2 {flags}"));
        Group::of(2, &job).kill(1);
        let done = job.finish().failed(1, "no new group can form");
        assert!(done.stderr.last().unwrap().contains(last), "{done:#?}");
    }
}

#[test]
fn a_worker_that_cannot_reach_the_launcher_never_re_forms() {
    as_trainee();
    let site = Site::offering("");
    let job = site.start("-np 2 --min-np 1 -x HALAY_PEER_TIMEOUT=3");
    let group = Group::of(2, &job);
    let survivor = group.process(0);
    job.process.signal(Signal::STOP);
    group.kill(1);
    assert!(survivor.ends_within(PATIENCE));
    job.process.signal(Signal::CONT);
    let done = job.finish();
    assert!(done.code != Some(0) && count(&done.stdout, "trains") == 0, "{done:#?}");
    assert!(count(&done.stderr, "`halay run` was silent") > 0, "{done:#?}");
}

#[test]
fn a_program_that_cannot_train_is_not_started_for_ever() {
    let flags = "run -np 2 --min-np 1 --blacklist-cooldown-range 0 0";
    let elastic = |program: &str| finish(&mut halay(&format!("{flags} {program}")));
    elastic("false").failed(1, "no worker is left to go on from: worker ");
    elastic("./missing").failed(127, "cannot start \"./missing\"");
    elastic(&format!("{} bench allreduce", crate::harness::HALAY)).failed(2, "this job is elastic");
    elastic("true").succeeded();
}

#[test]
fn a_worker_that_hangs_in_its_own_code_is_put_out() {
    as_trainee_with(|_, training| {
        if worker() == 0 && training.step == 3 {
            std::thread::sleep(10 * PATIENCE);
        }
        Ok(())
    });
    let site = Site::offering("");
    let job = site.start("-H a,b,c --min-np 2 -x HALAY_STALL_TIMEOUT=4");
    let first = Group::of(3, &job);
    let hung = first.process(0);
    await_remark(&job, "halay: worker 0 (a) hangs in its own code: as rank 0, it made no call");
    let second = Group::of(2, &job);
    assert_eq!((second.step, &second.pids[..]), (3, &first.pids[1..]));
    assert!(hung.ends_within(PATIENCE));
    site.finish(job, 2);
}
