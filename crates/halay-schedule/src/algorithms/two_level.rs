//! Rings within hosts around rings of hosts. For h hosts, each sends 2b(h-1)/h bytes over the
//! network, however many ranks it has.
//!
//! The data is cut into as many lanes as the smallest host has ranks, and each lane into a block
//! for each host.
//!
//! 1. Each host reduces lane `l` onto its `l`th rank, around its own ring.
//! 2. The `l`th ranks of all hosts allreduce lane `l` around rings of hosts.
//! 3. Each host spreads the lanes around its own ring.
//!
//! Many hosts form a grid with a ring along each side, so 2,048 = 8·8·8·4 take 48 rounds where one
//! ring would take 4,094. Each ring deals out the blocks that the one before left to its members.
//! The first, which carries the most, joins neighbours.

use std::collections::BTreeMap;

use super::ring::Ring;
use crate::{Blocks, Schedule, Step};

/// The most hosts in a ring, unless their number has a larger prime factor.
const RING_HOSTS: usize = 8;

/// The ranks of a job, by host.
pub struct Hosts {
    /// In rising order, the hosts' numbers and their ranks.
    hosts: Vec<(usize, Vec<usize>)>,
    /// How many ranks the hosts before each one have, and then all of them.
    ranks_before: Vec<usize>,
    lanes: usize,
}

/// The hosts in each ring of the grid. Their product is `hosts`.
pub fn sides(mut hosts: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let mut sides = (2..=RING_HOSTS).rev().chain(RING_HOSTS..=hosts);
        sides.find(|&side| hosts.is_multiple_of(side)).inspect(|side| hosts /= side)
    })
}

impl Hosts {
    /// `hosts` has the same number for ranks that share a host.
    pub fn new(hosts: &[usize]) -> Self {
        let mut members = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, &host) in hosts.iter().enumerate() {
            members.entry(host).or_default().push(rank);
        }
        let mut ranks_before = vec![0];
        for (place, ranks) in members.values().enumerate() {
            ranks_before.push(ranks_before[place] + ranks.len());
        }
        let lanes = members.values().map(Vec::len).min().unwrap_or(1);
        Hosts { hosts: members.into_iter().collect(), ranks_before, lanes }
    }

    /// The part of `rank`, which is on `host`.
    pub fn allreduce(&self, rank: usize, host: usize) -> Schedule {
        let (lanes, count) = (self.lanes, self.hosts.len());
        let place = self.hosts.partition_point(|&(other, _)| other < host);
        let neighbours = &self.hosts[place].1;
        let lane = neighbours.partition_point(|&other| other < rank);
        let within = Ring {
            members: neighbours.iter().map(|&rank| (rank, 1)).collect(),
            place: lane,
            share: &|lane| (lane < lanes).then_some(Blocks { first: lane * count, count }),
        };
        let across = if lane < lanes { self.across(place, lane) } else { Vec::new() };
        let steps = [within.reduce_scatter(), across, within.allgather()].concat();
        // The network's steps set the size of a chunk.
        let blocks_per_step = sides(count).next().map_or(1, |side| count / side);
        Schedule { blocks_per_step, ..Schedule::new(lanes * count, steps) }
    }

    fn across(&self, place: usize, lane: usize) -> Vec<Step> {
        let (mut folds, mut spreads) = (Vec::new(), Vec::new());
        let mut own = Blocks { first: lane * self.hosts.len(), count: self.hosts.len() };
        // A rank holds the sum over a run of this many hosts.
        let mut stride = 1;
        for side in sides(self.hosts.len()) {
            let (seat, count) = (place / stride % side, own.count / side);
            let member = |other: usize| {
                let host = place - seat * stride + other * stride;
                let run = host - host % stride;
                (self.hosts[host].1[lane], self.ranks_before[run + stride] - self.ranks_before[run])
            };
            let share = move |seat: usize| Blocks { first: own.first + seat * count, count };
            let members = (0..side).map(member).collect();
            let ring = Ring { members, place: seat, share: &|seat| Some(share(seat)) };
            folds.extend(ring.reduce_scatter());
            spreads.splice(..0, ring.allgather());
            (own, stride) = (share(seat), stride * side);
        }
        [folds, spreads].concat()
    }
}
