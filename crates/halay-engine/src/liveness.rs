//! Liveness: noticing that a neighbour in the tree is gone, and spreading the news.
//!
//! Taking a rank out of the tree leaves pieces that each touch it, so every survivor hears of its
//! loss. A rank passes on only what is news to it, so a whole job shutting down costs a message or
//! two on each edge.

use std::collections::{BTreeMap, VecDeque};

use halay_core::{Error, ErrorKind, RankSet};
use serde::{Deserialize, Serialize};

/// One rank's watch over its neighbours.
pub struct Liveness {
    neighbours: Vec<Neighbour>,
    silent_ticks_allowed: u32,
    news: News,
    outgoing: VecDeque<(usize, Notice)>,
}

/// What neighbours tell each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The sender is alive, and knows these ranks to have shut down.
    Heartbeat(RankSet),
    /// The job has failed.
    Failed(Error),
    /// A rank has shut down.
    Left(Departure),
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Exit {
    pub rank: usize,
    pub finished: u64,
    pub panicked: bool,
}

/// All that a rank knows to have gone wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// The first failure that it heard of.
    pub failure: Option<Error>,
    /// For each channel, the first of the ranks that left having finished the least.
    pub earliest: BTreeMap<u64, Exit>,
    /// Ranks that have shut down. This spreads only with the heartbeats.
    pub left: RankSet,
}

struct Neighbour {
    rank: usize,
    /// How messages name it.
    label: String,
    silent_ticks: u32,
}

impl Liveness {
    /// Watches `neighbours`, given by rank and label.
    ///
    /// Silence is counted in ticks rather than by the clock, so a job that is suspended as a whole
    /// does not find every rank lost when it resumes.
    pub fn new(
        neighbours: impl Iterator<Item = (usize, String)>,
        silent_ticks_allowed: u32,
    ) -> Self {
        let neighbours =
            neighbours.map(|(rank, label)| Neighbour { rank, label, silent_ticks: 0 }).collect();
        Liveness {
            neighbours,
            silent_ticks_allowed,
            news: News::default(),
            outgoing: VecDeque::new(),
        }
    }

    /// What is known so far.
    pub fn news(&self) -> &News {
        &self.news
    }

    /// Whether any neighbour is left to watch.
    pub fn has_neighbours(&self) -> bool {
        !self.neighbours.is_empty()
    }

    /// Notes a notice from a neighbour.
    pub fn handle_notice(&mut self, from: usize, notice: Notice) {
        if matches!(&notice, Notice::Left(departure) if departure.rank == from) {
            self.neighbours.retain(|neighbour| neighbour.rank != from);
        }
        if let Some(neighbour) = self.neighbours.iter_mut().find(|known| known.rank == from) {
            neighbour.silent_ticks = 0;
        }
        if self.news.absorb(&notice) {
            self.tell_all(notice, Some(from));
        }
    }

    /// Notes that the connection to a neighbour ended.
    pub fn handle_disconnect(&mut self, rank: usize) {
        self.lose(
            rank,
            "ended without shutting down: it was killed, crashed or called exit; see its output",
        );
    }

    /// Sends heartbeats, and gives up on neighbours that have sent none for too long.
    pub fn handle_tick(&mut self) {
        self.neighbours.iter_mut().for_each(|neighbour| neighbour.silent_ticks += 1);
        let allowed = self.silent_ticks_allowed;
        while let Some(silent) = self.neighbours.iter().find(|known| known.silent_ticks > allowed) {
            self.lose(
                silent.rank,
                "sent no heartbeat within HALAY_PEER_TIMEOUT: it is frozen or unreachable; check \
                 the process and its network",
            );
        }
        self.tell_all(Notice::Heartbeat(self.news.left.clone()), None);
    }

    /// Spreads a failure that this rank found, unless an earlier one is known.
    pub fn handle_failure(&mut self, error: Error) {
        let notice = Notice::Failed(error);
        if self.news.absorb(&notice) {
            self.tell_all(notice, None);
        }
    }

    /// Announces this rank's own shutdown, and ends its watch.
    pub fn handle_shutdown(&mut self, departure: Departure) {
        self.tell_all(Notice::Left(departure), None);
        self.neighbours.clear();
    }

    /// The next notice to send, and to whom.
    pub fn poll_notice(&mut self) -> Option<(usize, Notice)> {
        self.outgoing.pop_front()
    }

    fn lose(&mut self, rank: usize, how: &str) {
        let Some(index) = self.neighbours.iter().position(|known| known.rank == rank) else {
            return;
        };
        let message = format!("{} {how}", self.neighbours[index].label);
        // It is told too, in case it is only slow.
        self.handle_failure(Error::new(ErrorKind::PeerLost, message).blaming(rank));
        self.neighbours.remove(index);
    }

    fn tell_all(&mut self, notice: Notice, except: Option<usize>) {
        let ranks = self.neighbours.iter().map(|neighbour| neighbour.rank);
        self.outgoing
            .extend(ranks.filter(|&rank| Some(rank) != except).map(|rank| (rank, notice.clone())));
    }
}

impl News {
    /// Returns whether `notice` told anything that must be passed on at once.
    fn absorb(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::Failed(error) if self.failure.is_none() => {
                self.failure = Some(error.clone());
                true
            }
            &Notice::Left(Departure { rank, ref finished, panicked }) => {
                self.left.merge(&(rank..rank + 1).into());
                let mut is_news = false;
                for &(channel, finished) in finished {
                    if self.earliest.get(&channel).is_none_or(|known| finished < known.finished) {
                        self.earliest.insert(channel, Exit { rank, finished, panicked });
                        is_news = true;
                    }
                }
                is_news
            }
            Notice::Heartbeat(left) => {
                self.left.merge(left);
                false
            }
            Notice::Failed(_) => false,
        }
    }
}
