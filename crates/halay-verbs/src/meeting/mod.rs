//! Two ranks agree on pairs of ports, prove them with a transfer, and open a link.
//!
//! ```text
//! both     their ports
//! leader   a plan: prove these pairs | open a link on these | stop
//! both     the addresses of a queue pair for each pair; then, once connected, how that went
//! both     an RDMA write of a full packet on each; then how that went
//! ```
//!
//! Both ends always learn the outcome, so they can go on together over the socket if it is bad.

mod record;
mod round;
mod side_channel;
mod trial;

use std::io;

pub use record::Record;
use round::Round;
use serde::{Deserialize, Serialize};
pub use side_channel::SideChannel;
use side_channel::swap;
pub use trial::{Speed, Trial};

use crate::choice::{Endpoint, Pair, every_pair, matched_pairs, rails_among};
use crate::link::MAX_RAILS;
use crate::{Rdma, VerbsLink};

/// The most pairs that are proven at once, each on a thread.
const MAX_PAIRS: usize = 64;

/// Which end of a meeting a rank is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It makes the plans.
    Leader,
    /// It does as it is told.
    Follower,
}

/// Pairs are as the leader sees them.
#[derive(Clone, Serialize, Deserialize)]
enum Plan {
    Prove(Vec<Pair>),
    Open(Vec<Pair>),
    /// The pairs that work, or why none does.
    Stop(Result<Vec<Pair>, String>),
}

impl Rdma {
    /// Returns this rank's ports that reach the peer, or why none does. The outer error is
    /// `side_channel`'s.
    pub fn prove(
        &self,
        side_channel: &mut dyn SideChannel,
        role: Role,
    ) -> io::Result<Result<Vec<String>, String>> {
        let mut round = Round::begin(self, side_channel, role)?;
        let Plan::Stop(proven) = round.settle(|proven| Plan::Stop(Ok(proven)))? else {
            return Err(unexpected());
        };
        let name = |pair: &Pair| Some(self.endpoints.get(pair.near.0)?.name.clone());
        Ok(proven.map(|pairs| pairs.iter().filter_map(name).collect()))
    }

    /// Opens a link, or gives both ends the reason why not. The outer error is `side_channel`'s.
    pub fn connect(
        &self,
        side_channel: &mut dyn SideChannel,
        role: Role,
    ) -> io::Result<Result<VerbsLink, String>> {
        let mut round = Round::begin(self, side_channel, role)?;
        let (options, far) = (&self.resources.options, round.far.clone());
        let plan = round.settle(|proven| {
            let ports = rails_among(
                proven,
                (&self.endpoints, &far),
                options.is_ordered(),
                self.among_sharers,
            );
            let layers = options.queue_pairs.min(MAX_RAILS / ports.len().max(1));
            Plan::Open(ports.repeat(layers))
        })?;
        match plan {
            Plan::Open(pairs) if (1..=MAX_RAILS).contains(&pairs.len()) => round.open(&pairs),
            Plan::Stop(Err(why)) => Ok(Err(why)),
            _ => Err(unexpected()),
        }
    }
}

impl Round<'_> {
    /// Proves pairs until some work, and returns the plan that the leader then makes, with its pairs
    /// as this end sees them.
    fn settle(&mut self, conclude: impl FnOnce(Vec<Pair>) -> Plan) -> io::Result<Plan> {
        if self.role == Role::Leader {
            let plan = self.find_paths()?.map_or_else(|why| Plan::Stop(Err(why)), conclude);
            swap(self.side_channel, &Some(&plan)).map(drop::<Option<Plan>>)?;
            return Ok(plan);
        }
        let mirror = |pairs: Vec<Pair>| pairs.into_iter().map(Pair::mirrored).collect::<Vec<_>>();
        loop {
            match swap(self.side_channel, &None::<Plan>)? {
                Some(Plan::Prove(pairs)) if pairs.len() <= MAX_PAIRS => {
                    _ = self.prove(&mirror(pairs))?
                }
                Some(Plan::Open(pairs)) => return Ok(Plan::Open(mirror(pairs))),
                Some(Plan::Stop(outcome)) => return Ok(Plan::Stop(outcome.map(mirror))),
                _ => return Err(unexpected()),
            }
        }
    }

    /// Tries the likely pairs, and only if none works, the rest.
    fn find_paths(&mut self) -> io::Result<Result<Vec<Pair>, String>> {
        let (near, far, record) = (&self.rdma.endpoints, self.far.clone(), &self.rdma.record);
        let ends = |pair: &Pair| pair.ends(near, &far);
        let (mut likely, mut all) = (matched_pairs(near, &far), every_pair(near, &far));
        likely.retain(|pair| !record.reaches_nobody(&near[pair.near.0]));
        all.truncate(MAX_PAIRS);
        for mut pairs in [likely, all.clone()] {
            let untried: Vec<_> = pairs
                .iter()
                .copied()
                .filter(|pair| ends(pair).and_then(|ends| record.outcome(ends)).is_none())
                .collect();
            if !untried.is_empty() {
                swap(self.side_channel, &Some(Plan::Prove(untried.clone())))
                    .map(drop::<Option<Plan>>)?;
                for (pair, outcome) in untried.iter().zip(self.prove(&untried)?) {
                    ends(pair).into_iter().for_each(|ends| record.note(ends, outcome.clone()));
                }
            }
            pairs.retain(|pair| ends(pair).and_then(|ends| record.outcome(ends)) == Some(Ok(())));
            if !pairs.is_empty() {
                return Ok(Ok(pairs));
            }
        }
        Ok(Err(record.account(all.iter().filter_map(ends)).unwrap_or_else(|| unlike(near, &far))))
    }
}

fn unlike(near: &[Endpoint], far: &[Endpoint]) -> String {
    let list = |endpoints: &[Endpoint]| {
        let describe = |end: &Endpoint| {
            let gids: Vec<_> = end.gids.iter().map(ToString::to_string).collect();
            format!("{} ({}, GID {})", end.name, end.layer, gids.join(", "))
        };
        endpoints.iter().map(describe).collect::<Vec<_>>().join(", ")
    };
    format!(
        "one has {} and the other {}; both need the same link layer, address family and version of RoCE",
        list(near),
        list(far)
    )
}

fn unexpected() -> io::Error {
    io::Error::other("the other end broke the rules for setting up RDMA")
}
