//! What ranks tell each other about failures and shutdowns.

use std::collections::BTreeMap;

use halay_core::{Error, RankSet};
use serde::{Deserialize, Serialize};

/// What neighbours tell each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The sender is alive, and knows these ranks to have shut down.
    Heartbeat(RankSet),
    /// The job has failed.
    Failed(Error),
    /// A rank has shut down.
    Left(Departure),
    /// All that a new neighbour knows.
    Summary(News),
}

/// A rank's shutdown. What it had finished by then, the others can finish too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    /// Who left.
    pub rank: usize,
    /// The number of each channel that it had, and the calls or decisions that it completed there.
    pub finished: Vec<(u64, u64)>,
    /// Whether it left by unwinding from a panic.
    pub panicked: bool,
}

/// A rank's shutdown, as it concerns one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Exit {
    pub rank: usize,
    pub finished: u64,
    pub panicked: bool,
}

/// All that a rank knows to have gone wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct News {
    /// The first failure that it heard of.
    pub failure: Option<Error>,
    /// For each channel, the first of the ranks that left having finished the least.
    pub earliest: BTreeMap<u64, Exit>,
    /// Ranks that have shut down. This spreads only with the heartbeats.
    pub left: RankSet,
}

impl News {
    /// Whether a rank that knows all this could still wait for the one that makes `departure`.
    pub fn lacks(&self, departure: &Departure) -> bool {
        let is_earliest = |&(channel, finished): &(u64, u64)| self.is_earliest(channel, finished);
        self.failure.is_none() && departure.finished.iter().any(is_earliest)
    }

    /// Returns whether `notice` told anything that must be passed on at once.
    pub(crate) fn absorb(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::Failed(error) => self.note_failure(error),
            &Notice::Left(Departure { rank, ref finished, panicked }) => {
                self.left.merge(&RankSet::from_iter([rank]));
                let exit = |&(channel, finished)| (channel, Exit { rank, finished, panicked });
                self.note_exits(finished.iter().map(exit))
            }
            Notice::Heartbeat(left) => {
                self.left.merge(left);
                false
            }
            Notice::Summary(News { failure, earliest, left }) => {
                self.left.merge(left);
                let has_failed = failure.as_ref().is_some_and(|error| self.note_failure(error));
                self.note_exits(earliest.clone().into_iter()) || has_failed
            }
        }
    }

    fn note_failure(&mut self, error: &Error) -> bool {
        let is_first = self.failure.is_none();
        self.failure.get_or_insert_with(|| error.clone());
        is_first
    }

    fn note_exits(&mut self, exits: impl Iterator<Item = (u64, Exit)>) -> bool {
        let mut is_news = false;
        for (channel, exit) in exits {
            if self.is_earliest(channel, exit.finished) {
                self.earliest.insert(channel, exit);
                is_news = true;
            }
        }
        is_news
    }

    fn is_earliest(&self, channel: u64, finished: u64) -> bool {
        self.earliest.get(&channel).is_none_or(|known| finished < known.finished)
    }
}
