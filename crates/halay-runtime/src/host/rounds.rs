//! One run of one schedule, of which a call has one or a few.

use std::borrow::BorrowMut;

use halay_core::{DType, Op, Region};
use halay_schedule::{Pattern, Schedule};
use halay_transport::{Channel, Executor, Fault, Piece, Progress, Round};

use crate::context::{Context, Traffic};

/// Schedules kept at once. Only calls with many roots need more.
const PLANS_KEPT: usize = 32;
/// More than any buffer holds.
pub const UNLIMITED_BYTES: usize = usize::MAX / 4;

pub struct Rounds {
    executor: Executor,
    /// The one not in use, if bytes have [links of their own](Context::channel_for_bytes), and whether
    /// that is the usual one.
    other: Option<Box<Executor>>,
    is_on_bytes: bool,
    plans: Vec<Plan>,
    current: usize,
    signature: u128,
    may_differ: bool,
}

struct Plan {
    pattern: Pattern,
    schedule: Schedule,
    chunk_bytes: usize,
}

impl Rounds {
    pub fn new(context: &Context, traffic: Traffic) -> Self {
        let executor = |channel| Executor::new(channel, context.job.kernels.clone());
        Rounds {
            executor: executor(context.channel(traffic)),
            other: context.channel_for_bytes(traffic).map(executor).map(Box::new),
            is_on_bytes: false,
            plans: Vec::new(),
            current: 0,
            signature: 0,
            may_differ: false,
        }
    }

    #[inline]
    pub fn has_links_for_bytes(&self) -> bool {
        self.other.is_some()
    }

    /// Until the next call begins.
    pub fn use_links_for_bytes(&mut self) {
        self.swap_executors();
    }

    /// Only a call's first round checks that the next rank is in it too.
    #[inline]
    pub fn begin_call(&mut self, signature: u128, may_differ: bool) {
        (self.signature, self.may_differ) = (signature, may_differ);
        if self.is_on_bytes {
            self.swap_executors();
        }
    }

    /// Chooses the schedule of the next rounds, and returns its number of blocks.
    #[inline(always)]
    pub fn plan(&mut self, context: &Context, pattern: Pattern) -> usize {
        if self.plans.get(self.current).is_none_or(|plan| plan.pattern != pattern) {
            self.current = self.find_plan(context, pattern);
        }
        self.plans[self.current].schedule.blocks
    }

    /// `place` says where a tensor's block lies.
    #[inline(always)]
    pub fn start(
        &mut self,
        dtype: DType,
        op: Op,
        tensors: usize,
        place: impl Fn(usize, usize) -> Piece,
    ) {
        let Plan { ref schedule, chunk_bytes, .. } = self.plans[self.current];
        let may_differ = std::mem::take(&mut self.may_differ);
        let call = Round { signature: self.signature, may_differ, dtype, op, chunk_bytes };
        self.executor.start(call, schedule, tensors, place);
    }

    /// Plans and starts a round on one buffer of `bytes`, with a `pattern` that does not cut it.
    pub fn start_whole(
        &mut self,
        context: &Context,
        pattern: Pattern,
        dtype: DType,
        op: Op,
        bytes: usize,
    ) {
        self.plan(context, pattern);
        self.start(dtype, op, 1, |_, _| Piece::at(0, 0..bytes));
    }

    #[inline(always)]
    pub fn advance<'a>(
        &mut self,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<Progress, Fault> {
        self.executor.advance(&self.plans[self.current].schedule, regions)
    }

    pub fn blocked_on(&mut self) -> &mut Channel {
        self.executor.blocked_on(self.plans.get(self.current).map(|plan| &plan.schedule))
    }

    pub fn close(&mut self) {
        self.executor.close();
        self.other.iter_mut().for_each(|other| other.close());
    }

    #[cold]
    #[inline(never)]
    fn swap_executors(&mut self) {
        if let Some(other) = &mut self.other {
            std::mem::swap(&mut self.executor, other);
            self.is_on_bytes = !self.is_on_bytes;
        }
    }

    fn find_plan(&mut self, context: &Context, pattern: Pattern) -> usize {
        let known = self.plans.iter().position(|plan| plan.pattern == pattern);
        known.unwrap_or_else(|| self.add_plan(context, pattern))
    }

    #[cold]
    fn add_plan(&mut self, context: &Context, pattern: Pattern) -> usize {
        let schedule = pattern.schedule(context.rank, &context.hosts);
        let chunk_bytes = match context.size() {
            // One copy is all there is, and threads can share a large one.
            1 => UNLIMITED_BYTES,
            _ => context.model.chunk_bytes(&schedule),
        };
        if self.plans.len() == PLANS_KEPT {
            self.plans.clear();
        }
        self.plans.push(Plan { pattern, schedule, chunk_bytes });
        self.plans.len() - 1
    }
}
