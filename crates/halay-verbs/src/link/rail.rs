//! One queue pair of a link, with its rings: an ordered stream of messages in each direction.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::flow::{Inbox, Label, Outbox, WINDOW};
use super::rings::Rings;
use crate::choice::{Endpoint, Gid, Options, Route};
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
    /// The place of its device among the rank's.
    pub device: usize,
    own: Address,
    peer: Address,
    outbox: Outbox,
    inbox: Inbox,
    message_bytes: usize,
    /// Writes are numbered from 1.
    posted: u64,
    signalled: u64,
    pub written: u64,
    /// The names of its ports, this end's first.
    ports: [String; 2],
    /// Why nothing more will come or go.
    pub fault: Option<String>,
}

impl Rail {
    /// One that is ready for the peer's address. `lease` covers two rings of `ring_bytes`.
    pub fn new(
        (place, device): (usize, &Arc<Device>),
        port: u8,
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
            device: place,
            own,
            peer: Address::default(),
            outbox: Outbox::new(ring_bytes),
            inbox: Inbox::new(ring_bytes),
            message_bytes: 0,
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
        // Eight to a ring keep the copy, the wire and the reduction busy at once.
        self.message_bytes =
            (ring_bytes / 8).max(LEAST_MESSAGE_BYTES).min(port_limit).min(far_limit);
        (self.peer, self.ports) = (peer, ends.map(|(end, _)| end.name.clone()));
        let sequences = (self.own.first_sequence, peer.first_sequence);
        self.queue_pair.connect(&Route::between(ends), peer.queue_pair, sequences, options)
    }

    /// The longest message that could go now.
    pub fn room(&self) -> usize {
        if self.can_post() { self.outbox.room().min(self.message_bytes) } else { 0 }
    }

    /// Sends the first `bytes` of `parts`, which fit the [`room`](Self::room), by way of the ring.
    pub fn send_copy(&mut self, parts: &[IoSlice<'_>], bytes: usize) {
        let place = self.outbox.claim(bytes);
        self.rings.stage(place..place + bytes, parts);
        self.post(None, place, bytes, false);
    }

    /// Sends `bytes` of `region` from where they lie, and returns the number of the write.
    pub fn send_direct(&mut self, region: &Region, offset: usize, bytes: usize) -> u64 {
        let place = self.outbox.claim(bytes);
        self.post(Some((region, offset)), place, bytes, true);
        self.posted
    }

    /// What is left of the oldest message.
    pub fn unread(&self) -> &[u8] {
        self.rings.landed(self.inbox.first())
    }

    /// Drops some `bytes` of the oldest message, and returns whether that finished it.
    pub fn release(&mut self, bytes: usize) -> bool {
        let is_finished = self.inbox.release(bytes);
        if self.inbox.owes_much() {
            if self.can_post() { self.post(None, 0, 0, false) } else { self.pump() }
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
        if self.inbox.owes_much() && self.can_post() {
            self.post(None, 0, 0, false);
        }
    }

    /// Whether the peer's device has all that was sent. If that is not yet known, it will be.
    pub fn is_delivered(&mut self) -> bool {
        if self.signalled < self.posted && self.can_post() {
            self.post(None, 0, 0, true);
        }
        self.written == self.posted
    }

    /// Asks for an event, and then pumps. See [`QueuePair::request_event`].
    pub fn request_event(&mut self, writes_too: bool) {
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

    pub fn is_inherited(&self) -> bool {
        self.queue_pair.is_inherited()
    }

    fn can_post(&self) -> bool {
        self.posted - self.written < SENDS && self.fault.is_none()
    }

    fn post(&mut self, direct: Option<(&Region, usize)>, place: usize, bytes: usize, signal: bool) {
        self.posted += 1;
        let signal = signal || self.posted - self.signalled >= SIGNAL_EVERY;
        if signal {
            self.signalled = self.posted;
        }
        let (region, offset) = direct.unwrap_or((&self.rings.outgoing, place));
        let write = Write {
            source: (bytes > 0).then_some(Source { region, offset, bytes: bytes as u32 }),
            remote_address: self.peer.ring.wrapping_add(place as u64),
            remote_key: self.peer.key,
            immediate: Label { bytes, credit: self.inbox.give_credit() }.encode(),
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
                    if label.bytes > 0 {
                        self.inbox.land(label.bytes).map_err(breach)?;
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
