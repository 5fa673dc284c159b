//! Negotiation: how ranks that submit calls in any order come to run them in the same one.
//!
//! 1. A rank notes each call that it submits, and each that a child reports.
//! 2. When it has heard of a name from itself and from all its children, bar those that have
//!    joined, its whole subtree is ready. It reports that to its parent, and forgets it.
//! 3. What reaches the root is ready everywhere. If the requests differ, the root refuses it.
//!    Otherwise the call joins the queue for fusion.
//! 4. Whenever the root is free, it makes a batch of what has queued up.
//! 5. Decisions go down the tree as one stream, which every rank acts on in order.
//! 6. A small call that is more urgent than a large batch under way does not wait for that. It goes
//!    into a second stream, of urgent batches, which have links of their own.
//!
//! There are no rounds: a rank with nothing submitted sends nothing and need not listen. Both ways,
//! a call that is in the cache travels as a number.
//!
//! Once all ranks have joined and the queue is empty, the root ends the join with one more
//! decision.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::cache::{Cache, Token};
use crate::fusion::{Agreed, Fusion};
use crate::message::{Body, MESSAGE_BYTES, Subject};
use crate::position::{check_positions, merge_positions};
use crate::tally::{Reporters, Tally};
use crate::{Arrival, Claim, Decision, Direction, Entry, Message, Name, NameTable, tree};

/// This rank, as a reporter.
const OWN: usize = 0;
/// The least that a batch must hold to be overtaken, and the most that may overtake it at a time.
const LARGE_BYTES: u64 = 1 << 20;
const URGENT_BYTES: u64 = 64 << 10;

/// One rank's part in negotiation.
pub struct Coordinator {
    rank: usize,
    /// The ranks that each reporter speaks for: this one, and then each child's subtree.
    spans: Vec<Range<usize>>,
    /// The earliest cache epoch that each reporter may yet speak in.
    epochs: Vec<u64>,
    pub(crate) cache: Cache,
    cache_hits: u64,
    /// The calls that only part of the subtree has submitted.
    tallies: NameTable<Tally>,
    /// The reporters whose ranks have all joined, and the last of those ranks.
    joined: (Reporters, Arrival),
    /// The least scope among their joins.
    join_scope: usize,
    /// Whether a rank of the subtree has required them.
    needs_stamps: bool,
    /// These three are on the root alone.
    fusion: Fusion,
    urgent_fusion: Fusion,
    /// The priority of the batch that is under way, if that is large.
    overtakable: Option<i32>,
    outgoing: VecDeque<(Direction, Message)>,
    /// Of the last message in `outgoing`.
    weight: usize,
    decisions: VecDeque<Decision>,
    urgent_batches: VecDeque<Vec<(Arc<Entry>, Arrival)>>,
}

/// A message that no sound rank would have sent.
#[derive(Debug, PartialEq, Eq)]
pub struct ProtocolViolation;

impl Coordinator {
    /// The part of `rank` among `size` ranks. The root fuses up to `fusion_bytes`, and all ranks
    /// must give the same `cache_entries`.
    pub fn new(rank: usize, size: usize, fusion_bytes: u64, cache_entries: usize) -> Self {
        let children = tree::children(rank, size).map(|child| tree::subtree(child, size));
        let spans: Vec<_> = std::iter::once(rank..rank + 1).chain(children).collect();
        let mut epochs = vec![0; spans.len()];
        epochs[OWN] = u64::MAX;
        Coordinator {
            rank,
            spans,
            epochs,
            cache: Cache::new(cache_entries),
            cache_hits: 0,
            tallies: NameTable::new(|tally| tally.heard != 0),
            joined: Default::default(),
            join_scope: usize::MAX,
            needs_stamps: false,
            fusion: Fusion::new(fusion_bytes),
            urgent_fusion: Fusion::new(fusion_bytes.min(URGENT_BYTES)),
            overtakable: None,
            outgoing: VecDeque::new(),
            weight: 0,
            decisions: VecDeque::new(),
            urgent_batches: VecDeque::new(),
        }
    }

    /// Notes a call of this rank's. The name may not come again until it has been decided.
    pub fn handle_submission(&mut self, entry: Arc<Entry>, priority: i32, time_ns: u64) {
        let arrival = Arrival { time_ns, rank: self.rank };
        self.tally(OWN, Subject::Unanimous(entry), arrival, Some(priority));
    }

    /// Notes that the batches of this rank's further calls need a place in an order that they share
    /// with other channels. Every rank learns that with the decision, and so with no further round.
    pub fn require_stamps(&mut self) {
        self.needs_stamps = true;
    }

    /// Notes that this rank submits nothing more until [`Decision::Joined`]. `scope` is greater
    /// for a join that was called on a set around this one.
    pub fn handle_join(&mut self, time_ns: u64, scope: usize) {
        self.join(OWN, Arrival { time_ns, rank: self.rank }, scope);
    }

    /// Notes a message from a neighbour in the tree.
    pub fn handle_message(
        &mut self,
        from: usize,
        message: Message,
    ) -> Result<(), ProtocolViolation> {
        match (message.0, self.spans.iter().position(|span| span.start == from)) {
            (Body::Ready { epoch, needs_stamps, reports }, Some(child)) => {
                self.needs_stamps |= needs_stamps;
                self.epochs[child] = epoch;
                for (subject, arrival) in reports {
                    let subject = match subject {
                        Subject::Unanimous(token) => {
                            Subject::Unanimous(self.cache.resolve(&token).ok_or(ProtocolViolation)?)
                        }
                        Subject::Mixed(name, claims) => Subject::Mixed(name, claims),
                    };
                    self.tally(child, subject, arrival, None);
                }
            }
            (Body::Joined { last, scope }, Some(child)) => {
                self.epochs[child] = u64::MAX;
                self.join(child, last, scope);
            }
            (Body::Decided(decision), None) => self.adopt(decision)?,
            (Body::Urgent(calls), None) => self.adopt_urgent(calls)?,
            _ => return Err(ProtocolViolation),
        }
        Ok(())
    }

    /// The next message to send.
    pub fn poll_message(&mut self) -> Option<(Direction, Message)> {
        self.outgoing.pop_front()
    }

    /// The next thing to do. Ask only when free to do it, so that more can be fused meanwhile.
    pub fn poll_decision(&mut self) -> Option<Decision> {
        self.overtakable = None;
        self.fusion.take_all(&mut self.urgent_fusion);
        if self.decisions.is_empty() && self.rank == 0 {
            let priority = self.fusion.top_priority();
            let decision = match self.fusion.pop() {
                Some(batch) => {
                    let has_absentees = batch.iter().any(|call| call.has_absentees);
                    let bytes = batch.iter().map(Agreed::bytes).fold(0, u64::saturating_add);
                    let is_uneven = batch.iter().any(|call| call.entry.request.operation.uneven);
                    self.overtakable = priority.filter(|_| bytes >= LARGE_BYTES || is_uneven);
                    let needs_stamp = self.needs_stamps;
                    Decision::Batch { calls: self.tokens(batch), has_absentees, needs_stamp }
                }
                None if self.has_all(0) => {
                    Decision::Joined { last: self.joined.1.rank, scope: self.join_scope }
                }
                None => return None,
            };
            self.decide(decision);
        }
        self.decisions.pop_front()
    }

    /// The next batch that overtakes the one under way. Ask only when the last of these is done.
    pub fn poll_urgent(&mut self) -> Option<Vec<(Arc<Entry>, Arrival)>> {
        if let Some(batch) = self.urgent_fusion.pop() {
            let calls = self.tokens(batch);
            self.adopt_urgent(calls).expect("the root's cache knows its own numbers");
        }
        self.urgent_batches.pop_front()
    }

    /// How many calls were decided by their numbers.
    pub fn cache_hits(&self) -> u64 {
        self.cache_hits
    }

    fn has_all(&self, heard: Reporters) -> bool {
        (heard | self.joined.0).count_ones() as usize == self.spans.len()
    }

    fn tally(
        &mut self,
        from: usize,
        subject: Subject<Arc<Entry>>,
        at: Arrival,
        priority: Option<i32>,
    ) {
        if self.spans.len() == 1 {
            return self.pass_on(subject, at, priority.unwrap_or(0));
        }
        let name = match &subject {
            Subject::Unanimous(entry) => entry.name.clone(),
            Subject::Mixed(name, _) => name.clone(),
        };
        let tally = self.tallies.entry(&name);
        tally.add(from, subject, &self.spans);
        tally.latest = tally.latest.max(at);
        tally.priority = priority.unwrap_or(tally.priority);
        if (tally.heard | self.joined.0).count_ones() as usize == self.spans.len() {
            let tally = std::mem::take(tally);
            self.close(name, tally);
        }
    }

    fn join(&mut self, reporter: usize, last: Arrival, scope: usize) {
        let (last, scope) = (last.max(self.joined.1), scope.min(self.join_scope));
        self.join_scope = scope;
        self.joined = (self.joined.0 | 1 << reporter, last);
        let freed = self.tallies.iter().filter(|(_, tally)| self.has_all(tally.heard));
        let mut freed: Vec<_> = freed.map(|(name, tally)| (tally.latest, name.clone())).collect();
        freed.sort();
        for (_, name) in freed {
            let tally = std::mem::take(self.tallies.entry(&name));
            self.close(name, tally);
        }
        if self.rank != 0 && self.has_all(0) {
            self.outgoing.push_back((Direction::Up, Message(Body::Joined { last, scope })));
        }
    }

    fn close(&mut self, name: Name, tally: Tally) {
        let (latest, priority) = (tally.latest, tally.priority);
        self.pass_on(tally.close(name, &self.spans), latest, priority);
    }

    fn pass_on(&mut self, subject: Subject<Arc<Entry>>, latest: Arrival, priority: i32) {
        if self.rank == 0 {
            return self.judge(subject, latest, priority);
        }
        let subject = match subject {
            Subject::Unanimous(entry) => Subject::Unanimous(self.cache.token(entry)),
            Subject::Mixed(name, claims) => Subject::Mixed(name, claims),
        };
        let (now, weight) = (self.cache.epoch(), subject.weight());
        match self.outgoing.back_mut() {
            Some((_, Message(Body::Ready { epoch, needs_stamps, reports })))
                if (*epoch, *needs_stamps) == (now, self.needs_stamps)
                    && self.weight < MESSAGE_BYTES =>
            {
                reports.push((subject, latest));
                self.weight += weight;
            }
            _ => {
                let (needs_stamps, reports) = (self.needs_stamps, vec![(subject, latest)]);
                let body = Body::Ready { epoch: now, needs_stamps, reports };
                self.outgoing.push_back((Direction::Up, Message(body)));
                self.weight = weight;
            }
        }
    }

    fn judge(&mut self, subject: Subject<Arc<Entry>>, latest: Arrival, priority: i32) {
        let size = self.spans[self.spans.len() - 1].end;
        let (entry, has_absentees) = match subject {
            Subject::Unanimous(entry) if entry.request.not_finite.is_none() => (entry, false),
            Subject::Unanimous(entry) => {
                let claim = Claim { request: entry.request.clone(), ranks: (0..size).into() };
                return self.decide(Decision::Refusal(entry.name.clone(), vec![claim]));
            }
            Subject::Mixed(name, claims)
                if check_positions(&claims, |_| String::new()).is_err() =>
            {
                return self.decide(Decision::Refusal(name, claims));
            }
            Subject::Mixed(name, claims) => {
                let claims = merge_positions(claims);
                let [Claim { request, ranks }] = &claims[..] else {
                    return self.decide(Decision::Refusal(name, claims));
                };
                let has_absentees = ranks.iter().count() < size;
                let can_go_on = !has_absentees || request.operation.kind.spares_joined_ranks();
                if request.not_finite.is_some() || !can_go_on {
                    return self.decide(Decision::Refusal(name, claims));
                }
                (Arc::new(Entry { name, request: request.clone() }), has_absentees)
            }
        };
        let call = Agreed { entry, latest, has_absentees };
        let fusion = if self.may_overtake(&call, priority) {
            &mut self.urgent_fusion
        } else {
            &mut self.fusion
        };
        fusion.push(call, priority);
    }

    /// A refusal that waits its turn may yet fail the job, and a join may end meanwhile.
    fn may_overtake(&self, call: &Agreed, priority: i32) -> bool {
        let operation = &call.entry.request.operation;
        self.overtakable.is_some_and(|running| priority > running)
            && self.decisions.is_empty()
            && !(call.has_absentees || operation.uneven || operation.on_gpu)
            && call.bytes() <= URGENT_BYTES
    }

    fn tokens(&mut self, batch: Vec<Agreed>) -> Vec<(Token, Arrival)> {
        batch.into_iter().map(|call| (self.cache.token(call.entry), call.latest)).collect()
    }

    /// Resolves a batch's calls, and teaches the cache those that it lacks.
    fn learn(
        &mut self,
        calls: &[(Token, Arrival)],
    ) -> Result<Vec<(Arc<Entry>, Arrival)>, ProtocolViolation> {
        let resolve = |(token, latest): &_| Some((self.cache.resolve(token)?, *latest));
        let resolved = calls.iter().map(resolve).collect::<Option<_>>().ok_or(ProtocolViolation)?;
        for (token, _) in calls {
            match token {
                Token::Cached(_) => self.cache_hits += 1,
                Token::Spelled(entry) => self.cache.learn(entry.clone()),
            }
        }
        self.cache.forget_before(self.epochs.iter().copied().min().unwrap_or(0));
        Ok(resolved)
    }

    fn adopt_urgent(&mut self, calls: Vec<(Token, Arrival)>) -> Result<(), ProtocolViolation> {
        let resolved = self.learn(&calls)?;
        self.urgent_batches.push_back(resolved);
        self.pass_down(Body::Urgent(calls));
        Ok(())
    }

    fn pass_down(&mut self, body: Body) {
        if self.spans.len() > 1 {
            self.outgoing.push_back((Direction::Down, Message(body)));
        }
    }

    fn decide(&mut self, decision: Decision<Token>) {
        self.adopt(decision).expect("the root's cache knows its own numbers");
    }

    fn adopt(&mut self, decision: Decision<Token>) -> Result<(), ProtocolViolation> {
        let resolved = match &decision {
            &Decision::Batch { ref calls, has_absentees, needs_stamp } => {
                Decision::Batch { calls: self.learn(calls)?, has_absentees, needs_stamp }
            }
            Decision::Refusal(name, claims) => Decision::Refusal(name.clone(), claims.clone()),
            &Decision::Joined { last, scope } => {
                (self.joined, self.join_scope) = (Default::default(), usize::MAX);
                self.epochs[OWN + 1..].fill(self.cache.epoch());
                Decision::Joined { last, scope }
            }
        };
        self.decisions.push_back(resolved);
        self.pass_down(Body::Decided(decision));
        Ok(())
    }
}
