//! A census of what every rank is waiting for, taken over the control tree.
//!
//! A rank with nothing submitted does not listen to negotiation, so only this can tell which ranks
//! a stalled call lacks. Any rank may ask. The request climbs to the root, a roll call goes down,
//! the answers merge on their way up, and the result goes down to all. However many ranks ask at
//! once, that is four messages on each edge.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hasher;

use fnv::FnvHasher;
use halay_core::RankSet;
use serde::{Deserialize, Serialize};

use crate::{Name, tree};

/// The most waits in an answer. All ranks keep those with the lowest hashes, so a wait that
/// survives lists every rank that has it.
const SAMPLE: usize = 256;

/// A process set, and the name of a pending call, or `None` for a join.
pub type Wait = (u64, Option<Name>);

/// What some ranks are waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// The ranks that answered.
    pub heard: RankSet,
    waits: BTreeMap<(u64, Wait), RankSet>,
}

/// What neighbours tell each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum CensusMessage {
    Wanted,
    RollCall,
    Answer(Findings),
    Result(Findings),
}

/// One rank's part in the census.
pub struct Census {
    rank: usize,
    /// A rank that has lost its parent takes a census of its own subtree.
    parent: Option<usize>,
    children: Vec<usize>,
    wanted: bool,
    /// During a roll call: the children yet to answer, and the answers so far.
    round: Option<(Vec<usize>, Findings)>,
    outgoing: VecDeque<(usize, CensusMessage)>,
    result: Option<Findings>,
}

impl Findings {
    /// The answer of one rank.
    pub fn of(rank: usize, waits: impl Iterator<Item = Wait>) -> Self {
        let mut findings = Findings { heard: (rank..rank + 1).into(), waits: BTreeMap::new() };
        for wait in waits {
            // Joins are few, and are needed to make sense of the rest.
            let hash = wait.1.as_ref().map_or(0, |name| {
                let mut hasher = FnvHasher::default();
                hasher.write(name.as_bytes());
                // A name's last byte reaches only the low bits.
                hasher.finish().reverse_bits()
            });
            findings.add((hash, wait), &(rank..rank + 1).into());
        }
        findings
    }

    /// The sampled waits in a process set, each with the ranks that have it.
    pub fn waits(&self, set: u64) -> impl Iterator<Item = (Option<&Name>, &RankSet)> {
        let in_set = self.waits.iter().filter(move |((_, (id, _)), _)| *id == set);
        in_set.map(|((_, (_, name)), ranks)| (name.as_ref(), ranks))
    }

    fn merge(&mut self, other: Findings) {
        self.heard.merge(&other.heard);
        other.waits.into_iter().for_each(|(key, ranks)| self.add(key, &ranks));
    }

    fn add(&mut self, key: (u64, Wait), ranks: &RankSet) {
        self.waits.entry(key).or_default().merge(ranks);
        if self.waits.len() > SAMPLE {
            self.waits.pop_last();
        }
    }
}

impl Census {
    /// The part of `rank` among `size` ranks.
    pub fn new(rank: usize, size: usize) -> Self {
        Census {
            rank,
            parent: tree::parent(rank),
            children: tree::children(rank, size).collect(),
            wanted: false,
            round: None,
            outgoing: VecDeque::new(),
            result: None,
        }
    }

    /// Notes a word from a neighbour, or [`CensusMessage::Wanted`] from this rank. `own` gives this
    /// rank's answer, if one is due.
    pub fn handle_message(
        &mut self,
        from: usize,
        word: CensusMessage,
        own: impl FnOnce() -> Findings,
    ) {
        match (word, self.parent) {
            (CensusMessage::Wanted, _) if self.wanted || self.round.is_some() => {}
            (CensusMessage::Wanted, Some(parent)) => {
                self.wanted = true;
                self.outgoing.push_back((parent, CensusMessage::Wanted));
            }
            (CensusMessage::Wanted | CensusMessage::RollCall, _) => {
                self.tell_children(&CensusMessage::RollCall);
                self.round = Some((self.children.clone(), own()));
            }
            (CensusMessage::Answer(findings), _) => {
                if let Some((awaited, gathered)) = &mut self.round {
                    awaited.retain(|&child| child != from);
                    gathered.merge(findings);
                }
            }
            (CensusMessage::Result(findings), _) => self.publish(findings),
        }
        self.conclude();
    }

    /// This rank's parent, as the tree now stands.
    pub fn parent(&self) -> Option<usize> {
        self.parent
    }

    /// Its children, likewise.
    pub fn children(&self) -> &[usize] {
        &self.children
    }

    /// Notes a new neighbour, which takes part from the next roll call on.
    pub fn handle_attachment(&mut self, neighbour: usize) {
        if neighbour < self.rank {
            self.parent = Some(neighbour);
        } else {
            self.children.push(neighbour);
        }
    }

    /// Notes that a neighbour is gone.
    pub fn handle_loss(&mut self, neighbour: usize) {
        if self.parent.take_if(|parent| *parent == neighbour).is_some() && self.round.is_none() {
            // No result will come from above.
            self.publish(Findings::default());
        }
        self.children.retain(|&child| child != neighbour);
        if let Some((awaited, _)) = &mut self.round {
            awaited.retain(|&child| child != neighbour);
        }
        self.conclude();
    }

    /// The next word to send, and to whom.
    pub fn poll_message(&mut self) -> Option<(usize, CensusMessage)> {
        self.outgoing.pop_front()
    }

    /// The result of a census that has just ended.
    pub fn poll_result(&mut self) -> Option<Findings> {
        self.result.take()
    }

    fn conclude(&mut self) {
        let Some((_, findings)) = self.round.take_if(|(awaited, _)| awaited.is_empty()) else {
            return;
        };
        match self.parent {
            Some(parent) => self.outgoing.push_back((parent, CensusMessage::Answer(findings))),
            None => self.publish(findings),
        }
    }

    fn publish(&mut self, findings: Findings) {
        self.tell_children(&CensusMessage::Result(findings.clone()));
        (self.wanted, self.result) = (false, Some(findings));
    }

    fn tell_children(&mut self, word: &CensusMessage) {
        self.outgoing.extend(self.children.iter().map(|&child| (child, word.clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 70;

    /// Every rank asks at once. Returns each one's result, and the words that it took.
    fn take(lost: Option<usize>) -> (Vec<Option<Findings>>, usize) {
        let own = |rank: usize| {
            let names = (0..1000).filter(move |name| name % SIZE != rank);
            Findings::of(rank, names.map(|name| (7, Some(name.to_string().into()))))
        };
        let mut ranks: Vec<_> = (0..SIZE).map(|rank| Census::new(rank, SIZE)).collect();
        for (rank, census) in ranks.iter_mut().enumerate() {
            lost.inspect(|&lost| census.handle_loss(lost));
            census.handle_message(rank, CensusMessage::Wanted, || own(rank));
        }
        let mut words = 0;
        while let Some((from, (to, word))) =
            (0..SIZE).rev().find_map(|from| Some((from, ranks[from].poll_message()?)))
        {
            if lost != Some(from) {
                ranks[to].handle_message(from, word, || own(to));
                words += 1;
            }
        }
        (ranks.iter_mut().map(Census::poll_result).collect(), words)
    }

    #[test]
    fn a_sampled_wait_lists_exactly_its_ranks_everywhere() {
        let (results, words) = take(None);
        assert_eq!(words, 4 * (SIZE - 1));
        assert!(results.iter().all(|result| *result == results[0]));
        let findings = results[0].as_ref().unwrap();
        assert_eq!((findings.waits(7).count(), findings.waits(8).count()), (SAMPLE, 0));
        for (name, ranks) in findings.waits(7) {
            let lacking = name.unwrap().parse::<usize>().unwrap() % SIZE;
            assert!(ranks.iter().eq((0..SIZE).filter(|&rank| rank != lacking)));
        }
    }

    #[test]
    fn a_lost_rank_leaves_each_piece_its_own_census() {
        let (results, _) = take(Some(8));
        let heard = |rank: usize| results[rank].as_ref().unwrap().heard.to_string();
        assert_eq!((heard(69), heard(9)), ("ranks 0-7, 16-69".into(), "rank 9".into()));
    }
}
