//! Rings within hosts around a ring of hosts. For h hosts, each sends 2b(h-1)/h bytes over the
//! network, however many ranks it has.
//!
//! The data is cut into as many lanes as the smallest host has ranks, and each lane into a block
//! for each host.
//!
//! 1. Each host reduces lane `l` onto its `l`th rank, around its own ring.
//! 2. The `l`th ranks of all hosts allreduce lane `l` around a ring of hosts.
//! 3. Each host spreads the lanes around its own ring.

use std::collections::BTreeMap;

use super::ring::Ring;
use crate::{Blocks, Schedule};

/// `hosts` has the same number for ranks that share a host.
pub fn allreduce(rank: usize, hosts: &[usize]) -> Schedule {
    let mut members = BTreeMap::<usize, Vec<usize>>::new();
    hosts.iter().enumerate().for_each(|(rank, &host)| members.entry(host).or_default().push(rank));
    let lanes = members.values().map(Vec::len).min().unwrap_or(1);
    let count = members.len();

    let neighbours = &members[&hosts[rank]];
    let lane = neighbours.partition_point(|&other| other < rank);
    let within = Ring {
        members: neighbours.iter().map(|&rank| (rank, 1)).collect(),
        place: lane,
        share: &|lane| (lane < lanes).then_some(Blocks { first: lane * count, count }),
    };
    let across = (lane < lanes).then(|| {
        let across = Ring {
            members: members.values().map(|ranks| (ranks[lane], ranks.len())).collect(),
            place: members.range(..hosts[rank]).count(),
            share: &|host| Some(Blocks::one(lane * count + host)),
        };
        [across.reduce_scatter(), across.allgather()].concat()
    });
    let steps = [within.reduce_scatter(), across.unwrap_or_default(), within.allgather()].concat();
    // The network's steps set the size of a chunk.
    Schedule { blocks: lanes * count, blocks_per_step: 1, steps }
}
