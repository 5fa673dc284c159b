//! A state is restored wholly or not at all.

use std::thread;
use std::time::{Duration, Instant};

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::elastic::Member;
use halay::testing::run;
use halay::{Builder, ErrorKind, Result};
use rustix::process::{Signal, getpid, kill_process};

use crate::job::{Job, as_rank, assert_says, given};

/// It is restored part by part.
#[derive(Debug, PartialEq)]
struct Parts(Vec<Vec<u32>>);

impl Parts {
    /// Every element is `step`, and the last part has `last` of them.
    fn at(step: u32, parts: usize, last: usize) -> Self {
        Parts([vec![vec![step; 4]; parts - 1], vec![vec![step; last]]].concat())
    }
}

impl State for Parts {
    fn save(&self, to: &mut Snapshot) -> Result<()> {
        self.0.iter().enumerate().try_for_each(|(name, part)| to.put(&name.to_string(), part))
    }

    fn restore(&mut self, from: &Snapshot) -> Result<()> {
        let mut parts = self.0.iter_mut().enumerate();
        parts.try_for_each(|(name, part)| from.copy_to(&name.to_string(), part))
    }
}

#[test]
fn a_load_or_broadcast_that_fails_halfway_on_one_rank_changes_no_state() {
    let folder = tempfile::tempdir().unwrap();
    run(3, |world| {
        let checkpoints = Checkpoints::new(folder.path());
        checkpoints.save(world, &Parts::at(9, 3, 4)).unwrap();
        let own = || Parts::at(world.rank() as u32, 3, [4, 4, 5][world.rank()]);
        let mut state = own();
        assert_eq!(checkpoints.load(world, &mut state).unwrap_err().rank(), Some(2));
        assert_eq!(state, own());
        assert_eq!(halay::training::broadcast(world, &mut state, 0).unwrap_err().rank(), Some(2));
        assert_eq!(state, own());
    });
}

#[test]
fn a_sync_or_rollback_that_fails_halfway_changes_nothing() {
    let mut member = Member::join(Builder::new().rank(0, 1).set("HALAY_LOG", "off")).unwrap();
    member.sync(&mut Parts::at(1, 3, 4)).unwrap();
    let mut grown = Parts::at(2, 3, 5);
    assert_says(member.sync(&mut grown).unwrap_err(), "was saved with 4 elements");
    assert_says(member.restore(&mut grown).unwrap_err(), "was saved with 4 elements");
    assert_eq!(grown, Parts::at(2, 3, 5));
}

#[test]
fn a_state_in_the_middle_of_a_step_never_stands_in_for_a_commit_that_failed() {
    struct Unsavable;

    impl State for Unsavable {
        fn save(&self, to: &mut Snapshot) -> Result<()> {
            to.put_value("twice", &()).and_then(|()| to.put_value("twice", &()))
        }

        fn restore(&mut self, _: &Snapshot) -> Result<()> {
            Ok(())
        }
    }

    let mut member = Member::join(Builder::new().rank(0, 1).set("HALAY_LOG", "off")).unwrap();
    member.sync(&mut Parts::at(1, 3, 4)).unwrap();
    member.commit(&Unsavable).unwrap_err();
    assert_eq!(member.sync(&mut Parts::at(2, 3, 4)).unwrap_err().kind(), ErrorKind::Checkpoint);
}

#[test]
fn a_death_at_any_point_of_a_sync_leaves_one_whole_commit() {
    const PARTS: usize = 2000;
    as_rank(|| {
        let at = |step| Parts::at(step, PARTS, 4);
        let (mut member, mut state) = (Member::join(Builder::new()).unwrap(), at(1));
        let start = Instant::now();
        member.sync(&mut state).unwrap();
        let delay = start.elapsed().mul_f64(given("FRACTION").parse().unwrap());
        if member.world().rank() == 0 {
            member.commit(&at(2)).unwrap();
            member.world().barrier().unwrap();
            thread::spawn(move || {
                thread::sleep(delay);
                kill_process(getpid(), Signal::KILL)
            });
            member.sync(&mut state).unwrap();
            thread::sleep(Duration::MAX);
        }
        let outcome = member.world().barrier().and_then(|()| member.sync(&mut state));
        assert!(state == at(if outcome.is_ok() { 2 } else { 1 }), "{outcome:?}");
        member.restore(&mut state).unwrap();
        assert!(state == at(if outcome.is_ok() { 2 } else { 1 }), "{outcome:?}");
    });
    for fraction in [0.0, 0.1, 0.3, 0.5, 0.8, 2.0] {
        let mut ranks = Job::new(2).set("FRACTION", fraction).start();
        ranks.remove(1).succeed();
    }
}
