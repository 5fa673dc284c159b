//! One end of a connection, with no sockets or clock.
//!
//! Each socket starts with a record in each direction that says how much has been received. Both
//! ends go on from there, and seal what they had kept anew with that socket's keys.
//!
//! A *window* bounds what is sent and not yet consumed. So the other end can always read ahead of
//! its program, and acknowledgements and heartbeats never wait behind data that nobody wants yet.

mod incoming;
mod outgoing;
mod record;
#[cfg(test)]
mod simulator;

use std::io::IoSlice;
use std::time::Duration;

use incoming::{Incoming, Opened};
pub use incoming::{MOST_READ_BYTES, Payloads};
use outgoing::Outgoing;
pub use record::Damage;
pub use record::append as append_record;
use record::{Kind, MAX_PAYLOAD_BYTES, OVERHEAD_BYTES, Trailer};
use serde::{Deserialize, Serialize};

use crate::Keys;

pub const TICK: Duration = Duration::from_millis(250);
const HEARTBEAT_TICKS: u32 = 2;
/// Two heartbeats and a little more.
pub const SILENT_TICKS: u32 = 5;
/// After this long with no data, memory is given back.
const IDLE_TICKS: u32 = 40;

const MOST_WINDOW_BYTES: u64 = 256 << 20;
/// About what one core can encrypt, and so the most that a connection carries.
const MOST_BYTES_A_MICROSECOND: u64 = 5_000;
/// Consuming this much is acknowledged at once, and less by the next record or tick.
const ACKNOWLEDGED_BYTES: u64 = 256 << 10;
/// The most that is sealed ahead of the socket.
const BATCH_BYTES: usize = 256 << 10;

/// Why a socket was replaced. Of the two ends' causes, the greater explains the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// Nothing was wrong with it.
    #[default]
    Moved,
    /// It was reset, or failed.
    Reset,
    /// It was closed, as the kernel does for a process that dies.
    Closed,
    /// Nothing came on it.
    Silent,
    /// A record was changed on its way.
    Damaged,
    /// This process did not run for a while, which looks like silence from the other end.
    Paused,
}

#[derive(Default)]
pub struct State {
    outgoing: Outgoing,
    incoming: Incoming,
    /// Where a payload in several parts is put together.
    gathered: Vec<u8>,
    socket: Option<SocketState>,
    /// The positions in the other end's records that were received and consumed, and the latter as
    /// it was last told.
    received: u64,
    consumed: u64,
    told_consumed: u64,
    /// Whether a payload has come or been consumed since the last record was sealed.
    owes_acknowledgement: bool,
    /// The positions in this end's records that the other has consumed, and of the last payload.
    peer_consumed: u64,
    payloads_end: u64,
    /// Whether the program wants to close, and then the end of the record that says so.
    is_closing: bool,
    close_end: Option<u64>,
    has_peer_closed: bool,
    has_heard: bool,
    /// Why the last socket that worked was given up, until another one works.
    cause: Option<Cause>,
    resumption: Option<Cause>,
    /// The ticks since a record was sealed, since a payload was, and since one was received.
    quiet_ticks: u32,
    idle_ticks: u32,
    unheard_ticks: u32,
}

struct SocketState {
    keys: Keys,
    /// What is left to send of this end's first record.
    resume: Vec<u8>,
    has_resumed: bool,
    /// Whether it is known where this end must go on.
    is_open: bool,
    /// The ticks since a byte came.
    silent_ticks: u32,
}

impl State {
    /// Goes on over a new socket, in place of any other.
    pub fn attach(&mut self, mut keys: Keys) {
        self.detach(if self.is_silent() { Cause::Silent } else { Cause::Moved });
        let (mut resume, trailer) = (Vec::new(), self.trailer(Kind::Resume));
        let cause = self.cause.unwrap_or_default() as u8;
        record::append(&mut resume, &mut keys.sending, [&[cause], &trailer.encode()]);
        let is_open = self.outgoing.sealed == 0;
        self.socket =
            Some(SocketState { keys, resume, has_resumed: false, is_open, silent_ticks: 0 });
    }

    /// Notes that a [pause](Cause::Paused) explains the next socket.
    pub fn handle_pause(&mut self) {
        self.cause = Some(Cause::Paused);
    }

    /// Notes that the socket is gone.
    pub fn detach(&mut self, cause: Cause) {
        if self.socket.take().is_some() && self.cause.is_none_or(|known| known == Cause::Moved) {
            self.cause = Some(cause);
        }
        self.incoming.discard_unopened();
    }

    /// Seals some leading bytes of `parts`, and returns how many.
    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let bytes = offered.min(BATCH_BYTES);
        if bytes == 0 || !self.can_write() {
            return 0;
        }
        self.seal(Kind::Data, parts, bytes);
        (self.payloads_end, self.idle_ticks) = (self.outgoing.sealed, 0);
        bytes
    }

    #[inline]
    pub fn can_write(&self) -> bool {
        self.is_open() && !self.is_closing && !self.is_window_full() && !self.has_unsent()
    }

    #[inline]
    pub fn is_window_full(&self) -> bool {
        self.outgoing.sealed - self.peer_consumed >= self.outgoing.window_bytes()
    }

    /// The window need not hold more than the path can, nor more than the kernel lets be on its way.
    /// It must also cover the time for which an acknowledgement waits in the other end's buffer.
    pub fn fit_window(&mut self, round_trip_us: u32, send_buffer_bytes: usize) {
        let on_the_way =
            (send_buffer_bytes as u64).min(u64::from(round_trip_us) * MOST_BYTES_A_MICROSECOND / 2);
        self.outgoing.fitted_window_bytes = MOST_WINDOW_BYTES.min(3 * on_the_way);
    }

    /// The end of the last payload.
    #[inline]
    pub fn position(&self) -> u64 {
        self.payloads_end
    }

    /// Whether all up to `position` has been given to a socket.
    #[inline]
    pub fn has_sent(&self, position: u64) -> bool {
        self.outgoing.sent >= position
    }

    /// Whether so much is kept that an acknowledgement may be waiting to be read.
    #[inline]
    pub fn expects_acknowledgement(&self) -> bool {
        self.outgoing.sealed - self.outgoing.received > 2 * ACKNOWLEDGED_BYTES
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| {
            !socket.resume.is_empty() || socket.is_open && self.outgoing.sent < self.outgoing.sealed
        })
    }

    /// The next bytes for the socket.
    #[inline]
    pub fn unsent(&self) -> &[u8] {
        match &self.socket {
            Some(socket) if !socket.resume.is_empty() => &socket.resume,
            Some(socket) if socket.is_open => self.outgoing.unsent(),
            _ => &[],
        }
    }

    /// Notes that the socket took the first `bytes` of what was [unsent](Self::unsent).
    #[inline]
    pub fn handle_sent(&mut self, bytes: usize) {
        match self.socket.as_mut().filter(|socket| !socket.resume.is_empty()) {
            Some(socket) => _ = socket.resume.drain(..bytes),
            None => self.outgoing.sent += bytes as u64,
        }
    }

    /// Where the socket's next bytes go, given that `wanted` bytes of payload are of use.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> &mut [u8] {
        self.incoming.room(wanted)
    }

    /// Notes that the first `bytes` of the [room](Self::room) were filled. Large payloads may go
    /// straight to `direct`, which moves past them, and whose later bytes may be overwritten. After
    /// damage, the socket must be [detached](Self::detach).
    #[inline]
    pub fn handle_received(&mut self, bytes: usize, direct: &mut &mut [u8]) -> Result<(), Damage> {
        self.incoming.fill(bytes);
        while let Some(socket) = &mut self.socket {
            socket.silent_ticks = 0;
            let Some(record) = self.incoming.open(&mut socket.keys.receiving, direct)? else {
                break;
            };
            self.handle_record(&record, direct)?;
        }
        if self.is_closing {
            self.incoming.discard_payloads();
            self.consumed = self.received;
        }
        self.acknowledge_much();
        Ok(())
    }

    #[inline]
    pub fn has_payloads(&self) -> bool {
        self.payload_bytes() > 0
    }

    #[inline]
    pub fn payload_bytes(&self) -> usize {
        self.incoming.payload_bytes()
    }

    /// Trades all payloads that have come for some that were `read`.
    #[inline]
    pub fn take_payloads(&mut self, read: &mut Payloads) {
        self.incoming.swap(read);
        (self.consumed, self.owes_acknowledgement) = (self.received, true);
        self.acknowledge_much();
    }

    /// Tells the other end of any payload that has come.
    pub fn acknowledge(&mut self) {
        if self.owes_acknowledgement {
            self.seal(Kind::Data, &[], 0);
        }
    }

    /// Sends a heartbeat if it `beats` and one is due, and counts the silence.
    pub fn handle_tick(&mut self, beats: bool) {
        let silent_ticks = self.socket.as_mut().map(|socket| &mut socket.silent_ticks);
        let counts = [&mut self.quiet_ticks, &mut self.idle_ticks, &mut self.unheard_ticks];
        counts.into_iter().chain(silent_ticks).for_each(|ticks| *ticks = ticks.saturating_add(1));
        let is_due = self.owes_acknowledgement || beats && self.quiet_ticks >= HEARTBEAT_TICKS;
        if is_due && !self.has_unsent() {
            self.seal(Kind::Data, &[], 0);
        }
        if self.idle_ticks == IDLE_TICKS {
            self.outgoing.free_spare_memory();
        }
    }

    /// Ends the stream after what was written, and discards what was not read.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.close_end = self.close_end.or_else(|| self.seal(Kind::Close, &[], 0));
    }

    /// Whether records can be sealed for the socket.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.is_open)
    }

    /// Whether the other end is known to use this socket.
    pub fn has_resumed(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.has_resumed)
    }

    /// Whether the other end is known to have this connection.
    pub fn has_heard(&self) -> bool {
        self.has_heard
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// The ticks since a byte came on the socket.
    pub fn silent_ticks(&self) -> Option<u32> {
        self.socket.as_ref().map(|socket| socket.silent_ticks)
    }

    pub fn is_silent(&self) -> bool {
        self.silent_ticks().is_some_and(|ticks| ticks > SILENT_TICKS)
    }

    /// The ticks since a record came, on any socket.
    pub fn unheard_ticks(&self) -> u32 {
        self.unheard_ticks
    }

    /// Whether the other end has every payload.
    pub fn is_delivered(&self) -> bool {
        self.outgoing.received >= self.payloads_end
    }

    /// Whether the connection is over. What is unsent then is only an acknowledgement, or unwanted.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.has_peer_closed || self.close_end.is_some_and(|end| self.outgoing.received >= end)
    }

    /// Why the connection has moved to a socket that now works, once for each time.
    pub fn poll_resumption(&mut self) -> Option<Cause> {
        self.resumption.take()
    }

    #[inline]
    fn acknowledge_much(&mut self) {
        if self.consumed - self.told_consumed >= ACKNOWLEDGED_BYTES {
            self.acknowledge();
        }
    }

    #[inline]
    fn handle_record(&mut self, record: &Opened, direct: &mut &mut [u8]) -> Result<(), Damage> {
        let Trailer { kind, received, consumed } = record.trailer;
        let is_too_far_ahead = self.received - self.consumed > 2 * MOST_WINDOW_BYTES;
        if (kind == Kind::Resume) == self.has_resumed() || consumed > received || is_too_far_ahead {
            return Err(Damage);
        }
        if kind == Kind::Resume {
            self.resume(received, record.first)?;
        } else {
            self.outgoing.acknowledge(received)?;
            self.incoming.keep(record, direct);
            (self.received, self.unheard_ticks) = (self.received + record.length as u64, 0);
            self.owes_acknowledgement |= record.first.is_some() || kind == Kind::Close;
        }
        self.peer_consumed = self.peer_consumed.max(consumed);
        if !self.has_payloads() {
            self.consumed = self.received;
        }
        if kind == Kind::Close {
            self.acknowledge();
            self.has_peer_closed = true;
        }
        Ok(())
    }

    #[cold]
    fn resume(&mut self, position: u64, their_cause: Option<u8>) -> Result<(), Damage> {
        use Cause::*;
        let theirs = [Moved, Reset, Closed, Silent, Damaged, Paused]
            .get(usize::from(their_cause.ok_or(Damage)?));
        let (theirs, socket) = (*theirs.ok_or(Damage)?, self.socket.as_mut().ok_or(Damage)?);
        match socket.is_open {
            true if position > 0 => return Err(Damage),
            true => {}
            false => self.outgoing.rewind(position, &mut socket.keys.sending)?,
        }
        (socket.is_open, socket.has_resumed, self.has_heard) = (true, true, true);
        self.resumption = self.cause.take().map(|own| own.max(theirs));
        if self.is_closing {
            self.close();
        }
        Ok(())
    }

    /// Seals the first `bytes` of `parts` in one record or more, and returns their end.
    #[inline]
    fn seal(&mut self, kind: Kind, parts: &[IoSlice<'_>], bytes: usize) -> Option<u64> {
        let trailer = self.trailer(kind).encode();
        let cipher = &mut self.socket.as_mut().filter(|socket| socket.is_open)?.keys.sending;
        let records = bytes.div_ceil(MAX_PAYLOAD_BYTES).max(1);
        let block = self.outgoing.begin_records(cipher, bytes + records * OVERHEAD_BYTES);
        let (mut parts, mut part) = (parts.iter(), &[][..]);
        for index in 0..records {
            let length = MAX_PAYLOAD_BYTES.min(bytes - index * MAX_PAYLOAD_BYTES);
            self.gathered.clear();
            while self.gathered.len() + part.len() < length {
                self.gathered.extend_from_slice(part);
                part = parts.next()?;
            }
            let mut payload = part.split_off(..length - self.gathered.len())?;
            if !self.gathered.is_empty() {
                self.gathered.extend_from_slice(payload);
                payload = &self.gathered;
            }
            record::append(block, cipher, [payload, &trailer]);
        }
        self.outgoing.finish_records();
        (self.told_consumed, self.owes_acknowledgement, self.quiet_ticks) =
            (self.consumed, false, 0);
        Some(self.outgoing.sealed)
    }

    #[inline]
    fn trailer(&self, kind: Kind) -> Trailer {
        Trailer { kind, received: self.received, consumed: self.consumed }
    }
}
