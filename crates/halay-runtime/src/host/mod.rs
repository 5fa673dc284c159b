//! The host's back end: from a call to rounds on an executor.
//!
//! Most calls are one round, straight on the caller's memory. The rest are a few, one after another:
//!
//! - bytes that must not travel in the clear follow a token, on links of their own;
//! - an uneven call first exchanges its row counts (`exchange`);
//! - a reduction that must change or hold elements goes a window at a time (`staging`);
//! - one that is quantised between hosts has a pipeline of such windows (`quantised`);
//! - an allreduce of buffers that all members can map works on those (`sharing`);
//! - Adasum deals out slices, sums their products level by level, and gathers them (`adasum`).

mod adasum;
mod codec;
mod exchange;
mod in_place;
mod quantised;
mod rounds;
mod scratch;
mod sharing;
mod staging;

use std::ops::Range;

use halay_core::{DType, Op, Region};
use halay_engine::{Kind, Operation};
use halay_schedule::Pattern;
use halay_transport::{Channel, Fault, Piece, Progress};

use self::adasum::Adasum;
pub use self::codec::Codec;
use self::exchange::Exchange;
use self::quantised::Quantised;
use self::rounds::Rounds;
use self::sharing::Sharing;
use self::staging::Staging;
use crate::backend::{Backend, Style};
use crate::call::{Tensor, share_of_rows};
use crate::context::{Context, Traffic};
use crate::signature::Signature;

pub struct HostBackend {
    rounds: Rounds,
    phase: Phase,
    exchange: Exchange,
    staging: Staging,
    sharing: Sharing,
    adasum: Adasum,
    quantised: Option<Box<Quantised>>,
}

#[derive(Clone, Copy)]
enum Phase {
    Direct,
    /// A barrier, which passes a byte around.
    Token,
    /// The same on the usual links, where a rank in another call will see it.
    TokenBeforeBytes(Operation),
    Counting(Operation),
    Staged,
    Shared(Codec, Style),
    Adasum,
    Quantised,
}

impl Backend for HostBackend {
    #[inline(always)]
    fn start(
        &mut self,
        context: &Context,
        signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.begin_call(signature, style);
        let operation = &signature.operation;
        if self.rounds.has_links_for_bytes()
            && operation.dtype == DType::U8
            && operation.kind.copies()
        {
            return self.start_bytes(context, operation, style, tensors);
        }
        self.start_part(context, operation, style, tensors)
    }

    #[inline(always)]
    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault> {
        match self.phase {
            Phase::Direct => self.rounds.advance(tensors),
            _ => self.advance_in_phases(context, tensors),
        }
    }

    fn blocked_on(&mut self) -> &mut Channel {
        self.rounds.blocked_on()
    }

    fn close(&mut self) {
        self.rounds.close();
        self.sharing.abandon();
        (self.staging, self.adasum, self.quantised) = Default::default();
    }
}

impl HostBackend {
    pub fn new(context: &Context, traffic: Traffic) -> Self {
        HostBackend {
            rounds: Rounds::new(context, traffic),
            phase: Phase::Direct,
            exchange: Exchange::default(),
            staging: Staging::default(),
            sharing: Sharing::new(context),
            adasum: Adasum::default(),
            quantised: None,
        }
    }

    /// Begins a call of one or more parts, each of which has its signature.
    #[inline(always)]
    pub fn begin_call(&mut self, signature: &Signature, style: Style) {
        // A sender need not wait to hear from its receiver, who will notice any mismatch.
        let may_differ = style == Style::Ordered && signature.operation.kind != Kind::Send;
        self.rounds.begin_call(signature.encode(), may_differ);
    }

    /// Starts the next part of a call.
    #[inline(always)]
    pub fn start_part(
        &mut self,
        context: &Context,
        operation: &Operation,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.phase = Phase::Direct;
        let bytes = tensors.iter().map(Tensor::bytes).fold(0, usize::saturating_add);
        match operation.kind {
            _ if operation.uneven => {
                self.exchange.start_counting(context, &mut self.rounds, operation, tensors);
                self.phase = Phase::Counting(*operation);
            }
            // With no data to depend on, a token still lets every rank learn of a mismatch.
            _ if bytes == 0 && style == Style::Ordered && operation.kind != Kind::Send => {
                self.rounds.start_whole(context, Pattern::Barrier, DType::U8, Op::Max, 1);
                self.phase = Phase::Token;
            }
            Kind::Allreduce
                if self.start_plain_allreduce(context, operation, style, bytes, tensors) => {}
            Kind::Broadcast | Kind::Send => {
                let (shape, root) = (context.model.broadcast(bytes), operation.root.into());
                self.rounds.plan(context, Pattern::Broadcast { shape, root });
                let place = |tensor: usize, _| Piece::at(tensor, 0..tensors[tensor].bytes());
                self.rounds.start(DType::U8, Op::Max, tensors.len(), place);
            }
            kind if kind.reduces() => {
                self.start_reduction(context, operation, style, bytes, tensors)?
            }
            _ => Exchange::start_even(context, &mut self.rounds, operation, tensors),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn start_bytes(
        &mut self,
        context: &Context,
        operation: &Operation,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        if style != Style::Ordered {
            return self.start_on_links_for_bytes(context, operation, style, tensors);
        }
        let pattern = match operation.kind {
            Kind::Send => Pattern::Broadcast {
                shape: context.model.broadcast(1),
                root: operation.root.into(),
            },
            _ => Pattern::Barrier,
        };
        self.rounds.start_whole(context, pattern, DType::U8, Op::Max, 1);
        self.phase = Phase::TokenBeforeBytes(*operation);
        Ok(())
    }

    /// Kept apart, so that `start_part` is not inlined into the path of every other call.
    #[cold]
    #[inline(never)]
    fn start_on_links_for_bytes(
        &mut self,
        context: &Context,
        operation: &Operation,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        self.rounds.use_links_for_bytes();
        self.start_part(context, operation, style, tensors)
    }

    fn advance_in_phases(
        &mut self,
        context: &Context,
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let rounds = &mut self.rounds;
        match self.phase {
            Phase::Direct => rounds.advance(tensors),
            Phase::Token => rounds.advance(&mut [Region::in_place(&mut [0u8])]),
            Phase::TokenBeforeBytes(operation) => {
                match rounds.advance(&mut [Region::in_place(&mut [0u8])])? {
                    Progress::Done => {
                        self.start_on_links_for_bytes(
                            context,
                            &operation,
                            Style::Ordered,
                            tensors,
                        )?;
                        Ok(Progress::Moved)
                    }
                    progress => Ok(progress),
                }
            }
            Phase::Counting(operation) => match self.exchange.advance_counting(rounds)? {
                Progress::Done => {
                    self.exchange.start_uneven(context, rounds, &operation, tensors)?;
                    self.phase = Phase::Direct;
                    Ok(Progress::Moved)
                }
                progress => Ok(progress),
            },
            Phase::Staged => self.staging.advance(context, rounds, tensors),
            Phase::Shared(ref codec, style) => {
                self.sharing.advance(context, rounds, (codec, style), tensors)
            }
            Phase::Adasum => self.adasum.advance(context, rounds, &mut self.staging, tensors),
            Phase::Quantised => match &mut self.quantised {
                Some(quantised) => quantised.advance(context, rounds, tensors),
                None => Ok(Progress::Blocked),
            },
        }
    }

    /// Starts a part in which each rank sends and receives any bytes of one tensor.
    pub fn start_exchange(
        &mut self,
        context: &Context,
        sent: &[Range<usize>],
        received: &[Range<usize>],
    ) {
        self.phase = Phase::Direct;
        let (sent, received) =
            (|_, rank: usize| sent[rank].clone(), |_, rank: usize| received[rank].clone());
        exchange::start(context, &mut self.rounds, Pattern::Alltoall, 1, sent, received);
    }

    /// The commonest call, kept apart so that it is inlined. Returns whether this is one.
    #[inline(always)]
    fn start_plain_allreduce(
        &mut self,
        context: &Context,
        operation: &Operation,
        style: Style,
        bytes: usize,
        tensors: &[Tensor],
    ) -> bool {
        let codec = Codec::new(operation);
        let is_plain = codec.is_identity() && !operation.reduction.quantises();
        if !is_plain || codec.op == Op::Adasum || style.has_absentees() {
            return false;
        }
        if self.sharing.takes(context, &codec, style, bytes) {
            self.phase = Phase::Shared(codec, style);
            return true;
        }
        let algorithm = context.algorithm(codec.wire, codec.op, bytes, style != Style::Ordered);
        let blocks = self.rounds.plan(context, Pattern::Allreduce(algorithm));
        let place =
            |index: usize, block| Piece::share(index, tensors[index].bytes(), block, blocks);
        self.rounds.start(codec.wire, codec.op, tensors.len(), place);
        true
    }

    #[inline(never)]
    fn start_reduction(
        &mut self,
        context: &Context,
        operation: &Operation,
        style: Style,
        bytes: usize,
        tensors: &[Tensor],
    ) -> Result<(), Fault> {
        if operation.reduction.quantises() {
            self.phase = Phase::Quantised;
            let quantised = self.quantised.get_or_insert_with(|| Box::new(Quantised::new(context)));
            return quantised.start(context, &mut self.rounds, operation, tensors);
        }
        let (codec, rank) = (Codec::new(operation), context.rank);
        if codec.op == Op::Adasum {
            self.phase = Phase::Adasum;
            return self.adasum.start(context, &mut self.rounds, &mut self.staging, codec, tensors);
        }
        let root = operation.root.into();
        let pattern = match operation.kind {
            Kind::ReduceScatter => Pattern::ReduceScatter(context.model.reduce_scatter()),
            Kind::Reduce => Pattern::Reduce { root },
            _ => {
                let (bytes, fused) = (codec.wire_bytes(bytes), style != Style::Ordered);
                Pattern::Allreduce(context.algorithm(codec.wire, codec.op, bytes, fused))
            }
        };
        let blocks = self.rounds.plan(context, pattern);
        let place = |index: usize, block| {
            let tensor = &tensors[index];
            if operation.kind != Kind::ReduceScatter {
                return Piece::share(index, tensor.bytes(), block, blocks);
            }
            let rows = share_of_rows(tensor.rows, block, blocks);
            let (input, bytes) = (rows.start * tensor.row_bytes, rows.len() * tensor.row_bytes);
            Piece { tensor: index, input, output: 0, bytes }
        };
        if codec.is_identity() && !style.has_absentees() && !pattern.needs_scratch(context.size()) {
            self.rounds.start(codec.wire, codec.op, tensors.len(), place);
            return Ok(());
        }
        let results = match operation.kind {
            Kind::ReduceScatter => rank..rank + 1,
            Kind::Reduce if rank != root => 0..0,
            _ => 0..blocks,
        };
        self.phase = Phase::Staged;
        let window_bytes = context.model.window_bytes();
        self.staging.cut(codec, window_bytes, blocks, results, tensors.len(), place);
        self.staging.start_round(context, &mut self.rounds, tensors)
    }
}
