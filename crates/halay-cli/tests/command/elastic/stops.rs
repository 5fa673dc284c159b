//! Stop requests under `halay run`.

use std::time::{Duration, Instant};
use std::{env, process, thread};

use halay::Op;
use rustix::process::{Signal, kill_process_group};

use super::trainee::as_rank;
use super::{Group, Site, count};
use crate::harness::{Finished, Running};

/// Steps until it is asked to stop, and then saves for `SAVING_S`, with collectives.
fn as_saver() {
    as_rank(|| {
        let member = halay::elastic::Member::join(halay::Builder::new())?;
        let world = member.world();
        world.catch_stop_requests()?;
        world.barrier()?;
        println!("trains one {} {} 0 {}", world.rank(), world.size(), process::id());
        let mut step = 0;
        while !world.stop_requested()? {
            thread::sleep(Duration::from_millis(1 + world.rank() as u64));
            step += 1;
        }
        let saving_s: u32 = env::var("SAVING_S").map_or(Ok(0), |text| text.parse())?;
        let mut pieces = 0u32;
        for _ in 0..saving_s {
            thread::sleep(Duration::from_secs(1));
            let mut piece = 1u32;
            world.allreduce(&mut piece, Op::Sum)?;
            pieces += piece;
        }
        world.barrier()?;
        println!("saved {pieces} pieces at step {step}");
        Ok(())
    });
}

#[track_caller]
fn assert_all_saved(done: &Finished, size: usize, pieces: u64) {
    let saves = done.stdout.iter().filter_map(|line| Some(line.split_once("saved ")?.1));
    let saves = Vec::from_iter(saves);
    assert!(saves.len() == size && saves.iter().all(|save| *save == saves[0]), "{done:#?}");
    assert!(saves[0].starts_with(&format!("{pieces} pieces")), "{done:#?}");
}

/// The save outlasts the 5 s in which other programs must end, and the liveness deadline.
/// `SAVING_S=40` in the test's environment makes it as slow as a large model's.
#[test]
fn a_schedulers_sigterm_lets_a_slow_save_complete() {
    as_saver();
    let saving_s: u64 = env::var("SAVING_S").map_or(7, |text| text.parse().unwrap());
    let site = Site::offering("");
    let job =
        site.start(&format!("-H localhost:2,far -x SAVING_S={saving_s} -x HALAY_PEER_TIMEOUT=5"));
    Group::of(3, &job);
    job.process.signal(Signal::TERM);
    job.process.signal(Signal::TERM);
    let done =
        job.finish().failed(0, "halay: got SIGTERM; all ranks are asked to stop, and have 60 s");
    assert_all_saved(&done, 3, 3 * saving_s);
}

#[test]
fn either_signal_stops_all_ranks_whoever_gets_it() {
    as_saver();
    let site = Site::offering("");
    for (flags, signal, target) in [
        ("", Signal::USR1, "launcher"),
        ("", Signal::TERM, "group"),
        ("", Signal::TERM, "rank"),
        ("--min-np 1", Signal::TERM, "launcher"),
        ("--min-np 1", Signal::USR1, "rank"),
    ] {
        let job = site.start(&format!("-np 3 --max-restarts 1 {flags}"));
        let rank = Group::of(3, &job).process(1);
        match target {
            "launcher" => job.process.signal(signal),
            "group" => kill_process_group(job.process.pid, signal).unwrap(),
            _ => rank.signal(signal),
        }
        assert_all_saved(&job.finish().failed(0, "asked to stop"), 3, 0);
    }
}

#[test]
fn a_wrapper_that_dies_of_the_signal_does_not_cut_the_save_short() {
    as_saver();
    let site = Site::offering("");
    std::fs::write(site.path("wrapper"), "\"$@\"; true").unwrap();
    let job = site.start("-np 2 -x SAVING_S=7 sh wrapper");
    Group::of(2, &job);
    kill_process_group(job.process.pid, Signal::TERM).unwrap();
    assert_all_saved(&job.finish(), 2, 14);
}

/// The wrapper's death always comes first here: what it leaves behind waits for that, and then asks.
#[test]
fn a_request_that_a_wrappers_death_overtakes_still_gets_its_grace() {
    as_saver();
    let site = Site::offering("");
    let ask = "read -r _ <go; kill $$; while kill -0 $$; do :; done; kill $!";
    let wrapper = format!("\"$@\" & if [ $HALAY_RANK = 1 ]; then ({ask}) 2>&- & fi; wait");
    let go = site.path("go");
    assert!(process::Command::new("mkfifo").arg(&go).status().unwrap().success());
    std::fs::write(site.path("wrapper"), wrapper).unwrap();
    let job = site.start("-np 2 -x SAVING_S=7 sh wrapper");
    Group::of(2, &job);
    std::fs::write(go, "\n").unwrap();
    assert_all_saved(&job.finish(), 2, 14);
}

#[test]
fn the_grace_is_a_limit_and_no_restart_follows() {
    as_saver();
    let site = Site::offering("");
    let flags = "-np 2 --max-restarts 1 -x SAVING_S=600 -x HALAY_STOP_GRACE=1";
    let job = Running::start(&mut site.command(flags));
    Group::of(2, &job);
    let start = Instant::now();
    job.process.signal(Signal::TERM);
    let done = job.finish().failed(143, "did not end within HALAY_STOP_GRACE");
    assert!(start.elapsed() >= Duration::from_secs(1) && count(&done.stderr, "restart") == 0);
}
