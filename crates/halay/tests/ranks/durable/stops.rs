//! A stop request to one rank that no launcher of ours has started.
#![allow(unsafe_code)]

use std::time::Duration;
use std::{mem, thread};

use halay::checkpoint::{Checkpoints, Snapshot, State};
use rustix::process::Signal;

use crate::job::{Job, as_rank, given};

#[test]
fn one_ranks_signal_reaches_all_at_the_same_step() {
    as_rank(|| {
        let world = halay::init().unwrap();
        world.catch_stop_requests().unwrap();
        eprintln!("catching");
        let mut step = 0;
        while !world.stop_requested().unwrap() {
            thread::sleep(Duration::from_millis(world.rank() as u64));
            step += 1;
        }
        assert_eq!(world.allgather_values(&step).unwrap(), [step; 3]);
    });
    for (target, signal) in [(0, Signal::TERM), (2, Signal::USR1)] {
        let mut ranks = Job::new(3).start();
        ranks[target].await_line("catching");
        ranks[target].signal(signal);
        ranks.into_iter().for_each(|rank| _ = rank.succeed());
    }
}

#[test]
fn a_rank_that_only_heard_of_the_request_has_the_same_grace() {
    as_rank(|| {
        let world = halay::init().unwrap();
        world.catch_stop_requests().unwrap();
        eprintln!("catching");
        while !world.stop_requested().unwrap() {}
        thread::sleep(Duration::from_secs(600));
    });
    let mut ranks = Job::new(2).set("HALAY_STOP_GRACE", 2).start();
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("catching"));
    ranks[0].signal(Signal::TERM);
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("within HALAY_STOP_GRACE"));
}

#[test]
fn a_save_may_outlast_the_grace_on_every_rank() {
    struct Slow;

    impl State for Slow {
        fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
            thread::sleep(Duration::from_secs(3));
            to.put_value("step", &1)
        }

        fn restore(&mut self, _: &Snapshot) -> halay::Result<()> {
            unreachable!()
        }
    }

    as_rank(|| {
        let world = halay::init().unwrap();
        world.catch_stop_requests().unwrap();
        eprintln!("catching");
        while !world.stop_requested().unwrap() {}
        Checkpoints::new(given("DIRECTORY")).save(&world, &Slow).unwrap();
    });
    let folder = tempfile::tempdir().unwrap();
    let job = Job::new(2).set("HALAY_STOP_GRACE", 2).set("DIRECTORY", folder.path().display());
    let mut ranks = job.start();
    ranks[0].await_line("catching");
    ranks[0].signal(Signal::TERM);
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}

#[test]
fn a_forked_child_dies_of_sigterm_and_stops_nobody() {
    as_rank(|| {
        let world = halay::init().unwrap();
        world.catch_stop_requests().unwrap();
        // SAFETY: the child makes only system calls, and `status` is an integer.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), mem::zeroed());
            if child == 0 {
                libc::raise(libc::SIGTERM);
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!((libc::WTERMSIG(status), world.stop_requested()), (libc::SIGTERM, Ok(false)));
    });
    Job::new(1).succeed();
}
