//! Negotiation: how ranks that submit tensors in any order come to reduce them in the same one.
//!
//! 1. A rank notes each tensor that it submits, and each that a child reports.
//! 2. When it has heard of a name from itself and from all its children, its whole subtree has the
//!    tensor ready. It reports that to its parent, with who asked for what, and forgets it.
//! 3. What reaches the root is ready everywhere. If the requests differ, the root refuses it.
//!    Otherwise the tensor joins the queue for fusion.
//! 4. Whenever the root is free, it makes a batch of what has queued up.
//! 5. Batches and refusals go down the tree as one stream, which every rank acts on in order.
//!
//! There are no rounds: a rank with nothing submitted sends nothing and need not listen.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::fusion::{BATCH_TENSORS, Fusion};
use crate::{Claim, Name, Request, tree};

/// One rank's part in negotiation.
pub struct Coordinator {
    rank: usize,
    children: usize,
    /// The tensors that only part of the subtree has submitted.
    tallies: HashMap<Name, Tally>,
    /// On the root alone.
    fusion: Fusion,
    outgoing: VecDeque<(Direction, Message)>,
    decisions: VecDeque<Decision>,
}

/// What ranks send each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// From a child: tensors that its whole subtree has submitted.
    Ready(Vec<Ready>),
    /// From the parent.
    Decided(Decision),
}

/// A tensor that a whole subtree has submitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    /// Its name.
    pub name: Name,
    /// One claim, unless the ranks disagree.
    pub claims: Vec<Claim>,
}

/// What every rank does next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Reduce these tensors together, in this order.
    Batch(Vec<Name>),
    /// Fail this tensor, on which the ranks disagree.
    Refusal(Ready),
}

/// Who a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The parent in [`tree`].
    Up,
    /// Every child.
    Down,
}

struct Tally {
    /// From this rank and its children.
    reports: usize,
    claims: Vec<Claim>,
}

impl Coordinator {
    /// The part of `rank` among `size` ranks. The root fuses up to `fusion_bytes`.
    pub fn new(rank: usize, size: usize, fusion_bytes: u64) -> Self {
        Coordinator {
            rank,
            children: tree::children(rank, size).count(),
            tallies: HashMap::new(),
            fusion: Fusion::new(fusion_bytes),
            outgoing: VecDeque::new(),
            decisions: VecDeque::new(),
        }
    }

    /// Notes a tensor of this rank's. The name may not come again until it has been decided.
    pub fn handle_submission(&mut self, name: Name, request: Request) {
        let claims = vec![Claim { request, ranks: [self.rank].into_iter().collect() }];
        self.tally(Ready { name, claims });
    }

    /// Notes a message from a neighbour in the tree.
    pub fn handle_message(&mut self, message: Message) {
        match message {
            Message::Ready(tensors) => tensors.into_iter().for_each(|ready| self.tally(ready)),
            Message::Decided(decision) => self.adopt(decision),
        }
    }

    /// The next message to send.
    pub fn poll_message(&mut self) -> Option<(Direction, Message)> {
        self.outgoing.pop_front()
    }

    /// The next thing to do. Ask only when free to do it, so that more can be fused meanwhile.
    pub fn poll_decision(&mut self) -> Option<Decision> {
        if self.decisions.is_empty() {
            let batch = self.fusion.pop()?;
            self.adopt(Decision::Batch(batch));
        }
        self.decisions.pop_front()
    }

    fn tally(&mut self, Ready { name, claims }: Ready) {
        if self.children == 0 {
            return self.pass_on(Ready { name, claims });
        }
        match self.tallies.entry(name) {
            Entry::Vacant(entry) => _ = entry.insert(Tally { reports: 1, claims }),
            Entry::Occupied(mut entry) => {
                entry.get_mut().add(claims);
                if entry.get().reports > self.children {
                    let (name, Tally { claims, .. }) = entry.remove_entry();
                    self.pass_on(Ready { name, claims });
                }
            }
        }
    }

    fn pass_on(&mut self, ready: Ready) {
        match (self.rank, &ready.claims[..], self.outgoing.back_mut()) {
            (0, [agreed], _) => self.fusion.push(ready.name, agreed.request),
            (0, _, _) => self.adopt(Decision::Refusal(ready)),
            // A disputed tensor can list every rank, so it starts a message to keep them bounded.
            (_, [_], Some((_, Message::Ready(others)))) if others.len() < BATCH_TENSORS => {
                others.push(ready);
            }
            _ => self.outgoing.push_back((Direction::Up, Message::Ready(vec![ready]))),
        }
    }

    fn adopt(&mut self, decision: Decision) {
        if self.children > 0 {
            self.outgoing.push_back((Direction::Down, Message::Decided(decision.clone())));
        }
        self.decisions.push_back(decision);
    }
}

impl Tally {
    fn add(&mut self, claims: Vec<Claim>) {
        self.reports += 1;
        for claim in claims {
            match self.claims.iter_mut().find(|known| known.request == claim.request) {
                Some(known) => known.ranks.merge(&claim.ranks),
                None => self.claims.push(claim),
            }
        }
    }
}
