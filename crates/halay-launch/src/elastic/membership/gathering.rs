//! When a group ends, who is put out for it, and who is in the next.

use std::collections::BTreeSet;
use std::mem;

use halay_core::launcher_connection::{FailureKind, Notice, Place};

use super::{Action, Failure, Membership, Phase, Worker};
use crate::blame::{Stall, suspect};

impl Membership {
    /// Acts on all that is known.
    pub(super) fn review(&mut self) {
        if self.is_over {
            return;
        }
        self.expel_the_silent();
        self.expel_the_hung();
        if self.has_state && !self.any(|worker| worker.holds_state) {
            self.fail(Failure::AllLost);
        } else if self.gathering.is_some() {
            self.gather();
        } else if !self.any(|worker| worker.phase == Phase::Placed) {
            self.end(Notice::Finished);
        } else if self.would_gain_by_regrouping()
            && !mem::replace(&mut self.is_told_to_regroup, true)
        {
            self.group.clone().into_iter().for_each(|member| self.tell(member, Notice::Regroup));
        }
    }

    /// A worker that its peers have given up on need not be silent for the whole time here too.
    fn expel_the_silent(&mut self) {
        let complaints = self.gathering.iter().flat_map(|gathering| gathering.complaints.values());
        let losses = complaints.filter(|said| said.is_of_loss());
        let blamed: BTreeSet<_> = losses.flat_map(|said| &said.blamed).collect();
        let limit = self.rules.silence_ticks;
        let is_silent = |worker: &Worker| {
            let is_blamed = worker.rank.is_some_and(|rank| blamed.contains(&rank));
            let unblamed =
                if worker.seat.is_local { limit } else { self.rules.remote_silence_ticks };
            worker.silent_ticks > if is_blamed { limit / 2 } else { unblamed }
        };
        for number in self.select(is_silent) {
            self.expel(
                number,
                "is frozen or unreachable: it gave no answer within HALAY_PEER_TIMEOUT",
            );
        }
    }

    /// After a stall, a worker that was waited for and was in no call is stuck in its own code. It
    /// still answers ticks, since a thread of Halay's does that.
    fn expel_the_hung(&mut self) {
        let Some(gathering) = &self.gathering else { return };
        let has_stalled = gathering.complaints.values().any(|said| said.kind == FailureKind::Stall);
        if !has_stalled || gathering.ticks <= self.rules.stall_ticks {
            return;
        }
        let absent = BTreeSet::from_iter(self.stall.absentees().take(self.group.len()));
        for number in self.select(|worker| worker.phase == Phase::Placed) {
            if let Some(rank) = self.rank_of(number).filter(|rank| absent.contains(rank)) {
                let fault = format!(
                    "hangs in its own code: as rank {rank}, it made no call while the others \
                     waited for HALAY_STALL_TIMEOUT"
                );
                self.expel(number, &fault);
            }
        }
    }

    fn would_gain_by_regrouping(&self) -> bool {
        let staying = self.select(|worker| worker.rank.is_some() && !worker.is_retiring).len();
        let patience = if self.any(|worker| worker.phase == Phase::Starting) {
            self.rules.company_ticks
        } else {
            0
        };
        let can_grow = staying < self.rules.sizes.max
            && self.may_reset()
            && self.any(|worker| worker.phase == Phase::Ready && worker.age_ticks >= patience);
        let can_shrink = 0 < staying && staying < self.group.len();
        (can_grow || can_shrink) && !self.any(|worker| worker.rank.is_some() && !worker.holds_state)
    }

    fn may_reset(&self) -> bool {
        self.rules.reset_limit.is_none_or(|limit| self.number <= limit)
    }

    fn gather(&mut self) {
        let limit = self.rules.gathering_ticks;
        let is_overdue = self.gathering.as_ref().is_some_and(|gathering| gathering.ticks > limit);
        let is_first = self.number == 0;
        let late = self
            .select(|worker| worker.phase != Phase::Ready && (is_first || worker.rank.is_some()));
        if !late.is_empty() {
            if is_overdue {
                late.into_iter()
                    .for_each(|number| self.expel(number, "did not come within --elastic-timeout"));
                self.review();
            }
            return;
        }
        if !self.may_reset() {
            let why = format!(
                "the group has re-formed {} times, which is --reset-limit",
                self.number - 1
            );
            return self.fail(Failure::Stuck(why));
        }
        if self.gathering.as_ref().is_some_and(|gathering| !gathering.is_explained) {
            self.find_fault();
            return self.review();
        }
        let (next, min) = (self.choose(), self.rules.sizes.min);
        if next.len() >= min {
            self.form(next);
        } else if is_overdue {
            let needed = if is_first { self.rules.sizes.first } else { min };
            self.fail(Failure::Stuck(format!(
                "the job needs {needed} ranks, and had {} when --elastic-timeout passed; offer \
                 more hosts, or ask for fewer ranks",
                next.len()
            )));
        } else if let Some(gathering) = self.gathering.as_mut().filter(|_| !is_first)
            && !mem::replace(&mut gathering.is_announced, true)
        {
            self.actions.push_back(Action::Await(min - next.len()));
        }
    }

    /// The group has failed although every member is alive and answers, so the fault lies between
    /// them. A host that others could not reach goes out as a whole.
    fn find_fault(&mut self) {
        let complaints = mem::take(&mut self.gathering.get_or_insert_default().complaints);
        let at = |rank: usize| self.workers.get(self.group.get(rank)?);
        let found = suspect(&complaints, |rank| at(rank).is_some_and(|worker| !worker.holds_state));
        let Some((rank, said, host)) =
            found.and_then(|(rank, said)| Some((rank, said, at(rank)?.seat.host)))
        else {
            if let Some(said) = complaints.values().find(|said| said.kind == FailureKind::Stall) {
                let why = format!("the ranks waited for each other: {}", said.text);
                return self.fail(Failure::Hopeless(why));
            }
            let why = complaints.into_values().next().map(|said| said.text);
            return self.fail(Failure::Stuck(why.unwrap_or_default()));
        };
        let is_at_home = |other| at(other).is_some_and(|worker| worker.seat.host == host);
        let goes_alone = said.kind == FailureKind::Lost || (0..self.group.len()).all(is_at_home);
        let is_at_fault =
            |worker: &Worker| worker.rank == Some(rank) || !goes_alone && worker.seat.host == host;
        for number in self.select(is_at_fault) {
            self.expel(number, &format!("is cut off from the other ranks: {}", said.text));
        }
    }

    /// A retiring worker stays only for as long as nobody else holds the state.
    fn choose(&mut self) -> Vec<usize> {
        let is_replaceable = self.any(|worker| worker.holds_state && !worker.is_retiring);
        let keeper = self.select(|worker| worker.holds_state && !is_replaceable).first().copied();
        for number in self.select(|worker| worker.is_retiring) {
            if Some(number) != keeper {
                self.retire(number);
            }
        }
        let mut ready = self.select(|worker| worker.phase == Phase::Ready);
        ready.sort_by_key(|number| !self.workers[number].holds_state);
        ready.truncate(self.rules.sizes.max.max(1 + usize::from(keeper.is_some())));
        ready.sort_by_key(|number| self.workers[number].seat);
        ready
    }

    fn form(&mut self, group: Vec<usize>) {
        // What a worker holds counts for nothing once a group has trained without it.
        let members = BTreeSet::from_iter(group.iter().copied());
        for number in self.select(|worker| worker.rank.is_some()) {
            if !members.contains(&number) {
                self.retire(number);
            }
        }
        let seats: Vec<_> = group.iter().map(|number| self.workers[number].seat).collect();
        let on_one_host = seats.iter().all(|seat| seat.is_local)
            || seats.iter().all(|seat| seat.host == seats[0].host);
        (self.number, self.gathering, self.is_told_to_regroup) = (self.number + 1, None, false);
        self.stall = Stall::default();
        self.actions.push_back(Action::Announce(self.number, group.clone()));
        for (rank, &number) in group.iter().enumerate() {
            self.workers.entry(number).and_modify(|worker| {
                (worker.phase, worker.rank) = (Phase::Placed, Some(rank));
            });
            let place = Place { group: self.number, rank, size: group.len(), on_one_host };
            self.tell(number, Notice::Place(place));
        }
        self.group = group;
    }

    fn expel(&mut self, number: usize, fault: &str) {
        self.actions.push_back(Action::Expel(number, fault.into()));
        self.remove(number, &format!("worker {number} {fault}"));
    }

    fn any(&self, is_meant: impl Fn(&Worker) -> bool) -> bool {
        self.workers.values().any(is_meant)
    }
}
