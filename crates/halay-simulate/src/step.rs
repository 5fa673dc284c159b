//! A training step: named calls through every rank's coordinator, and their batches over the links.

use std::rc::Rc;
use std::sync::Arc;

use halay_core::DType;
use halay_engine::{
    Coordinator, Decision, Direction, Entry, Kind, Message, Operation, Request, Shapes, tree,
};
use postcard::ser_flavors::Size;

use crate::planner::{Planner, SimulatedSum};
use crate::traffic::{News, Traffic};
use crate::{Error, Prediction, Simulator};

/// Ranks times tensors. Each takes some 100 bytes in a coordinator.
const MAX_SUBMISSIONS: usize = 16 << 20;
/// The share of a step's computing that is over before the first gradient is begun.
const FORWARD_SHARE: f64 = 1.0 / 3.0;
/// The job's clock counts from 1970, which decides how long its readings are in a message.
const CLOCK_NS: u64 = 1 << 60;
const FRAME_BYTES: usize = 4;

/// What one step comes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepPrediction {
    /// The whole step, and the route of its last batch.
    pub whole: Prediction,
    /// How many the gradients were fused into.
    pub batches: usize,
    /// The most messages that any rank sent and received to negotiate.
    pub control_messages: usize,
    /// The most bytes that any rank did.
    pub control_bytes: usize,
}

struct Step<'a> {
    ranks: Vec<Rank>,
    traffic: Traffic<Event>,
    planner: &'a mut Planner,
    /// The stream of batches, which is the same on all ranks.
    batches: Vec<Rc<SimulatedSum>>,
}

struct Rank {
    coordinator: Coordinator,
    is_flying: bool,
    batches: usize,
    undecided: usize,
    messages: usize,
    bytes: usize,
}

enum Event {
    /// Every rank has computed the next few gradients.
    Ready(usize),
    Message([usize; 2], Rc<Message>),
}

pub fn simulate(
    simulator: &mut Simulator,
    tensors: &[(&str, usize)],
    compute_us: f64,
) -> Result<StepPrediction, Error> {
    let Simulator { cluster, settings, ref mut planner } = *simulator;
    let size = cluster.ranks();
    if size.saturating_mul(tensors.len()) > MAX_SUBMISSIONS {
        return Err(Error::Tensors { tensors: tensors.len(), ranks: size });
    }
    let entries = Vec::from_iter(tensors.iter().rev().map(|tensor| entry(planner, tensor)));
    let tuning = settings.tuning.filter(|tuning| tuning.fabric == cluster.fabric().kind());
    let fusion_bytes = tuning.map_or(settings.fusion_bytes, |tuning| tuning.fusion_bytes);
    let rank = |rank| Rank {
        coordinator: Coordinator::new(rank, size, fusion_bytes, settings.cache_entries),
        is_flying: false,
        batches: 0,
        undecided: 0,
        messages: 0,
        bytes: 0,
    };
    let mut ranks = Vec::from_iter((0..size).map(rank));
    fill_caches(&mut ranks, &entries)?;

    let mut traffic = Traffic::new(cluster, settings);
    let times = (1..=entries.len()).map(|done| done as f64 / entries.len() as f64);
    let times = times.map(|share| compute_us * (FORWARD_SHARE + (1.0 - FORWARD_SHARE) * share));
    for together in Vec::from_iter(times).chunk_by(|a, b| a == b) {
        traffic.remind(together[0], Event::Ready(together.len()));
    }
    Step { ranks, traffic, planner, batches: Vec::new() }.run(&entries)
}

impl Step<'_> {
    fn run(mut self, mut entries: &[Arc<Entry>]) -> Result<StepPrediction, Error> {
        while let Some(news) = self.traffic.poll() {
            match news {
                News::Due(Event::Ready(count)) => {
                    let ready;
                    (ready, entries) = entries.split_at(count);
                    for rank in 0..self.ranks.len() {
                        self.ranks[rank].submit(ready, self.traffic.now_us);
                        self.drive(rank)?;
                    }
                }
                News::Due(Event::Message([from, to], message)) => {
                    self.ranks[to].hear(from, Rc::unwrap_or_clone(message))?;
                    self.drive(to)?;
                }
                News::Finished(rank) => {
                    self.ranks[rank].is_flying = false;
                    self.drive(rank)?;
                }
            }
        }
        let is_done = self.ranks.iter().all(|rank| !rank.is_flying && rank.undecided == 0);
        let plan = &self.batches.last().filter(|_| is_done).ok_or(Error::Unfinished)?.plan;
        let most = |count: fn(&Rank) -> usize| self.ranks.iter().map(count).max().unwrap_or(0);
        let time_us = self.traffic.now_us;
        Ok(StepPrediction {
            whole: Prediction { time_us, algorithm: plan.algorithm(), peers: plan.peers },
            batches: self.batches.len(),
            control_messages: most(|rank| rank.messages),
            control_bytes: most(|rank| rank.bytes),
        })
    }

    /// One pass of a rank's driver.
    fn drive(&mut self, id: usize) -> Result<(), Error> {
        let rank = &mut self.ranks[id];
        let decision = if rank.is_flying { None } else { rank.coordinator.poll_decision() };
        self.send_letters(id);
        let Some(decision) = decision else { return Ok(()) };
        let Decision::Batch { calls, .. } = decision else { return Err(Error::Unfinished) };
        let rank = &mut self.ranks[id];
        if rank.batches == self.batches.len() {
            let sizes = Vec::from_iter(calls.iter().flat_map(|(entry, _)| entry.request.sizes()));
            self.batches.push(Rc::new(self.planner.call(&sizes, true)?));
        }
        self.traffic.start(id, self.batches[rank.batches].clone());
        rank.is_flying = true;
        rank.batches += 1;
        rank.undecided -= calls.len();
        Ok(())
    }

    fn send_letters(&mut self, from: usize) {
        while let Some((direction, message)) = self.ranks[from].coordinator.poll_message() {
            let length = postcard::serialize_with_flavor(&message, Size::default());
            let (bytes, message) = (FRAME_BYTES + length.unwrap_or(0usize), Rc::new(message));
            for to in addressees(from, self.ranks.len(), direction) {
                for end in [from, to] {
                    self.ranks[end].messages += 1;
                    self.ranks[end].bytes += bytes;
                }
                self.traffic.post([from, to], bytes, Event::Message([from, to], message.clone()));
            }
        }
    }
}

impl Rank {
    fn submit(&mut self, entries: &[Arc<Entry>], now_us: f64) {
        for entry in entries {
            self.coordinator.handle_submission(entry.clone(), 0, CLOCK_NS + (now_us * 1e3) as u64);
        }
        self.undecided += entries.len();
    }

    fn hear(&mut self, from: usize, message: Message) -> Result<(), Error> {
        self.coordinator.handle_message(from, message).map_err(|_| Error::Unfinished)
    }
}

/// Negotiates a first step, in no time and with no data.
fn fill_caches(ranks: &mut [Rank], entries: &[Arc<Entry>]) -> Result<(), Error> {
    let size = ranks.len();
    // A child is above its parent, so reports go in falling order and decisions in rising order.
    for (turn, from) in (0..size).rev().chain(1..size).enumerate() {
        if turn < size {
            ranks[from].submit(entries, 0.0);
        }
        while ranks[from].coordinator.poll_decision().is_some() {
            ranks[from].undecided = 0;
        }
        while let Some((direction, message)) = ranks[from].coordinator.poll_message() {
            for to in addressees(from, size, direction) {
                ranks[to].hear(from, message.clone())?;
            }
        }
    }
    Ok(())
}

fn addressees(from: usize, size: usize, direction: Direction) -> impl Iterator<Item = usize> {
    let is_up = direction == Direction::Up;
    let parent = tree::parent(from).filter(|_| is_up);
    parent.into_iter().chain((!is_up).then(|| tree::children(from, size)).into_iter().flatten())
}

fn entry(planner: &Planner, &(name, count): &(&str, usize)) -> Arc<Entry> {
    let reduction = planner.reduction_of((count as u64).saturating_mul(size_of::<f32>() as u64));
    let operation = Operation { reduction, ..Operation::new(Kind::Allreduce, DType::F32) };
    let mut shapes = Shapes::default();
    shapes.push([count].into_iter());
    Arc::new(Entry { name: name.into(), request: Request::new(operation, shapes) })
}
