//! The executor: it runs any schedule over any mix of links, and never blocks.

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
use halay_schedule::{Cursor, Schedule, Source};
pub use layout::{GRAIN_BYTES, Layout, Piece};
use small_call::{SmallCall, Track};
use transfer::Action;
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
    /// If so, the window holds only the signatures for the neighbours.
    is_small: bool,
    /// Whether copies write past the cache.
    is_uncached: bool,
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
            is_uncached: false,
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
        self.is_small = (schedule.blocks, tensors) == (1, 1)
            && self.channel.size() > 1
            && self.small_call.start(place(0, 0));
        if !self.is_small {
            let chunks = self.layout.cut(tensors, schedule.blocks, call.chunk_bytes, place);
            self.cursor = Cursor::new(chunks);
            self.is_uncached = self.layout.bytes >= LEAST_UNCACHED_BYTES && schedule.only_stores();
        }
        self.window.clear();
        self.greetings.start(call.signature);
        if call.may_differ && self.channel.size() > 1 {
            self.greet_neighbours(schedule);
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
        if self.is_small {
            let Executor { arithmetic, channel, greetings, kernels, small_call, .. } = self;
            let region = regions[small_call.tensor()].borrow_mut();
            moved = small_call.advance(
                schedule,
                Track { arithmetic: *arithmetic, channel, greetings, kernels },
                region,
            )?;
        }
        let exhausted =
            if self.is_small { self.small_call.is_done(schedule) } else { self.fill(schedule) };
        if !self.window.is_empty() {
            if !self.is_small && self.channel.registry().is_some() {
                self.prepare_direct(regions)?;
            }
            moved |= self.take_turns(regions)?;
        }
        let is_through = exhausted && self.window.is_empty();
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
        self.channel.close();
        self.listings = None;
    }

    /// Adds empty transfers around the ring, unless the first step goes that way regardless.
    #[inline]
    fn greet_neighbours(&mut self, schedule: &Schedule) {
        let Some(first) = schedule.steps.first() else { return };
        let (rank, size) = (self.channel.rank(), self.channel.size());
        let next = if rank + 1 == size { 0 } else { rank + 1 };
        let previous = if rank == 0 { size - 1 } else { rank - 1 };
        let at_once = first.lag == 0;
        if !(at_once && first.send.is_some_and(|send| send.peer == next)) {
            self.admit_greeting(next, Action::Send(Source::Input));
        }
        if !(at_once && first.receive.is_some_and(|receive| receive.peer == previous)) {
            self.admit_greeting(previous, Action::Copy);
        }
    }

    fn admit_greeting(&mut self, peer: usize, action: Action) {
        self.greetings.involve(peer);
        self.window.admit(1, |transfer| {
            (transfer.peer, transfer.action, transfer.bytes) = (peer, action, 0);
            transfer.pieces.clear();
        });
    }
}
