//! Liveness: noticing that a neighbour in the tree is gone, and spreading the news.
//!
//! Taking a rank out of the tree leaves pieces that each touch it, so every survivor hears of its
//! loss. Its children then attach higher up, and the pieces swap what they know. A rank passes on
//! only what is news to it, so a whole job shutting down costs a message or two on each edge.

use std::collections::VecDeque;

use halay_core::{Error, ErrorKind, Loss};

use crate::blame::{Labels, Verdict};
use crate::{Departure, Heartbeats, News, Notice, tree};

/// A neighbour in good health is never silent for more ticks.
const LIVELY_TICKS: u32 = 2;

/// One rank's watch over its neighbours.
pub struct Liveness {
    rank: usize,
    heartbeats: Heartbeats,
    label: Labels,
    neighbours: Vec<Neighbour>,
    /// A failure that may be only a consequence of a neighbour's silence.
    symptom: Option<Error>,
    news: News,
    outgoing: VecDeque<(usize, Notice)>,
    changes: VecDeque<Change>,
}

/// What has become of a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It has long been silent. It is not given up on until an inquiry has brought a verdict.
    Suspected(usize),
    /// It has left, or is lost.
    Parted(usize),
}

#[derive(Default)]
struct Neighbour {
    rank: usize,
    silent_ticks: u32,
    verdict: Option<Verdict>,
    /// Until a new neighbour has spoken, it may shut down without knowing of this rank.
    is_on_trial: bool,
}

impl Liveness {
    /// The watch of `rank` among `size` ranks.
    pub fn new(rank: usize, size: usize, heartbeats: Heartbeats, label: Labels) -> Self {
        let neighbour = |rank| Neighbour { rank, ..Neighbour::default() };
        Liveness {
            rank,
            heartbeats,
            label,
            neighbours: tree::neighbours(rank, size).map(neighbour).collect(),
            symptom: None,
            news: News::default(),
            outgoing: VecDeque::new(),
            changes: VecDeque::new(),
        }
    }

    /// What is known so far.
    pub fn news(&self) -> &News {
        &self.news
    }

    /// The neighbours whose heartbeats are coming.
    pub fn lively(&self) -> impl Iterator<Item = usize> {
        let lively = self.neighbours.iter().filter(|known| known.silent_ticks <= LIVELY_TICKS);
        lively.map(|neighbour| neighbour.rank)
    }

    /// Notes a new neighbour: a parent in place of one that is gone, or such a parent's child.
    pub fn handle_attachment(&mut self, rank: usize) {
        self.neighbours.push(Neighbour { rank, is_on_trial: true, ..Neighbour::default() });
        self.outgoing.push_back((rank, Notice::Summary(self.news.clone())));
    }

    /// Notes a notice from a neighbour.
    pub fn handle_notice(&mut self, from: usize, notice: Notice) {
        if matches!(&notice, Notice::Left(departure) if departure.rank == from) {
            self.part(from);
        }
        if let Some(neighbour) = self.find(from) {
            *neighbour = Neighbour { rank: from, ..Neighbour::default() };
        }
        if self.news.absorb(&notice) {
            self.tell_all(notice, Some(from));
        }
    }

    /// Notes that the connection to a neighbour ended.
    pub fn handle_disconnect(&mut self, rank: usize) {
        if self.part(rank).is_some_and(|neighbour| !neighbour.is_on_trial) {
            let message = format!(
                "{} ended without shutting down: it was killed, crashed or called exit; see its output",
                (self.label)(rank)
            );
            self.handle_failure(Error::new(ErrorKind::PeerLost, message).losing(rank, Loss::Died));
        }
    }

    /// Sends heartbeats, and gives up on neighbours that have sent none for too long.
    pub fn handle_tick(&mut self) {
        for neighbour in &mut self.neighbours {
            if neighbour.silent_ticks == self.heartbeats.ticks_unsuspected() {
                self.changes.push_back(Change::Suspected(neighbour.rank));
            }
            neighbour.silent_ticks = neighbour.silent_ticks.saturating_add(1);
        }
        self.judge();
        self.tell_all(Notice::Heartbeat(self.news.left.clone()), None);
    }

    /// Notes the end of the inquiry into a [suspected](Change::Suspected) neighbour.
    pub fn handle_verdict(&mut self, rank: usize, verdict: Verdict) {
        let unsuspected = self.heartbeats.ticks_unsuspected();
        if let Some(neighbour) = self.find(rank).filter(|known| known.silent_ticks > unsuspected) {
            neighbour.verdict = Some(verdict);
        }
        self.judge();
    }

    /// Spreads a failure that this rank found, unless an earlier one is known.
    pub fn handle_failure(&mut self, error: Error) {
        let notice = Notice::Failed(error);
        if self.news.absorb(&notice) {
            self.tell_all(notice, None);
        }
    }

    /// As [`handle_failure`](Self::handle_failure), once no neighbour is under suspicion.
    pub fn handle_symptom(&mut self, error: Error) {
        self.symptom.get_or_insert(error);
        self.judge();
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

    /// The next change among the neighbours. Send the notices first.
    pub fn poll_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    fn judge(&mut self) {
        let (allowed, outage) = (self.heartbeats.ticks_allowed, self.heartbeats.outage_ticks());
        let unsuspected = self.heartbeats.ticks_unsuspected();
        let condemned = |known: &Neighbour| {
            let is_of_process = matches!(known.verdict?, Verdict::Ended | Verdict::Frozen);
            let allowed = if is_of_process { allowed } else { outage };
            Some((known.rank, known.verdict.filter(|_| known.silent_ticks > allowed)?))
        };
        while let Some((rank, verdict)) = self.neighbours.iter().find_map(condemned) {
            // It is told too, in case it is only slow.
            self.handle_failure(verdict.on_silence(self.rank, rank, &self.label));
            self.part(rank);
        }
        let is_calm = self.neighbours.iter().all(|known| known.silent_ticks <= unsuspected);
        if let Some(symptom) = self.symptom.take_if(|_| is_calm) {
            self.handle_failure(symptom);
        }
    }

    fn find(&mut self, rank: usize) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|known| known.rank == rank)
    }

    fn part(&mut self, rank: usize) -> Option<Neighbour> {
        let index = self.neighbours.iter().position(|known| known.rank == rank)?;
        self.changes.push_back(Change::Parted(rank));
        Some(self.neighbours.remove(index))
    }

    fn tell_all(&mut self, notice: Notice, except: Option<usize>) {
        let ranks = self.neighbours.iter().map(|neighbour| neighbour.rank);
        self.outgoing
            .extend(ranks.filter(|&rank| Some(rank) != except).map(|rank| (rank, notice.clone())));
    }
}
