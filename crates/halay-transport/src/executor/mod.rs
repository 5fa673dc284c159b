//! The executor: it runs any schedule over any mix of links, and never blocks.
//!
//! Once its buffers have grown to fit a call, a pass allocates nothing. In a call of 16 MiB or
//! more, a rank that neither reduces nor forwards what it receives writes it past the cache. So do
//! two ranks whose allreduce is not in place.

mod direct;
mod greeting;
mod layout;
mod refill;
mod small_call;
mod transfer;
mod turns;
mod window;

use std::borrow::BorrowMut;
use std::sync::Arc;

use greeting::Greetings;
use halay_core::{DType, Op, Region};
use halay_kernels::Kernels;
use halay_schedule::{Cursor, Schedule};
pub use layout::{GRAIN_BYTES, Layout, Piece};
use small_call::{SmallCall, Track};
use window::TransferWindow;

use crate::{Channel, Fault, Interest};

/// A call on this much pushes its first bytes out of the cache before anyone reads them.
const LEAST_UNCACHED_BYTES: usize = 16 << 20;

/// What a run of a schedule does, beyond the schedule itself. All ranks give the same.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// Goes ahead of the data on every link, and must come back the same.
    pub signature: u128,
    /// Whether ranks might be in different calls. Their schedules might then never meet, so each
    /// also gets its signature to the next rank.
    pub may_differ: bool,
    /// The type of the elements.
    pub dtype: DType,
    /// How they combine.
    pub op: Op,
    /// The bytes of a block that go through the schedule together.
    pub chunk_bytes: usize,
}

/// What one pass achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The call is complete.
    Done,
    /// Something moved.
    Moved,
    /// Nothing can move until a link is ready.
    Blocked,
}

/// Runs one call at a time over a channel. Once warm, it allocates nothing.
pub struct Executor {
    channel: Channel,
    /// The call's memory in the channel's registry, once it is listed. They go after the links do.
    listings: Option<Vec<Box<dyn Send>>>,
    kernels: Arc<Kernels>,
    arithmetic: (DType, Op),
    layout: Layout,
    cursor: Cursor,
    window: TransferWindow,
    small_call: SmallCall,
    is_small: bool,
    /// Whether results are written past the cache, from the call's first pass on.
    is_uncached: Option<bool>,
    greetings: Greetings,
}

impl Executor {
    /// An idle executor.
    pub fn new(channel: Channel, kernels: Arc<Kernels>) -> Self {
        Executor {
            greetings: Greetings::new(channel.size()),
            channel,
            listings: None,
            kernels,
            arithmetic: (DType::U8, Op::Sum),
            layout: Layout::default(),
            cursor: Cursor::new(0),
            window: TransferWindow::new(),
            small_call: SmallCall::default(),
            is_small: false,
            is_uncached: None,
        }
    }

    /// Begins a call on a number of `tensors`. `place` says where a tensor's block lies. Every
    /// [`advance`](Self::advance) must get the same `schedule`, and the same regions. Those must
    /// stay until the call is done or the executor is closed, since devices may be using them.
    #[inline(always)]
    pub fn start(
        &mut self,
        call: Round,
        schedule: &Schedule,
        tensors: usize,
        place: impl Fn(usize, usize) -> Piece,
    ) {
        self.arithmetic = (call.dtype, call.op);
        self.is_small = tensors == 1
            && self.channel.size() > 1
            && self.small_call.start(schedule, |block| place(0, block));
        if !self.is_small {
            let chunks = self.layout.cut(tensors, schedule.blocks, call.chunk_bytes, place);
            self.cursor = Cursor::new(chunks);
            self.is_uncached = None;
        }
        self.window.clear();
        self.greetings.start(call.signature);
        if call.may_differ && self.channel.size() > 1 {
            self.greetings.include_neighbours(schedule, self.channel.rank());
        }
    }

    /// Gives every transfer that can move one turn.
    #[inline]
    pub fn advance<'a>(
        &mut self,
        schedule: &Schedule,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<Progress, Fault> {
        let mut moved = false;
        let is_through = self.greetings.tell_next(&mut self.channel, &mut moved)?
            && self.move_data(schedule, regions, &mut moved)?;
        let is_through = self.greetings.hear_previous(&mut self.channel, &mut moved)? && is_through;
        if is_through && self.listings.is_some() {
            self.listings = None;
        }
        Ok(match (is_through, moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Blocked,
        })
    }

    /// The channel, set to watch the links on which the last pass over `schedule` was blocked.
    pub fn blocked_on(&mut self, schedule: Option<&Schedule>) -> &mut Channel {
        if !self.greetings.watch_neighbours(&mut self.channel) {
            return &mut self.channel;
        }
        if let Some(schedule) = schedule.filter(|_| self.is_small) {
            self.small_call.watch(schedule, &mut self.channel);
        }
        for place in self.window.in_flight() {
            if self.runnable(place).is_some() {
                let transfer = &self.window[place];
                let interest = if transfer.is_send() { Interest::ROOM } else { Interest::BYTES };
                self.channel.watch(transfer.peer, interest);
            }
        }
        &mut self.channel
    }

    /// Drops the current call and closes the links. No peer can write to its buffers afterwards.
    pub fn close(&mut self) {
        self.window.clear();
        self.is_small = false;
        self.greetings.forget_neighbours();
        self.channel.close();
        self.listings = None;
    }

    /// Returns whether all of it has moved.
    #[inline(always)]
    fn move_data<'a>(
        &mut self,
        schedule: &Schedule,
        regions: &mut [impl BorrowMut<Region<'a>>],
        moved: &mut bool,
    ) -> Result<bool, Fault> {
        if self.is_small {
            let Executor { arithmetic, channel, greetings, kernels, small_call, .. } = self;
            let track = Track { arithmetic: *arithmetic, channel, greetings, kernels };
            let region = regions[small_call.tensor()].borrow_mut();
            *moved |= small_call.advance(schedule, track, region)?;
            return Ok(small_call.is_done(schedule));
        }
        if self.is_uncached.is_none() {
            // Two ranks answer each slot in the pass that reads it, and never read their output.
            let mut is_pair_apart = || {
                self.channel.size() == 2
                    && regions.iter_mut().all(|region| region.borrow_mut().split().1.is_some())
            };
            let is_large = self.layout.bytes >= LEAST_UNCACHED_BYTES;
            self.is_uncached = Some(is_large && (schedule.only_stores() || is_pair_apart()));
        }
        let is_exhausted = self.fill(schedule);
        if self.channel.registry().is_some() {
            self.prepare_direct(regions)?;
        }
        *moved |= self.take_turns(regions)?;
        Ok(is_exhausted && self.window.is_empty())
    }
}
