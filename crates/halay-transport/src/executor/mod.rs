//! The executor: it runs any schedule over any mix of links, and never blocks.

mod arrears;
mod greeting;
mod layout;
mod transfer;
mod window;

use std::borrow::BorrowMut;
use std::sync::Arc;

use arrears::Arrears;
use greeting::{Greetings, Heard};
use halay_core::{DType, Op, Region};
use halay_kernels::{Kernels, Weights};
use halay_schedule::{Blocks, Cursor, Schedule, Source, Step};
pub use layout::{Layout, Piece};
use transfer::{Action, Reduction};
use window::Window;

use crate::{Channel, Fault, Interest};

/// What a run of a schedule does, beyond the schedule itself. All ranks give the same, but for
/// `may_run_ahead`.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Goes ahead of the data on every link, and must come back the same.
    pub signature: u128,
    /// Whether ranks might be in different calls. Their schedules might then never meet, so each
    /// also gets its signature to the next rank.
    pub may_differ: bool,
    /// Whether the previous rank's signature may be read in a later call. The schedule must receive
    /// nothing from that rank, and a link must deliver its last bytes though closed with some unread.
    pub may_run_ahead: bool,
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
    kernels: Arc<Kernels>,
    call: Call,
    layout: Layout,
    cursor: Cursor,
    window: Window,
    greetings: Greetings,
    arrears: Arrears,
    /// The rank before this one, around the ring.
    previous: usize,
}

impl Executor {
    /// An idle executor.
    pub fn new(channel: Channel, kernels: Arc<Kernels>) -> Self {
        Executor {
            greetings: Greetings::new(channel.size()),
            arrears: Arrears::default(),
            previous: (channel.rank() + channel.size() - 1) % channel.size(),
            channel,
            kernels,
            call: Call {
                signature: 0,
                may_differ: false,
                may_run_ahead: false,
                dtype: DType::U8,
                op: Op::Sum,
                chunk_bytes: 0,
            },
            layout: Layout::default(),
            cursor: Cursor::new(0),
            window: Window::new(),
        }
    }

    /// Begins a call on a number of `tensors`. `place` says where a tensor's block lies. Every
    /// [`advance`](Self::advance) must get the same `schedule`, and the same regions.
    #[inline]
    pub fn start(
        &mut self,
        call: Call,
        schedule: &Schedule,
        tensors: usize,
        place: impl Fn(usize, usize) -> Piece,
    ) {
        self.call = call;
        self.cursor =
            Cursor::new(self.layout.cut(tensors, schedule.blocks, call.chunk_bytes, place));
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
        let mut exhausted = false;
        while !exhausted && self.window.fits_step() {
            match self.cursor.next(schedule) {
                Some((step, chunk)) => self.admit(step, chunk, schedule.blocks),
                None => exhausted = true,
            }
        }
        let mut moved = false;
        for place in self.window.in_flight() {
            moved |= self.take_turn(place, regions)?;
        }
        let is_through = exhausted && self.window.is_empty();
        if !self.arrears.is_settled()
            && (if is_through { !self.arrears.lets_call_end() } else { !moved })
        {
            moved |= self.arrears.collect(&mut self.channel, self.previous)?;
        }
        Ok(match (is_through && self.arrears.lets_call_end(), moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Blocked,
        })
    }

    /// The channel, set to watch the links on which the last pass was blocked.
    pub fn blocked_on(&mut self) -> &mut Channel {
        for place in self.window.in_flight() {
            if self.runnable(place).is_some() {
                let transfer = &self.window[place];
                let interest = if transfer.is_send() { Interest::ROOM } else { Interest::BYTES };
                self.channel.watch(transfer.peer, interest);
            }
        }
        if !self.arrears.is_settled() {
            self.channel.watch(self.previous, Interest::BYTES);
        }
        &mut self.channel
    }

    /// Reads the signatures that earlier calls left unread, as far as they have come.
    pub fn catch_up(&mut self) -> Result<(), Fault> {
        while self.arrears.collect(&mut self.channel, self.previous)? {}
        Ok(())
    }

    /// Drops the current call and closes the links. No peer can write to its buffers afterwards.
    pub fn close(&mut self) {
        self.window.clear();
        self.arrears = Arrears::default();
        self.channel.close();
    }

    /// Adds empty transfers around the ring, unless the first step goes that way regardless.
    #[inline]
    fn greet_neighbours(&mut self, schedule: &Schedule) {
        let Some(first) = schedule.steps.first() else { return };
        let (rank, size) = (self.channel.rank(), self.channel.size());
        let next = if rank + 1 == size { 0 } else { rank + 1 };
        let previous = self.previous;
        let at_once = first.lag == 0;
        if !(at_once && first.send.is_some_and(|send| send.peer == next)) {
            self.admit_greeting(next, Action::Send(Source::Input));
        }
        // The previous rank may be waiting for this one to open the link.
        if self.call.may_run_ahead && self.channel.is_open(previous) {
            self.arrears.defer(self.call.signature);
        } else if !(at_once && first.receive.is_some_and(|receive| receive.peer == previous)) {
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

    #[inline]
    fn admit(&mut self, step: &Step, chunk: usize, total_blocks: usize) {
        if let Some(send) = &step.send {
            self.admit_half(
                send.peer,
                &send.blocks,
                chunk,
                total_blocks,
                Action::Send(send.source),
            );
        }
        if let Some(receive) = &step.receive {
            let (Call { dtype, op, .. }, total) = (self.call, self.channel.size() as u32);
            let copy =
                if receive.peer == self.channel.rank() { Action::Keep } else { Action::Copy };
            let action = receive.reduce.map_or(copy, |operands| {
                let (own, incoming) = (operands.own as u32, operands.incoming as u32);
                Action::Reduce(Reduction { dtype, op, weights: Weights { own, incoming, total } })
            });
            self.admit_half(receive.peer, &receive.blocks, chunk, total_blocks, action);
        }
    }

    #[inline(always)]
    fn admit_half(
        &mut self,
        peer: usize,
        blocks: &Blocks,
        chunk: usize,
        total_blocks: usize,
        action: Action,
    ) {
        self.greetings.involve(peer);
        self.window.admit(total_blocks, |transfer| {
            (transfer.peer, transfer.action) = (peer, action);
            (transfer.blocks, transfer.chunk) = (*blocks, chunk);
            transfer.bytes = self.layout.locate(*blocks, chunk, &mut transfer.pieces);
        });
    }

    /// The limit of the transfer at `place`, unless other transfers hold it up.
    #[inline]
    fn runnable(&self, place: usize) -> Option<usize> {
        let (transfer, limit) = (&self.window[place], self.window.limit(place)?);
        if !self.arrears.is_settled() && transfer.peer == self.previous && !transfer.is_send() {
            return None;
        }
        // A signature goes with its data, but is read as soon as it comes.
        let listening = matches!(transfer.action, Action::Copy | Action::Reduce(_))
            && self.greetings.is_due(transfer.peer, false);
        (limit > transfer.done || transfer.bytes == 0 || listening).then_some(limit)
    }

    /// Returns whether the transfer at `place` moved.
    #[inline]
    fn take_turn<'a>(
        &mut self,
        place: usize,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<bool, Fault> {
        let Some(limit) = self.runnable(place) else { return Ok(false) };
        let transfer = &mut self.window[place];
        if matches!(transfer.action, Action::Keep) {
            transfer.keep(&self.kernels, regions, limit, self.channel.size() == 1);
            if transfer.done == transfer.bytes {
                self.window.retire(place);
            }
            return Ok(true);
        }
        let peer = transfer.peer;
        let Some(link) = self.channel.link(peer)? else { return Ok(false) };
        let broken = |cause| Fault::Broken { peer, cause };

        let mut moved = false;
        if let Action::Send(source) = transfer.action {
            let header = self.greetings.unsent(peer);
            if !header.is_empty() || limit > transfer.done {
                let taken = transfer.send(link, header, source, regions, limit).map_err(broken)?;
                self.greetings.note_sent(peer, taken);
                moved = taken > 0;
            }
        } else {
            if self.greetings.is_due(peer, false) {
                match self.greetings.listen(peer, link, transfer.worth_staging()).map_err(broken)? {
                    Heard::Nothing => return Ok(false),
                    Heard::Part => return Ok(true),
                    Heard::Same => moved = true,
                    Heard::Other(theirs) => {
                        return Err(Fault::Mismatch { peer, own: self.call.signature, theirs });
                    }
                }
            }
            if limit > transfer.done {
                moved |= transfer.receive(link, &self.kernels, regions, limit).map_err(broken)?;
            }
        }

        let finished =
            transfer.done == transfer.bytes && !self.greetings.is_due(peer, transfer.is_send());
        if finished {
            self.window.retire(place);
        }
        Ok(moved || finished)
    }
}
