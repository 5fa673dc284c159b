//! Who is in an elastic job's group. It has no sockets and no clock: messages, losses and ticks go
//! in, and actions come out.
//!
//! A group is either *running* or, once a member has left it, *gathering*. The next forms when each
//! member is waiting or gone, so two groups never train at once.

mod gathering;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use halay_core::launcher_connection::{FailureReport, Notice, RankMessage};

use super::Sizes;
use crate::blame::Stall;

/// Times are in ticks, so that a job which is suspended as a whole loses nobody.
#[derive(Clone, Copy)]
pub struct Rules {
    pub(super) sizes: Sizes,
    pub reset_limit: Option<u64>,
    /// How long a worker may leave ticks unanswered.
    pub silence_ticks: u64,
    /// The same on another host, whose answers come through ssh, which is slow to get over an outage.
    pub remote_silence_ticks: u64,
    /// How long a group may take to gather.
    pub gathering_ticks: u64,
    /// How long after a stall the workers that were in a call have to say so.
    pub stall_ticks: u64,
    /// How long a newcomer waits for others that are starting, to save the group a reset.
    pub company_ticks: u64,
}

/// Ranks are given in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankOrder {
    pub host: usize,
    pub slot: usize,
    pub is_local: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(usize, Notice),
    /// Kill a worker, for this fault of its own.
    Expel(usize, String),
    /// Kill a worker that is not needed.
    Retire(usize),
    /// This group is forming, with these workers as its ranks.
    Announce(u64, Vec<usize>),
    /// The group has too few workers, and waits for this many.
    Await(usize),
    /// The whole group has been silent for long, and is waited for.
    Pause,
    Fail(Failure),
}

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// No worker is left, or none that holds the state.
    AllLost,
    /// A restart may help.
    Stuck(String),
    /// It would not.
    Hopeless(String),
}

pub struct Membership {
    rules: Rules,
    workers: BTreeMap<usize, Worker>,
    /// The latest group's number, from 1, and its workers by rank. Some may be gone.
    number: u64,
    group: Vec<usize>,
    /// `None` while the group runs.
    gathering: Option<Gathering>,
    /// The ranks of that group that have said that they were in a call when one timed out.
    stall: Stall,
    is_told_to_regroup: bool,
    /// Whether any worker has held the job's state.
    has_state: bool,
    is_over: bool,
    /// For how long the whole group has been silent.
    paused_ticks: u64,
    actions: VecDeque<Action>,
}

#[derive(Default)]
struct Worker {
    seat: RankOrder,
    phase: Phase,
    /// Its rank, if it is of the latest group.
    rank: Option<usize>,
    holds_state: bool,
    /// Whether its host is no longer on offer.
    is_retiring: bool,
    silent_ticks: u64,
    /// Since it first asked for a place.
    age_ticks: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Starting,
    Ready,
    Placed,
    Done,
}

#[derive(Default)]
struct Gathering {
    ticks: u64,
    /// By rank.
    complaints: BTreeMap<usize, FailureReport>,
    /// Whether the group is known to have ended for a loss, or for new hosts.
    is_explained: bool,
    is_abandoned: bool,
    is_announced: bool,
}

impl Membership {
    pub fn new(rules: Rules) -> Self {
        Membership {
            rules,
            workers: BTreeMap::new(),
            number: 0,
            group: Vec::new(),
            gathering: Some(Gathering { is_explained: true, ..Gathering::default() }),
            stall: Stall::default(),
            is_told_to_regroup: false,
            has_state: false,
            is_over: false,
            paused_ticks: 0,
            actions: VecDeque::new(),
        }
    }

    /// Whether a worker is still of the job.
    pub fn has(&self, worker: usize) -> bool {
        self.workers.contains_key(&worker)
    }

    pub fn rank_of(&self, worker: usize) -> Option<usize> {
        self.workers.get(&worker)?.rank
    }

    /// How many more workers the job can use.
    pub fn room(&self) -> usize {
        let staying = self.workers.values().filter(|worker| !worker.is_retiring).count();
        if self.is_over { 0 } else { self.rules.sizes.max.saturating_sub(staying) }
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Notes a worker that is about to start.
    pub fn enrol(&mut self, number: usize, seat: RankOrder) {
        self.workers.insert(number, Worker { seat, ..Worker::default() });
    }

    /// Forgets a worker that will never start.
    pub fn withdraw(&mut self, number: usize) {
        if self.workers.get(&number).is_some_and(|worker| worker.phase == Phase::Starting) {
            self.handle_loss(number, "");
        }
    }

    /// Notes which workers' slots are still on offer.
    pub fn handle_offer(&mut self, is_wanted: impl Fn(usize) -> bool) {
        self.workers
            .iter_mut()
            .for_each(|(&number, worker)| worker.is_retiring = !is_wanted(number));
        for number in self.select(|worker| worker.is_retiring && worker.rank.is_none()) {
            self.retire(number);
        }
        self.review();
    }

    /// Lets a group of any size form, so that it can save its work and stop.
    pub fn handle_stop(&mut self) {
        if mem::replace(&mut self.rules.sizes.min, 1) > 1 {
            self.review();
        }
    }

    pub fn handle_rank_message(&mut self, number: usize, rank_message: RankMessage) {
        let Some(worker) = self.workers.get_mut(&number) else { return };
        worker.silent_ticks = 0;
        match (rank_message, worker.rank) {
            (RankMessage::Ready(_), _) if self.is_over => {
                self.tell(number, Notice::Ended("the job is ending".into()));
            }
            (RankMessage::Ready(complaint), rank) => {
                let was_in_group = matches!(worker.phase, Phase::Placed | Phase::Done);
                worker.phase = Phase::Ready;
                if let Some(rank) = rank.filter(|_| was_in_group) {
                    self.leave_group(rank, complaint);
                }
            }
            (RankMessage::Ticket(group, text), Some(0)) if group == self.number => {
                for guest in
                    self.select(|guest| guest.phase == Phase::Placed && guest.rank != Some(0))
                {
                    self.tell(guest, Notice::Ticket(text.clone()));
                }
            }
            (RankMessage::Stalled(among, text), Some(rank)) => self.stall.add(rank, &among, text),
            (RankMessage::Synced, Some(_)) => (worker.holds_state, self.has_state) = (true, true),
            (RankMessage::Done, Some(_)) if worker.phase == Phase::Placed => {
                worker.phase = Phase::Done
            }
            (RankMessage::GivesUp(why), _) if !self.is_over => self.fail(Failure::Hopeless(why)),
            _ => return,
        }
        self.review();
    }

    /// Notes that a worker has failed. `why` is for the other ranks.
    pub fn handle_loss(&mut self, number: usize, why: &str) {
        self.remove(number, why);
        if self.workers.is_empty() && !self.is_over {
            self.fail(Failure::AllLost);
        }
        self.review();
    }

    /// Notes that a worker has exited with status 0. Tells whether that is as it should be.
    pub fn handle_success(&mut self, number: usize) -> bool {
        let is_member = self.number == 0 || self.rank_of(number).is_some();
        if is_member && !self.is_over {
            self.end(Notice::Ended(format!("worker {number} has finished")));
        }
        is_member
    }

    pub fn handle_tick(&mut self) {
        // Putting out every member would lose the state, and they may only be suspended.
        let is_paused = self.is_group_silent();
        self.paused_ticks = if is_paused { self.paused_ticks + 1 } else { 0 };
        if self.paused_ticks == self.rules.silence_ticks && !self.is_over {
            self.actions.push_back(Action::Pause);
        }
        for (&number, worker) in &mut self.workers {
            if worker.phase != Phase::Starting && !self.is_over {
                worker.silent_ticks += u64::from(!is_paused || worker.silent_ticks == 0);
                worker.age_ticks += 1;
                self.actions.push_back(Action::Tell(number, Notice::Tick));
            }
        }
        // A program may take its time to begin, as long as nobody is kept waiting.
        let is_waiting = self.workers.len() < self.rules.sizes.min
            || self.workers.values().any(|worker| worker.phase != Phase::Starting);
        if let Some(gathering) = &mut self.gathering {
            gathering.ticks += u64::from(is_waiting && !is_paused);
        }
        self.review();
    }

    /// Whether all that hold the state have left a tick unanswered, or all who could if none does.
    fn is_group_silent(&self) -> bool {
        let counts = |worker: &&Worker| match self.has_state {
            true => worker.holds_state,
            false => worker.phase != Phase::Starting,
        };
        let silences = self.workers.values().filter(counts).map(|worker| worker.silent_ticks);
        silences.min().is_some_and(|ticks| ticks > 0)
    }

    fn leave_group(&mut self, rank: usize, complaint: Option<FailureReport>) {
        let gathering = self.gathering.get_or_insert_default();
        let Some(complaint) = complaint else {
            gathering.is_explained = true;
            return;
        };
        let why = complaint.text.clone();
        gathering.complaints.insert(rank, complaint);
        self.abandon(&why);
    }

    /// Tells the members that have yet to leave the group that it has failed.
    fn abandon(&mut self, why: &str) {
        if !mem::replace(&mut self.gathering.get_or_insert_default().is_abandoned, true) {
            for number in self.select(|worker| matches!(worker.phase, Phase::Placed | Phase::Done))
            {
                self.tell(number, Notice::Abandon(why.into()));
            }
        }
    }

    fn remove(&mut self, number: usize, why: &str) {
        if self.workers.remove(&number).is_some_and(|lost| lost.rank.is_some()) && !self.is_over {
            self.abandon(why);
            self.gathering.get_or_insert_default().is_explained = true;
        }
    }

    /// Lets a worker go through no fault of its own.
    pub fn retire(&mut self, number: usize) {
        self.workers.remove(&number);
        self.actions.push_back(Action::Retire(number));
    }

    fn fail(&mut self, failure: Failure) {
        self.actions.push_back(Action::Fail(failure));
        self.end(Notice::Ended("the launcher has given the job up".into()));
    }

    /// There will be no further group, and its members are to end by themselves.
    fn end(&mut self, notice: Notice) {
        self.is_over = true;
        let has_begun = self.number > 0;
        for number in self.select(|_| true) {
            match self.rank_of(number) {
                None if has_begun => self.retire(number),
                _ => self.tell(number, notice.clone()),
            }
        }
    }

    fn tell(&mut self, number: usize, notice: Notice) {
        self.actions.push_back(Action::Tell(number, notice));
    }

    fn select(&self, is_meant: impl Fn(&Worker) -> bool) -> Vec<usize> {
        self.workers
            .iter()
            .filter(|(_, worker)| is_meant(worker))
            .map(|(&number, _)| number)
            .collect()
    }
}
