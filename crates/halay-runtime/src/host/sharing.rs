//! An allreduce in buffers that all members can map, with no copy through a link.
//!
//! A round tells everyone where each tensor lies. Each member then reduces its block of all the
//! buffers, and writes the result to all of them. A last round, which also carries any tensor that
//! some member does not share, ends once every member has done so.
//!
//! A member adds the buffers in the order of `circulant`, so a named tensor gets the same bits
//! whether or not it is shared.

use halay_core::{Algorithm, DType, Error, ErrorKind, Log, Op, Region};
use halay_schedule::Pattern;
use halay_transport::shm::{Key, Loan, View};
use halay_transport::{Fault, Piece, Progress};

use super::Codec;
use super::in_place::InPlace;
use super::rounds::Rounds;
use crate::backend::Style;
use crate::call::Tensor;
use crate::context::Context;

/// Below this, the two rounds cost more than the copies.
const LEAST_BYTES: usize = 16 << 10;
/// Each member holds a descriptor for every other.
const MOST_MEMBERS: usize = 64;
/// While nothing is shared, only one call in so many pays for the first round.
const ASK_EVERY: u64 = 16;

/// All members make the same calls, so this is the same on all but for their own memory.
pub struct Sharing {
    is_possible: bool,
    /// The calls that could have been shared since one was, or [`ASK_EVERY`] at first.
    calls_since_shared: u64,
    stage: Stage,
    /// A row for each member, which a round combines.
    table: Vec<u64>,
    /// For each member and tensor, its offset in that member's arena plus 1, or 0.
    places: Vec<u64>,
    loans: Vec<Loan>,
    work: Option<InPlace>,
}

#[derive(Clone, Copy)]
enum Stage {
    Starting,
    Locating,
    /// These two come once, with the first tensor that all members share.
    Introducing,
    Confirming,
    Reducing,
    Closing {
        has_data: bool,
    },
}

impl Sharing {
    pub fn new(context: &Context) -> Self {
        let is_possible = (2..=MOST_MEMBERS).contains(&context.size())
            && context.job.settings.algorithm.is_none()
            && context.shares_memory_with_all();
        Sharing {
            is_possible,
            calls_since_shared: ASK_EVERY,
            stage: Stage::Starting,
            table: Vec::new(),
            places: Vec::new(),
            loans: Vec::new(),
            work: None,
        }
    }

    /// Whether a plain allreduce of `bytes` goes this way. If so, it has started.
    #[inline(always)]
    pub fn takes(&mut self, context: &Context, codec: &Codec, style: Style, bytes: usize) -> bool {
        if bytes < LEAST_BYTES || !self.is_possible {
            return false;
        }
        // A named tensor must get the same bits as in a batch that goes through the links.
        let sums_alike = || {
            context.size() == 2
                || context.algorithm(codec.wire, codec.op, bytes, true) == Algorithm::Circulant
        };
        if style != Style::Ordered && !sums_alike() {
            return false;
        }
        let calls = self.calls_since_shared;
        (self.calls_since_shared, self.stage) = (calls + 1, Stage::Starting);
        calls < ASK_EVERY || calls.is_multiple_of(ASK_EVERY)
    }

    pub fn advance(
        &mut self,
        context: &Context,
        rounds: &mut Rounds,
        (codec, style): (&Codec, Style),
        tensors: &mut [Tensor],
    ) -> Result<Progress, Fault> {
        let progress = match self.stage {
            Stage::Starting => Progress::Done,
            Stage::Locating => rounds.advance(&mut [Region::in_place(&mut self.places)])?,
            Stage::Introducing | Stage::Confirming => {
                rounds.advance(&mut [Region::in_place(&mut self.table)])?
            }
            Stage::Reducing => match &mut self.work {
                Some(work) => work.advance(context, codec, &self.places, tensors)?,
                None => Progress::Done,
            },
            Stage::Closing { has_data: true } => rounds.advance(tensors)?,
            Stage::Closing { has_data: false } => {
                rounds.advance(&mut [Region::in_place(&mut [0u8])])?
            }
        };
        if progress != Progress::Done {
            return Ok(progress);
        }
        self.stage = match self.stage {
            Stage::Starting => self.locate(context, rounds, tensors),
            Stage::Locating
                if !(0..tensors.len())
                    .any(|tensor| is_shared(&self.places, tensor, tensors.len())) =>
            {
                self.loans.clear();
                self.close(context, rounds, (codec, style), tensors)
            }
            Stage::Locating if self.work.is_none() => self.introduce(context, rounds),
            Stage::Introducing => self.open_arenas(context, rounds),
            Stage::Confirming if self.table[0] != 0 => {
                (self.is_possible, self.work) = (false, None);
                self.places.fill(0);
                self.loans.clear();
                self.close(context, rounds, (codec, style), tensors)
            }
            Stage::Locating | Stage::Confirming => {
                self.calls_since_shared = 0;
                self.work.iter_mut().for_each(InPlace::rewind);
                Stage::Reducing
            }
            Stage::Reducing => self.close(context, rounds, (codec, style), tensors),
            Stage::Closing { .. } => return self.end_loans(),
        };
        Ok(Progress::Moved)
    }

    /// After this, no other rank can write to the call's buffers.
    pub fn abandon(&mut self) {
        self.loans.drain(..).for_each(Loan::withdraw);
        self.work = None;
    }

    fn locate(&mut self, context: &Context, rounds: &mut Rounds, tensors: &mut [Tensor]) -> Stage {
        self.places.clear();
        self.places.resize(context.size() * tensors.len(), 0);
        if let Some(arena) = context.job.arena.get().and_then(Option::as_ref) {
            let own = &mut self.places[context.rank * tensors.len()..];
            for (place, tensor) in own.iter_mut().zip(tensors) {
                if let (buffer, None) = tensor.region.split()
                    && let Some(loan) = arena.lend(buffer)
                {
                    *place = loan.offset() as u64 + 1;
                    self.loans.push(loan);
                }
            }
        }
        combine(context, rounds, &self.places);
        Stage::Locating
    }

    fn introduce(&mut self, context: &Context, rounds: &mut Rounds) -> Stage {
        self.table = vec![0; 3 * context.size()];
        if let Some(arena) = context.job.arena.get().and_then(Option::as_ref) {
            let Key { process, descriptor, nonce } = arena.key();
            self.table[3 * context.rank..][..3].copy_from_slice(&[process, descriptor, nonce]);
        }
        combine(context, rounds, &self.table);
        Stage::Introducing
    }

    fn open_arenas(&mut self, context: &Context, rounds: &mut Rounds) -> Stage {
        let open = |(rank, &[process, descriptor, nonce]): (usize, &[u64; 3])| {
            let view =
                (rank != context.rank).then(|| View::open(Key { process, descriptor, nonce }));
            view.transpose().inspect_err(|cause| {
                Log(context.job.settings.log).warn(format_args!(
                    "{} cannot map the buffers of {}: {cause}; they are copied, as any others",
                    context.own_label(),
                    context.label(context.global(rank))
                ));
            })
        };
        let views: Result<_, _> = self.table.as_chunks().0.iter().enumerate().map(open).collect();
        self.work = views.ok().map(|views| InPlace::new(context, views));
        self.table = vec![self.work.is_none().into()];
        combine(context, rounds, &self.table);
        Stage::Confirming
    }

    fn close(
        &self,
        context: &Context,
        rounds: &mut Rounds,
        (codec, style): (&Codec, Style),
        tensors: &[Tensor],
    ) -> Stage {
        let left = |tensor: usize| match is_shared(&self.places, tensor, tensors.len()) {
            true => 0,
            false => tensors[tensor].bytes(),
        };
        let bytes = (0..tensors.len()).map(left).sum();
        if bytes == 0 {
            rounds.start_whole(context, Pattern::Barrier, DType::U8, Op::Max, 1);
        } else {
            let algorithm = context.algorithm(codec.wire, codec.op, bytes, style != Style::Ordered);
            let blocks = rounds.plan(context, Pattern::Allreduce(algorithm));
            let place = |tensor, block| Piece::share(tensor, left(tensor), block, blocks);
            rounds.start(codec.wire, codec.op, tensors.len(), place);
        }
        Stage::Closing { has_data: bytes > 0 }
    }

    fn end_loans(&mut self) -> Result<Progress, Fault> {
        if !self.loans.iter().all(Loan::holds) {
            let message = "another call failed in the same buffer from alloc, and withdrew it";
            return Err(Fault::Own(Error::new(ErrorKind::System, message)));
        }
        self.loans.clear();
        Ok(Progress::Done)
    }
}

/// Whether every member has lent `tensor`, out of so many.
pub fn is_shared(places: &[u64], tensor: usize, tensors: usize) -> bool {
    places[tensor..].iter().step_by(tensors).all(|&place| place != 0)
}

/// Starts a round that gives everyone the greatest of each word.
fn combine(context: &Context, rounds: &mut Rounds, words: &[u64]) {
    let bytes = size_of_val(words);
    let blocks = rounds
        .plan(context, Pattern::Allreduce(context.algorithm(DType::U64, Op::Max, bytes, false)));
    rounds.start(DType::U64, Op::Max, 1, |_, block| Piece::share(0, bytes, block, blocks));
}
