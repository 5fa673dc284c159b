//! The ring: 2(n-1) rounds, in which a rank sends 2b(n-1)/n bytes in all, to one neighbour.
//!
//! There is a block for each rank. Block `r` starts at rank `r + 1` and goes once around the
//! ring, taking up each contribution, so that rank `r` completes it. It then goes around again.
//! A chunk makes both trips before the next one starts, so it is still in cache for the second.

use crate::{Blocks, Operands, Receive, Schedule, Send, Source, Step};

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let members = (0..size).map(|rank| (rank, 1)).collect();
    let ring = Ring { members, place: rank, share: &|place| Some(Blocks::one(place)) };
    Schedule::new(size, [ring.reduce_scatter(), ring.allgather()].concat())
}

/// Some ranks in a ring, as the one at `place` sees it.
pub struct Ring<'a> {
    /// Each one's rank, and how many contributions it starts with.
    pub members: Vec<(usize, usize)>,
    pub place: usize,
    /// The blocks that the member at a place completes, if any.
    pub share: &'a dyn Fn(usize) -> Option<Blocks>,
}

impl Ring<'_> {
    pub fn reduce_scatter(&self) -> Vec<Step> {
        let (own, mut incoming) = (self.members[self.place].1, 0);
        let round = |round| {
            let source = Source::holding(own + incoming);
            incoming += self.members[self.behind(round)].1;
            self.step(round, source, Some(Operands { own, incoming }))
        };
        (1..self.members.len()).map(round).collect()
    }

    pub fn allgather(&self) -> Vec<Step> {
        (0..self.members.len() - 1).map(|round| self.step(round, Source::Output, None)).collect()
    }

    /// Passes on the share of the member `distance` behind, and takes that of the one before it.
    fn step(&self, distance: usize, source: Source, reduce: Option<Operands>) -> Step {
        let rank_behind = |distance| self.members[self.behind(distance)].0;
        let (next, previous) = (rank_behind(self.members.len() - 1), rank_behind(1));
        let share = |distance| (self.share)(self.behind(distance));
        Step {
            send: share(distance).map(|blocks| Send { peer: next, blocks, source }),
            receive: share(distance + 1).map(|blocks| Receive { peer: previous, blocks, reduce }),
            lag: 0,
        }
    }

    fn behind(&self, distance: usize) -> usize {
        (self.place + self.members.len() - distance) % self.members.len()
    }
}
