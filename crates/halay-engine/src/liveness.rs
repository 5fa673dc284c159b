//! Liveness: noticing that a neighbour in the tree is gone, and spreading the news.
//!
//! Taking a rank out of the tree leaves pieces that each touch it, so every survivor hears of its
//! loss. A rank passes on only what is news to it, so a whole job shutting down costs a message or
//! two on each edge.

use std::collections::VecDeque;

use halay_core::{Error, ErrorKind};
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
    /// The sender is alive.
    Heartbeat,
    /// The job has failed.
    Failed(Error),
    /// A rank has shut down.
    Left(Departure),
}

/// A rank's shutdown. What it had finished by then, the others can finish too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    /// Who left.
    pub rank: usize,
    /// The ordered calls that it completed.
    pub ordered_calls: u64,
    /// The coordinator's decisions that it carried out.
    pub decisions: u64,
    /// Whether it left by unwinding from a panic.
    pub panicked: bool,
}

/// All that a rank knows to have gone wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// The first failure that it heard of.
    pub failure: Option<Error>,
    /// The first of the departures with the fewest ordered calls.
    pub fewest_calls: Option<Departure>,
    /// The first of those with the fewest decisions.
    pub fewest_decisions: Option<Departure>,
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
        if matches!(notice, Notice::Left(departure) if departure.rank == from) {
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
        self.tell_all(Notice::Heartbeat, None);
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
    /// Returns whether `notice` told anything new.
    fn absorb(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::Failed(error) if self.failure.is_none() => {
                self.failure = Some(error.clone());
                true
            }
            &Notice::Left(departure) => {
                let keep_fewest = |known: &mut Option<Departure>, count: fn(Departure) -> u64| {
                    let fewer = known.is_none_or(|known| count(departure) < count(known));
                    if fewer {
                        *known = Some(departure);
                    }
                    fewer
                };
                keep_fewest(&mut self.fewest_calls, |left| left.ordered_calls)
                    | keep_fewest(&mut self.fewest_decisions, |left| left.decisions)
            }
            Notice::Failed(_) | Notice::Heartbeat => false,
        }
    }
}
