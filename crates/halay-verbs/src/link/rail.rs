//! One queue pair of a link, with its rings: an ordered stream of messages in each direction.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::flow::{Advertisement, Inbox, Kind, Label, Outbox, UnreadMessage, WINDOW};
use super::rings::Rings;
use crate::choice::{Endpoint, Gid, Options, PortSettings, Route};
use crate::ibv::{Completion, Device, QueuePair, Region, Source, Write};
use crate::locked::{LEAST_RING_BYTES, Lease};

/// For a window of messages, as many bare credits, and the write that closes the link.
const RECEIVES: u32 = 2 * WINDOW as u32 + 1;
/// The same, and as many again that are done but not yet known to be.
const SENDS: u64 = 4 * WINDOW as u64;
/// Only a signalled write frees the send queue, and each costs a completion.
const SIGNAL_EVERY: u64 = 16;
/// The largest packet. A path must pass one to be of use.
pub const LEAST_MESSAGE_BYTES: usize = 4096;
const MOST_MESSAGE_BYTES: usize = 128 << 10;

/// The longest message that is placed. The receiver can pass none of it on before its end.
const PLACED_BYTES: usize = 256 << 10;
/// The most advertisements that are kept. Bytes of any others go through the ring.
const TARGETS: usize = 1024;

/// What the other end needs to know.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Address {
    queue_pair: u32,
    first_sequence: u32,
    ring: u64,
    key: u32,
    ring_bytes: usize,
}

pub struct Rail {
    // It goes first, so that the device is done with the rings before they are.
    queue_pair: QueuePair,
    rings: Rings,
    _lease: Lease,
    own: Address,
    peer: Address,
    outbox: Outbox,
    inbox: Inbox,
    /// The longest message in the ring, and the longest that is placed.
    message_bytes: usize,
    placed_bytes: usize,
    /// This end's advertisements that wait for room, and the peer's that have come.
    unsent: VecDeque<Advertisement>,
    targets: VecDeque<Advertisement>,
    /// Writes are numbered from 1.
    posted: u64,
    signalled: u64,
    pub written: u64,
    /// The names of its ports, this end's first.
    ports: [String; 2],
    /// Why nothing more will come or go.
    pub fault: Option<String>,
}

/// A write from memory that must stay as it is until [`Rail::written`] reaches its number.
pub struct Sent {
    pub number: u64,
    pub bytes: usize,
}

/// What a write moves.
enum Payload<'a> {
    Nothing,
    /// Bytes that were staged here in the outgoing ring, to the same place in the peer's.
    Staged(Kind, Range<usize>),
    /// Registered bytes, to this place in the peer's ring.
    ToRing(Source<'a>, usize),
    /// Registered bytes, to this address under this key.
    Placed(Source<'a>, u64, u32),
}

impl Rail {
    /// One that is ready for the peer's address. `lease` covers two rings of `ring_bytes`.
    pub fn new(
        device: &Arc<Device>,
        port: PortSettings,
        ring_bytes: usize,
        lease: Lease,
        options: &Options,
    ) -> io::Result<Self> {
        let rings = Rings::new(device, ring_bytes, options.relaxed_ordering)?;
        let mut queue_pair = QueuePair::new(device, port, (SENDS as u32, RECEIVES), options)?;
        (0..RECEIVES).try_for_each(|_| queue_pair.post_receive())?;
        let own = Address {
            queue_pair: queue_pair.number(),
            // A stray packet for an earlier queue pair of this number then fits nowhere.
            first_sequence: fastrand::u32(..1 << 24),
            ring: rings.incoming.address(),
            key: rings.incoming.remote_key,
            ring_bytes,
        };
        Ok(Rail {
            queue_pair,
            rings,
            _lease: lease,
            own,
            peer: Address::default(),
            outbox: Outbox::new(ring_bytes),
            inbox: Inbox::new(ring_bytes),
            message_bytes: 0,
            placed_bytes: 0,
            unsent: VecDeque::new(),
            targets: VecDeque::new(),
            posted: 0,
            signalled: 0,
            written: 0,
            ports: Default::default(),
            fault: None,
        })
    }

    pub fn address(&self) -> Address {
        self.own
    }

    /// Nothing may be sent until the peer has connected too.
    pub fn connect(
        &mut self,
        ends: [(&Endpoint, &Gid); 2],
        peer: Address,
        options: &Options,
    ) -> io::Result<()> {
        let ring_bytes = self.own.ring_bytes.min(peer.ring_bytes);
        let [port_limit, far_limit] = ends.map(|(end, _)| end.message_bytes as usize);
        if !ring_bytes.is_power_of_two()
            || ring_bytes < LEAST_RING_BYTES
            || port_limit.min(far_limit) < LEAST_MESSAGE_BYTES
        {
            return Err(io::Error::other("its ring or its limit on messages is too small"));
        }
        (self.outbox, self.inbox) = (Outbox::new(ring_bytes), Inbox::new(ring_bytes));
        // Eight or more to a ring keep the copy, the wire and the reduction busy at once.
        self.message_bytes = (ring_bytes / 8)
            .clamp(LEAST_MESSAGE_BYTES, MOST_MESSAGE_BYTES)
            .min(port_limit)
            .min(far_limit);
        self.placed_bytes = PLACED_BYTES.min(port_limit).min(far_limit);
        (self.peer, self.ports) = (peer, ends.map(|(end, _)| end.name.clone()));
        let sequences = (self.own.first_sequence, peer.first_sequence);
        self.queue_pair.connect(&Route::between(ends), peer.queue_pair, sequences, options)
    }

    /// The longest message that could go to the ring now.
    pub fn room(&self) -> usize {
        if self.can_post() { self.outbox.room().min(self.message_bytes) } else { 0 }
    }

    /// Sends the first `bytes` of `parts`, which fit the [`room`](Self::room), by way of the ring.
    pub fn send_copy<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, bytes: usize) {
        self.stage(Kind::InRing, parts, bytes);
    }

    /// Whether the peer has advertised a place for the byte at `position` in the stream. Positions
    /// only rise.
    pub fn has_target(&mut self, position: u64) -> bool {
        while self.targets.pop_front_if(|target| target.end <= position).is_some() {}
        self.targets.front().is_some_and(|target| target.start <= position)
    }

    /// Sends some leading `bytes` of `region` from where they lie, if there is room. They are at
    /// `position` in the stream.
    pub fn send_direct(&mut self, region: &Region, bytes: &[u8], position: u64) -> Option<Sent> {
        let (has_target, next) = (self.has_target(position), self.targets.front().copied());
        let up_to =
            |end: u64| bytes.len().min(usize::try_from(end - position).unwrap_or(usize::MAX));
        let source = |length| Source { region, bytes: &bytes[..length] };
        let (length, payload) = match next {
            Some(Advertisement { start, end, address, key }) if has_target => {
                let length = up_to(end).min(self.placed_bytes);
                if !(self.can_post() && self.outbox.is_open()) {
                    return None;
                }
                self.outbox.claim(0);
                let address = address.wrapping_add(position - start);
                (length, Payload::Placed(source(length), address, key))
            }
            _ => {
                let length = up_to(next.map_or(u64::MAX, |next| next.start)).min(self.room());
                if length == 0 {
                    return None;
                }
                let place = self.outbox.claim(length);
                (length, Payload::ToRing(source(length), place))
            }
        };
        self.post(payload, true);
        Some(Sent { number: self.posted, bytes: length })
    }

    /// Sends `advertisement` once there is room, ahead of any of the stream.
    pub fn advertise(&mut self, advertisement: Advertisement) {
        self.unsent.push_back(advertisement);
        self.send_advertisements();
    }

    /// Drops those that have not left, and whose bytes all lie before `position`.
    pub fn withdraw_advertisements(&mut self, position: u64) {
        while self.unsent.pop_front_if(|unsent| unsent.end <= position).is_some() {}
    }

    /// What is left of the oldest message.
    pub fn unread(&self) -> Option<UnreadMessage> {
        self.inbox.first()
    }

    /// As [`Inbox::extend`].
    pub fn extend(&self, first: Range<usize>) -> Range<usize> {
        self.inbox.extend(first)
    }

    /// The bytes of an [`UnreadMessage::InRing`].
    pub fn landed(&self, place: Range<usize>) -> &[u8] {
        self.rings.landed(place)
    }

    /// Drops the oldest `bytes`, and returns whether that finished a message.
    pub fn release(&mut self, bytes: usize) -> bool {
        let is_finished = self.inbox.release(bytes);
        if self.inbox.owes_much() {
            if self.can_post() { self.post(Payload::Nothing, false) } else { self.pump() }
        }
        is_finished
    }

    /// Takes in the completions that are waiting.
    pub fn pump(&mut self) {
        while self.fault.is_none() {
            match self.take_completions() {
                Ok(0) => break,
                Ok(_) => {}
                Err(cause) => self.fail(&cause),
            }
        }
        self.send_advertisements();
        if self.inbox.owes_much() && self.can_post() {
            self.post(Payload::Nothing, false);
        }
    }

    /// Whether the peer's device has all that was sent. If that is not yet known, it will be.
    pub fn is_delivered(&mut self) -> bool {
        if self.signalled < self.posted && self.can_post() {
            self.post(Payload::Nothing, true);
        }
        self.written == self.posted
    }

    /// Asks for an event, and then pumps. See [`QueuePair::request_event`].
    pub fn request_event(&mut self, writes_too: bool) {
        if let Some(event) = self.queue_pair.failure() {
            self.pump();
            self.fail(&io::Error::other(format!(
                "the device reports: {}",
                event.to_string_lossy()
            )));
        }
        if let Err(cause) = self.queue_pair.request_event(writes_too || !self.can_post()) {
            self.fail(&cause);
        }
        self.pump();
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        self.queue_pair.events()
    }

    pub fn clear_events(&mut self) {
        self.queue_pair.clear_events();
    }

    pub fn device(&self) -> &Arc<Device> {
        self.queue_pair.device()
    }

    pub fn is_inherited(&self) -> bool {
        self.queue_pair.is_inherited()
    }

    fn can_post(&self) -> bool {
        self.posted - self.written < SENDS && self.fault.is_none()
    }

    fn send_advertisements(&mut self) {
        while !self.unsent.is_empty() && self.room() >= Advertisement::BYTES {
            let words = self.unsent.pop_front().map(Advertisement::encode).unwrap_or_default();
            self.stage(
                Kind::Advertisement,
                [words.as_flattened()].into_iter(),
                Advertisement::BYTES,
            );
        }
    }

    fn stage<'a>(&mut self, kind: Kind, parts: impl Iterator<Item = &'a [u8]>, bytes: usize) {
        let place = self.outbox.claim(bytes);
        self.rings.stage(place..place + bytes, parts);
        self.post(Payload::Staged(kind, place..place + bytes), false);
    }

    fn post(&mut self, payload: Payload, signal: bool) {
        self.posted += 1;
        let signal = signal || self.posted - self.signalled >= SIGNAL_EVERY;
        if signal {
            self.signalled = self.posted;
        }
        let in_ring = |place: usize| (self.peer.ring.wrapping_add(place as u64), self.peer.key);
        let (kind, source, (remote_address, remote_key)) = match payload {
            Payload::Nothing => (Kind::Credit, None, in_ring(0)),
            Payload::Staged(kind, place) => {
                let (region, bytes) = (&self.rings.outgoing, self.rings.staged(place.clone()));
                (kind, Some(Source { region, bytes }), in_ring(place.start))
            }
            Payload::ToRing(source, place) => (Kind::InRing, Some(source), in_ring(place)),
            Payload::Placed(source, address, key) => (Kind::Placed, Some(source), (address, key)),
        };
        let bytes = source.map_or(0, |source| source.bytes.len());
        let write = Write {
            source,
            remote_address,
            remote_key,
            immediate: Label { kind, bytes, credit: self.inbox.give_credit() }.encode(),
            signal: signal.then_some(self.posted),
        };
        if let Err(cause) = self.queue_pair.post_write(write) {
            // A completion may hold the first cause, and messages that landed before it.
            while self
                .take_completions()
                .map_err(|first| self.fail(&first))
                .is_ok_and(|count| count > 0)
            {}
            self.fail(&cause);
        }
    }

    fn take_completions(&mut self) -> io::Result<usize> {
        let breach = |_| io::Error::other("the other end broke the rules of the ring");
        let (completions, mut landed) = (self.queue_pair.poll()?, 0);
        let count = completions.len();
        for completion in completions {
            match completion {
                Completion::Written(number) => {
                    self.written = number.clamp(self.written, self.posted)
                }
                Completion::Landed(immediate) => {
                    let label = Label::decode(immediate);
                    self.outbox.take_credit(label.credit).map_err(breach)?;
                    if label.kind != Kind::Credit {
                        let place = self.inbox.land(label.kind, label.bytes).map_err(breach)?;
                        if label.kind == Kind::Advertisement && self.targets.len() < TARGETS {
                            let target = Advertisement::decode(self.rings.landed(place));
                            self.targets.push_back(target.map_err(breach)?);
                        }
                    }
                    landed += 1;
                }
                Completion::Unanswered => {
                    return Err(io::Error::other("no answer; the far port may be down"));
                }
                Completion::Failed(why) => return Err(io::Error::other(why)),
            }
        }
        (0..landed).try_for_each(|_| self.queue_pair.post_receive())?;
        Ok(count)
    }

    #[cold]
    fn fail(&mut self, cause: &io::Error) {
        let [near, far] = &self.ports;
        self.fault.get_or_insert_with(|| match self.queue_pair.is_port_active() {
            true => format!("RDMA from {near} to {far} failed: {cause}"),
            false => format!("its own RDMA port {near} went down"),
        });
    }
}
