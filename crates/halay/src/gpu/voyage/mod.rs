//! A batch of GPU buffers, from agreement until it is enqueued.
//!
//! It first runs a few small calls on the CPU, over its runner's own channel:
//!
//! 1. In a channel's first batch, the members compare cards and choose a path (`path`).
//! 2. For NCCL, they meet, and then agree on a stamp that places the batch in the job's order.
//!    Meeting first means that no rank's order is held up by one that is busy elsewhere.
//! 3. In an uneven call, they exchange row counts and allocate the outputs.
//!
//! Then the station issues it (`enqueue`), or it goes through host memory (`relay`).

mod cargo;
mod enqueue;
mod path;
mod relay;
mod windows;

use std::sync::{Arc, Weak};

use halay_core::{DType, Op, Region};
use halay_engine::{Kind, Operation};
use halay_transport::{Fault, Progress};

use self::cargo::Cargo;
use self::path::{Card, Path, Terms};
pub use self::path::{check_demand, takes_nccl};
use self::relay::Relay;
use super::handover::StreamHandover;
use super::station::{Issue, Origin, Port, Station, Task};
use crate::backend::{Backend, Style};
use crate::call::Tensor;
use crate::context::Context;
use crate::runner::Runner;
use crate::signature::Signature;

/// What a channel keeps between voyages.
pub struct Berth {
    pub host: Runner,
    context: Weak<Context>,
    channel: u64,
    /// For the batches that NCCL could carry. All members learn it in the same batch.
    path: Option<Path>,
}

pub struct Voyage {
    origin: Origin,
    has_absentees: bool,
    /// Absent on a rank that has joined without ever using a GPU.
    station: Option<Arc<Station>>,
    path: Path,
    stage: Stage,
    /// Whether it holds a place in the station's order.
    is_placed: bool,
    /// The most bytes that any rank sends another, in an exchange.
    longest: usize,
    round: Round,
}

enum Stage {
    Cards,
    Terms,
    Meeting,
    Stamping,
    Counting,
    Issuing,
    Relaying(Box<Relay>),
}

/// A small call on the CPU, in which each rank gives pieces of so many words.
#[derive(Default)]
struct Round {
    outgoing: Vec<u64>,
    incoming: Vec<u64>,
    piece: usize,
}

impl Berth {
    pub fn new(context: Weak<Context>, channel: u64, host: Runner) -> Self {
        Berth { host, context, channel, path: None }
    }
}

impl Voyage {
    #[cold]
    pub fn start(
        context: &Context,
        berth: &mut Berth,
        &signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<Voyage, Fault> {
        let Berth { context: weak, channel, path, .. } = &*berth;
        let mut voyage = Voyage {
            origin: Origin { context: weak.clone(), set: context.id, channel: *channel, signature },
            has_absentees: style == Style::Batch { has_absentees: true },
            station: Port::of(&context.job).station(),
            path: Path::Host,
            stage: Stage::Cards,
            is_placed: false,
            longest: 0,
            round: Round::default(),
        };
        let station = voyage.station.as_deref();
        match Path::choose(context, station, &signature.operation, voyage.has_absentees, *path) {
            Some(path) => voyage.set_out(context, berth, path, tensors)?,
            None => {
                let card = Card::own(context, station).map_err(Fault::Own)?;
                voyage.begin(context, berth, Stage::Cards, Kind::Allgather, card.into())?;
            }
        }
        Ok(voyage)
    }

    pub fn advance(
        &mut self,
        context: &Context,
        berth: &mut Berth,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        match (&mut self.stage, &self.station) {
            (Stage::Relaying(relay), _) => relay.advance(context, &mut berth.host),
            (Stage::Issuing, Some(station)) => match station.take_outcome(self.origin.channel) {
                // The station has told the job already.
                Some(outcome) => outcome.map(|()| Progress::Done).map_err(Fault::Unopened),
                None => Ok(Progress::Blocked),
            },
            _ => {
                let progress = berth.host.advance(context, &mut [self.round.tensor()])?;
                match progress {
                    Progress::Done => self.go_on(context, berth, tensors).map(|()| Progress::Moved),
                    _ => Ok(progress),
                }
            }
        }
    }

    /// Follows a round.
    fn go_on(
        &mut self,
        context: &Context,
        berth: &mut Berth,
        tensors: &mut [Tensor],
    ) -> Result<(), Fault> {
        let (words, operation) = (std::mem::take(&mut self.round.incoming), self.operation());
        let station = self.station.clone();
        match self.stage {
            Stage::Cards => {
                match Terms::offer(context, station.as_deref(), &words).map_err(Fault::Own)? {
                    Some(offer) => self.begin(context, berth, Stage::Terms, Kind::Allreduce, offer),
                    None => self.settle_on(context, berth, Path::Host, tensors),
                }
            }
            Stage::Terms => {
                self.settle_on(context, berth, Path::Nccl(Terms::read(&words)), tensors)
            }
            Stage::Meeting => {
                let stamp = station.map_or(0, |station| station.propose(self.origin.channel));
                self.is_placed = true;
                self.begin(context, berth, Stage::Stamping, Kind::Allreduce, vec![stamp])
            }
            Stage::Stamping => {
                match station.filter(|_| self.is_placed) {
                    Some(station) => station.fix(self.origin.channel, words[0]),
                    None => self.longest = words[0] as usize,
                }
                if !operation.uneven {
                    return self.depart(context, tensors, &[]);
                }
                let (kind, counts) = cargo::counts(context, &operation, tensors);
                self.begin(context, berth, Stage::Counting, kind, counts)
            }
            _ => self.depart(context, tensors, &words),
        }
    }

    fn settle_on(
        &mut self,
        context: &Context,
        berth: &mut Berth,
        path: Path,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        berth.path = Some(path);
        self.set_out(context, berth, path, tensors)
    }

    /// Through host memory, a batch needs no stamp, and that round finds its length instead.
    fn set_out(
        &mut self,
        context: &Context,
        berth: &mut Berth,
        path: Path,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.path = path;
        let (stage, word) = match path {
            Path::Host => (Stage::Stamping, cargo::longest(context, &self.operation(), tensors)),
            _ => (Stage::Meeting, 0),
        };
        self.begin(context, berth, stage, Kind::Allreduce, vec![word as u64])
    }

    fn depart(
        &mut self,
        context: &Context,
        tensors: &mut [Tensor],
        counts: &[u64],
    ) -> Result<(), Fault> {
        let (operation, origin) = (self.operation(), self.origin.clone());
        let cargo = Cargo::load(context, operation, self.has_absentees, tensors, counts);
        let cargo = cargo.map_err(Fault::Own)?;
        let handovers = StreamHandover::of(tensors);

        self.stage = match self.station.as_ref().filter(|_| self.is_placed) {
            Some(station) => {
                let terms = if let Path::Nccl(terms) = self.path { Some(terms) } else { None };
                let (id, capacity) = terms.map(|terms| (terms.id, terms.capacity)).unzip();
                let work = Box::new(move |issue: &mut Issue| cargo.enqueue(issue, capacity));
                station.enqueue(Task { origin, id, handovers, work });
                Stage::Issuing
            }
            None => {
                let station = self.station.clone();
                let relay = Relay::start(station, origin, handovers, &cargo, self.longest);
                Stage::Relaying(Box::new(relay.map_err(Fault::Own)?))
            }
        };
        Ok(())
    }

    /// An allreduce takes the greatest of each word.
    fn begin(
        &mut self,
        context: &Context,
        berth: &mut Berth,
        stage: Stage,
        kind: Kind,
        outgoing: Vec<u64>,
    ) -> Result<(), Fault> {
        let piece = outgoing.len() / if kind == Kind::Alltoall { context.size() } else { 1 };
        let incoming = vec![0; piece * if kind == Kind::Allreduce { 1 } else { context.size() }];
        (self.stage, self.round) = (stage, Round { outgoing, incoming, piece });
        let operation = Operation { reduction: Op::Max.into(), ..Operation::new(kind, DType::U64) };
        berth.host.start_part(context, &operation, Style::Ordered, &[self.round.tensor()])
    }

    fn operation(&self) -> Operation {
        self.origin.signature.operation
    }
}

impl Round {
    fn tensor(&mut self) -> Tensor<'_> {
        Tensor::new(Region::apart(&self.outgoing, &mut self.incoming), self.piece, size_of::<u64>())
    }
}

impl Drop for Voyage {
    fn drop(&mut self) {
        if let Some(station) = self.station.as_ref().filter(|_| self.is_placed) {
            station.withdraw(self.origin.channel);
        }
    }
}
