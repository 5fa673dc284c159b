//! One rank's named tensors, from negotiation to completion. One thread at a time drives it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use halay_core::{DType, Error, ErrorKind, Op, RankSet, Region, Result};
use halay_engine::{Coordinator, Decision, Name, Ready, Request, describe_disagreement, tree};
use halay_transport::{Doorbell, Fault, Progress, sleep};

use super::ticket::Ticket;
use super::wire::Wire;
use crate::context::{Context, Traffic};
use crate::runner::{Runner, Shape};
use crate::signature::{Kind, Signature};
use crate::vigil::{Finished, Vigil};

/// The most names that a stall warning lists.
const NAMES_SHOWN: usize = 4;

/// A submitted tensor.
pub struct Tensor {
    pub name: Name,
    pub request: Request,
    pub region: Region<'static>,
    pub ticket: Arc<Ticket>,
}

/// A tensor whose memory the driver has let go of.
pub struct Outcome {
    pub name: Name,
    pub ticket: Arc<Ticket>,
    pub error: Option<Error>,
}

pub struct Driver {
    coordinator: Coordinator,
    wire: Wire,
    runner: Runner,
    undecided: HashMap<Name, Tensor>,
    /// The batch in flight, if any: its tensors' memory, and their outcomes to be.
    regions: Vec<Region<'static>>,
    batch: Vec<Outcome>,
    signature: Signature,
    /// Batches and refusals that are finished.
    pub decisions: u64,
    pub outcomes: Vec<Outcome>,
}

impl Driver {
    pub fn new(context: &Context) -> Self {
        let topology = context.topology();
        let request = Request { dtype: DType::U8, op: Op::Sum, count: 0 };
        Driver {
            coordinator: Coordinator::new(
                topology.rank(),
                topology.size(),
                context.settings.fusion_bytes,
            ),
            wire: Wire::new(context.channel(Traffic::Negotiation)),
            runner: Runner::new(context, Traffic::Batches),
            undecided: HashMap::new(),
            regions: Vec::new(),
            batch: Vec::new(),
            signature: Signature { sequence: 0, kind: Kind::Batch, request, root: 0 },
            decisions: 0,
            outcomes: Vec::new(),
        }
    }

    pub fn submit(&mut self, tensor: Tensor) {
        self.coordinator.handle_submission(tensor.name.clone(), tensor.request);
        self.undecided.insert(tensor.name.clone(), tensor);
    }

    pub fn is_idle(&self) -> bool {
        self.undecided.is_empty() && self.batch.is_empty() && self.wire.is_flushed()
    }

    /// Makes one pass, which finishes at most one decision, or waits if nothing can move.
    pub fn advance(
        &mut self,
        context: &Context,
        vigil: &mut Vigil,
        doorbell: &Doorbell,
    ) -> Result<()> {
        let finished = Finished::Decisions(self.decisions);
        match self.pass(context) {
            Ok(true) => vigil.reset(),
            Ok(false) => {
                if let Some(idle) = vigil.pause() {
                    self.sleep(vigil, idle, doorbell)?;
                }
            }
            Err(fault) => return Err(vigil.explain(fault, self.signature, finished, doorbell)),
        }
        Ok(())
    }

    /// Closes the links, and then fails every tensor.
    pub fn fail(&mut self, error: &Error) {
        self.close();
        self.regions.clear();
        let undecided = self.undecided.drain().map(|(_, tensor)| tensor.release().1);
        let tensors = self.batch.drain(..).chain(undecided);
        self.outcomes.extend(tensors.map(|outcome| outcome.failing(error.clone())));
    }

    pub fn close(&mut self) {
        self.runner.close();
        self.wire.close();
    }

    /// Returns whether anything moved.
    fn pass(&mut self, context: &Context) -> Result<bool, Fault> {
        let mut moved = !self.undecided.is_empty()
            && self.wire.receive(|message| self.coordinator.handle_message(message));
        let decision = if self.batch.is_empty() { self.coordinator.poll_decision() } else { None };
        while let Some((direction, message)) = self.coordinator.poll_message() {
            self.wire.queue(direction, &message);
        }
        moved |= self.wire.flush() || decision.is_some();

        match decision {
            Some(Decision::Batch(names)) => self.start_batch(context, &names)?,
            Some(Decision::Refusal(refusal)) => self.refuse(context, &refusal)?,
            None if !moved && self.batch.is_empty() => {
                self.wire.take_fault().map_or(Ok(()), Err)?
            }
            None => {}
        }
        if !self.batch.is_empty() {
            let progress = self.runner.advance(context, &mut self.regions)?;
            moved |= progress != Progress::Blocked;
            if progress == Progress::Done {
                self.regions.clear();
                self.outcomes.append(&mut self.batch);
                self.decisions += 1;
            }
        }
        Ok(moved)
    }

    fn start_batch(&mut self, context: &Context, names: &[Name]) -> Result<(), Fault> {
        let first = names.first().and_then(|name| self.undecided.get(name));
        let Request { dtype, op, .. } = first.ok_or_else(|| unknown_tensor(context))?.request;
        let mut count = 0;
        for name in names {
            let tensor = self.undecided.remove(name).ok_or_else(|| unknown_tensor(context))?;
            let request = tensor.request;
            let (region, outcome) = tensor.release();
            self.regions.push(region);
            self.batch.push(outcome);
            if (request.dtype, request.op) != (dtype, op) {
                return Err(unknown_tensor(context));
            }
            count += request.count;
        }
        self.signature.sequence = (self.decisions + 1) as u32;
        self.signature.request = Request { dtype, op, count };
        let algorithm = context.named_algorithm(dtype, op, count as usize * dtype.size());
        self.runner.start(context, Shape::Allreduce(algorithm), self.signature, &mut self.regions);
        Ok(())
    }

    fn refuse(&mut self, context: &Context, Ready { name, claims }: &Ready) -> Result<(), Fault> {
        let tensor = self.undecided.remove(name).ok_or_else(|| unknown_tensor(context))?;
        let message = format!(
            "{}; all ranks must submit the same under one name",
            describe_disagreement(claims)
        );
        self.outcomes.push(tensor.release().1.failing(Error::new(ErrorKind::Mismatch, message)));
        self.decisions += 1;
        Ok(())
    }

    #[cold]
    fn sleep(&mut self, vigil: &mut Vigil, idle: Duration, doorbell: &Doorbell) -> Result<()> {
        let data = self.runner.blocked_on();
        let limit = vigil.allow_sleep(idle, Finished::Decisions(self.decisions), || {
            if !self.batch.is_empty() {
                let peers: RankSet = data.watched_peers().collect();
                return format!("for {peers} in {}; check those ranks", self.signature);
            }
            let mut names: Vec<_> = self.undecided.keys().collect();
            names.sort();
            let more = if names.len() > NAMES_SHOWN { " and more" } else { "" };
            names.truncate(NAMES_SHOWN);
            format!(
                "for other ranks to submit {names:?}{more}; check that every rank uses these names"
            )
        })?;
        sleep(&mut [data, self.wire.blocked_on(!self.undecided.is_empty())], doorbell, limit);
        Ok(())
    }
}

impl Tensor {
    pub fn release(self) -> (Region<'static>, Outcome) {
        (self.region, Outcome { name: self.name, ticket: self.ticket, error: None })
    }
}

impl Outcome {
    pub fn failing(self, error: Error) -> Self {
        Outcome { error: Some(about(&self.name, error)), ..self }
    }
}

/// Says which tensor `error` concerns.
pub fn about(name: &str, error: Error) -> Error {
    error.during(format_args!("allreduce {name:?}"))
}

fn unknown_tensor(context: &Context) -> Fault {
    let peer = tree::parent(context.topology().rank()).unwrap_or(0);
    Fault::Broken { peer, cause: io::Error::other("it decided on a tensor that was not submitted") }
}
