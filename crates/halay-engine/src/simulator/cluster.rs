//! The ranks, and the wires between them: in order, but each message as late as the seed likes.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::plan::{Action, Plan};
use crate::{Coordinator, Decision, Direction, Entry, Heartbeats, Liveness, Name, Notice, tree};

pub struct Cluster<'a> {
    plan: &'a Plan,
    random: Rng,
    pub ranks: Vec<Rank>,
    now: u64,
    /// By time, and then in the order that they were made.
    events: BTreeMap<(u64, u64), (usize, Event)>,
    made: u64,
    /// When the last thing sent on each wire arrives.
    wires: BTreeMap<(usize, usize), u64>,
}

pub struct Rank {
    pub coordinator: Coordinator,
    pub liveness: Liveness,
    pub is_dead: bool,
    /// How much of its program it has run.
    pub next: usize,
    pub pending: BTreeMap<Name, Arc<Entry>>,
    pub is_joining: bool,
    /// Each decision that it took, with its own submission for each of the names in it.
    pub log: Vec<(Decision, Vec<Option<Arc<Entry>>>)>,
    /// While it runs a batch, it takes no other decision.
    busy_until: u64,
}

enum Event {
    Turn,
    Message(usize, Vec<u8>),
    Notice(usize, Notice),
    Disconnect(usize),
    Death,
}

impl<'a> Cluster<'a> {
    pub fn new(plan: &'a Plan, random: Rng, broken_cache: bool) -> Self {
        let rank = |rank| {
            let mut coordinator =
                Coordinator::new(rank, plan.size, plan.fusion_bytes, plan.cache_entries);
            coordinator.cache.never_invalidates = broken_cache;
            let label = Arc::new(|_| String::new());
            Rank {
                coordinator,
                liveness: Liveness::new(rank, plan.size, Heartbeats::default(), label),
                is_dead: false,
                next: 0,
                pending: BTreeMap::new(),
                is_joining: false,
                log: Vec::new(),
                busy_until: 0,
            }
        };
        let (ranks, events, wires) =
            ((0..plan.size).map(rank).collect(), BTreeMap::new(), BTreeMap::new());
        Cluster { plan, random, ranks, now: 0, events, made: 0, wires }
    }

    /// Runs until nothing more can happen.
    pub fn run(&mut self) -> Result<(), String> {
        (0..self.plan.size).for_each(|rank| _ = self.wake_later(rank));
        self.plan.death.inspect(|&(rank, time)| self.schedule(time, rank, Event::Death));
        while let Some(((time, _), (rank, event))) = self.events.pop_first() {
            self.now = time;
            if !self.ranks[rank].is_dead {
                self.handle(rank, event)?;
                self.send_all(rank);
            }
        }
        Ok(())
    }

    fn handle(&mut self, rank: usize, event: Event) -> Result<(), String> {
        let state = &mut self.ranks[rank];
        match event {
            Event::Turn if state.liveness.news().failure.is_none() => self.take_turn(rank),
            Event::Turn => {}
            Event::Message(from, bytes) => {
                let message = postcard::from_bytes(&bytes).map_err(|error| error.to_string())?;
                let handled = state.coordinator.handle_message(from, message);
                handled.map_err(|_| format!("rank {rank} refused a message from rank {from}"))?;
                self.wake_later(rank);
            }
            Event::Notice(from, notice) => state.liveness.handle_notice(from, notice),
            Event::Disconnect(from) => state.liveness.handle_disconnect(from),
            Event::Death => {
                state.is_dead = true;
                for other in tree::neighbours(rank, self.plan.size) {
                    self.send(rank, other, Event::Disconnect(rank));
                }
            }
        }
        Ok(())
    }

    fn take_turn(&mut self, rank: usize) {
        let state = &mut self.ranks[rank];
        let acted = match self.plan.programs[rank].get(state.next).filter(|_| !state.is_joining) {
            Some(Action::Submit(entry, priority)) => {
                state.pending.insert(entry.name.clone(), entry.clone());
                state.coordinator.handle_submission(entry.clone(), *priority, self.now);
                true
            }
            Some(Action::Join) => {
                state.is_joining = true;
                state.coordinator.handle_join(self.now, 0);
                true
            }
            Some(Action::Wait) => state.pending.is_empty(),
            None => false,
        };
        state.next += usize::from(acted);

        let is_free = state.busy_until <= self.now;
        if let Some(decision) = is_free.then(|| state.coordinator.poll_decision()).flatten() {
            let own = decision.names().iter().map(|&name| state.pending.remove(name)).collect();
            state.is_joining &= !matches!(decision, Decision::Joined { .. });
            state.log.push((decision, own));
            self.ranks[rank].busy_until = self.wake_later(rank);
        } else if acted {
            self.wake_later(rank);
        }
    }

    fn send_all(&mut self, rank: usize) {
        while let Some((direction, message)) = self.ranks[rank].coordinator.poll_message() {
            let goes = |&to: &usize| (to < rank) == (direction == Direction::Up);
            for to in tree::neighbours(rank, self.plan.size).filter(goes) {
                self.send(rank, to, Event::Message(rank, postcard::to_stdvec(&message).unwrap()));
            }
        }
        while let Some((to, notice)) = self.ranks[rank].liveness.poll_notice() {
            self.send(rank, to, Event::Notice(rank, notice));
        }
    }

    fn send(&mut self, from: usize, to: usize, event: Event) {
        let earliest = self.now + self.delay();
        let last = self.wires.entry((from, to)).or_default();
        *last = earliest.max(*last);
        let time = *last;
        self.schedule(time, to, event);
    }

    fn wake_later(&mut self, rank: usize) -> u64 {
        let time = self.now + self.delay();
        self.schedule(time, rank, Event::Turn);
        time
    }

    /// Mostly short, and now and then long enough for everything else to overtake.
    fn delay(&mut self) -> u64 {
        let longest = if self.random.u8(..20) == 0 { 300 } else { 10 };
        self.random.u64(1..longest)
    }

    fn schedule(&mut self, time: u64, rank: usize, event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), (rank, event));
    }
}

impl Decision {
    fn names(&self) -> Vec<&Name> {
        match self {
            Decision::Batch { calls, .. } => calls.iter().map(|(entry, _)| &entry.name).collect(),
            Decision::Refusal(name, _) => vec![name],
            Decision::Joined { .. } => Vec::new(),
        }
    }
}
