//! Whole jobs on ticks, with workers that behave as the library does and meet random fates.

use std::collections::BTreeSet;

use fastrand::Rng;
use halay_core::launcher_connection::{FailureKind, Place};

use super::*;

const SILENCE_TICKS: u64 = 4;

#[derive(Default)]
struct Process {
    /// Notices that are still on their way.
    inbox: VecDeque<Notice>,
    has_applied: bool,
    place: Option<Place>,
    must_leave: Option<Option<FailureReport>>,
    holds_state: bool,
    is_frozen: bool,
    is_unwanted: bool,
}

struct Job {
    membership: Membership,
    processes: BTreeMap<usize, Process>,
    started: usize,
    failure: Option<Failure>,
}

impl Job {
    fn new(min: usize, max: usize) -> Self {
        let membership = Membership::new(Rules {
            sizes: Sizes { first: min, min, max },
            reset_limit: None,
            silence_ticks: SILENCE_TICKS,
            remote_silence_ticks: 2 * SILENCE_TICKS,
            gathering_ticks: 1000,
            stall_ticks: 3,
            company_ticks: 2,
        });
        Job { membership, processes: BTreeMap::new(), started: 0, failure: None }
    }

    fn replenish(&mut self) {
        for _ in 0..self.membership.room() {
            let seat = RankOrder { host: self.started, slot: 0, is_local: false };
            self.membership.enrol(self.started, seat);
            self.processes.insert(self.started, Process::default());
            self.started += 1;
        }
    }

    /// Lets one process take its next step.
    fn advance(&mut self, number: usize) {
        let Some(process) = self.processes.get_mut(&number).filter(|own| !own.is_frozen) else {
            return;
        };
        let echo = |text| FailureReport { kind: FailureKind::Other, blamed: vec![], text };
        let rank_message = match process.inbox.pop_front() {
            _ if !mem::replace(&mut process.has_applied, true) => RankMessage::Ready(None),
            Some(Notice::Tick) => RankMessage::Alive,
            Some(Notice::Place(place)) => {
                (process.place, process.must_leave, process.holds_state) =
                    (Some(place), None, true);
                RankMessage::Synced
            }
            Some(Notice::Regroup) => return process.must_leave = Some(None),
            Some(Notice::Abandon(why)) => return process.must_leave = Some(Some(echo(why))),
            _ => match process.must_leave.take() {
                Some(complaint) if process.place.take().is_some() => RankMessage::Ready(complaint),
                _ => return,
            },
        };
        self.membership.handle_rank_message(number, rank_message);
        self.obey();
    }

    fn obey(&mut self) {
        while let Some(action) = self.membership.poll_action() {
            match action {
                Action::Tell(to, notice) => {
                    _ = self.processes.get_mut(&to).map(|to| to.inbox.push_back(notice))
                }
                Action::Expel(number, why) => {
                    assert!(self.processes.remove(&number).unwrap().is_frozen, "{number} {why}");
                }
                Action::Retire(number) => {
                    let retired = self.processes.remove(&number).unwrap();
                    assert!(retired.is_unwanted || self.membership.is_over());
                }
                Action::Announce(_, group) => self.check(&group),
                Action::Await(_) | Action::Pause => {}
                Action::Fail(failure) => self.failure = Some(failure),
            }
        }
    }

    fn check(&self, group: &[usize]) {
        let Sizes { min, max, .. } = self.membership.rules.sizes;
        assert!((min..=max.max(2)).contains(&group.len()), "{group:?}");
        assert!(self.processes.values().all(|own| own.place.is_none()), "two groups train at once");
        let is_holder = |number| self.processes[number].holds_state;
        assert!(!self.membership.has_state || group.iter().any(is_holder), "the state is lost");
    }

    /// Everybody who can hears and answers all that there is, and then time passes.
    fn tick(&mut self) {
        for number in Vec::from_iter(self.processes.keys().copied()).repeat(8) {
            self.advance(number);
        }
        self.membership.handle_tick();
        self.obey();
    }

    fn meet_fate(&mut self, number: usize, fate: u8) {
        let Some(process) = self.processes.get_mut(&number) else { return };
        match fate {
            0 => {
                self.processes.remove(&number);
                self.membership.handle_loss(number, "killed");
            }
            1 => process.is_frozen = process.has_applied,
            _ => {
                process.is_unwanted = true;
                self.membership.handle_offer(|number| !self.processes[&number].is_unwanted);
            }
        }
        self.obey();
    }
}

#[test]
fn every_seed_ends_in_one_full_group_or_with_the_state_lost() {
    let mut survivors = 0;
    for seed in 0..500 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let min = random.usize(1..4);
        let max = min + random.usize(..4);
        let mut job = Job::new(min, max);
        job.replenish();
        for _ in 0..300 {
            let Some(&number) = random.choice(job.processes.keys()) else { break };
            match random.u8(..100) {
                fate @ 0..3 => job.meet_fate(number, fate),
                3..8 => job.tick(),
                8..16 => job.replenish(),
                _ => job.advance(number),
            }
        }
        // Frozen workers are waited for if no other holds the state, so they are let go on.
        for _ in 0..10 * SILENCE_TICKS {
            if job.membership.paused_ticks > 2 * SILENCE_TICKS {
                job.processes.values_mut().for_each(|process| process.is_frozen = false);
            }
            job.replenish();
            job.tick();
        }
        if job.failure.is_some() {
            assert_eq!(job.failure, Some(Failure::AllLost));
            continue;
        }
        let places =
            job.processes.values().map(|own| own.place.map(|at| (at.group, at.size, at.rank)));
        let expected = (0..max).map(|rank| Some((job.membership.number, max, rank)));
        assert_eq!(BTreeSet::from_iter(places), expected.collect());
        survivors += 1;
    }
    assert!(survivors > 250, "{survivors}");
}

#[test]
fn a_host_that_is_cut_off_goes_out_as_a_whole() {
    let mut membership = Job::new(1, 5).membership;
    for (number, host) in [0, 0, 1, 1, 2].into_iter().enumerate() {
        membership.enrol(number, RankOrder { host, slot: number, is_local: false });
    }
    (0..5).for_each(|number| membership.handle_rank_message(number, RankMessage::Ready(None)));
    (0..5).for_each(|number| membership.handle_rank_message(number, RankMessage::Synced));
    for (number, blamed) in [2, 2, 0, 0, 0].into_iter().enumerate() {
        let said =
            FailureReport { kind: FailureKind::Unreached, blamed: vec![blamed], text: "".into() };
        membership.handle_rank_message(number, RankMessage::Ready(Some(said)));
    }
    let expelled = membership.actions.iter().filter_map(|action| match action {
        Action::Expel(number, _) => Some(*number),
        _ => None,
    });
    assert!(expelled.eq([0, 1]));
    assert!(membership.actions.contains(&Action::Announce(2, vec![2, 3, 4])));
}

#[test]
fn a_stall_puts_out_the_worker_that_was_in_no_call_and_not_one_that_is_slow_to_come() {
    let mut membership = Job::new(1, 4).membership;
    (0..4).for_each(|number| membership.enrol(number, RankOrder::default()));
    (0..4).for_each(|number| membership.handle_rank_message(number, RankMessage::Ready(None)));
    (0..4).for_each(|number| membership.handle_rank_message(number, RankMessage::Synced));
    // Worker 2 hangs, and 3 is not of the set.
    for number in [0, 1] {
        membership.handle_rank_message(number, RankMessage::Stalled((0..3).into(), "".into()));
    }
    let said = FailureReport { kind: FailureKind::Stall, blamed: vec![], text: "".into() };
    membership.handle_rank_message(0, RankMessage::Ready(Some(said.clone())));
    for _ in 0..20 {
        membership.handle_tick();
        (0..4).for_each(|number| membership.handle_rank_message(number, RankMessage::Alive));
    }
    for number in [1, 3] {
        membership.handle_rank_message(number, RankMessage::Ready(Some(said.clone())));
    }
    assert!(membership.actions.contains(&Action::Announce(2, vec![0, 1, 3])));
}
