//! The arithmetic of one direction of a rail: where each message lies, and when its room is free.
//!
//! Messages lie end to end in a ring, each on a cache line, and none wraps. Both ends work out the
//! same places from the lengths alone. A *credit* is the count of messages that the receiver has
//! finished with; it rides on every write the other way, and has a write of its own once a quarter
//! of the room is at stake. So a sender whose messages were all read has room for more.

use std::collections::VecDeque;
use std::ops::Range;

/// The most messages that may lack a credit.
pub const WINDOW: usize = 32;
const LINE_BYTES: usize = 64;

/// What a write carries as its immediate value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Below 2^24. A write of none is no message, and only brings a credit.
    pub bytes: usize,
    pub credit: u8,
}

/// The sender's view of the peer's ring.
pub struct Outbox {
    ring_bytes: usize,
    position: usize,
    free_bytes: usize,
    /// The room that each message without a credit takes.
    uncredited: VecDeque<usize>,
    credit: u8,
}

/// The receiver's view of its own.
pub struct Inbox {
    ring_bytes: usize,
    /// Where the next message will land.
    position: usize,
    unread: VecDeque<Range<usize>>,
    credit: u8,
    /// The messages, and their room, that were read since the last credit went out.
    owed: (usize, usize),
    /// The room of all messages that lack a credit.
    held_bytes: usize,
    read_of_first: usize,
}

/// The peer did what the rules bar.
#[derive(Debug, PartialEq, Eq)]
pub struct ProtocolViolation;

impl Label {
    pub fn encode(self) -> u32 {
        (self.bytes as u32) << 8 | u32::from(self.credit)
    }

    pub fn decode(immediate: u32) -> Self {
        Label { bytes: immediate as usize >> 8, credit: immediate as u8 }
    }
}

impl Outbox {
    /// `ring_bytes` is a multiple of a cache line.
    pub fn new(ring_bytes: usize) -> Self {
        Outbox {
            ring_bytes,
            position: 0,
            free_bytes: ring_bytes,
            uncredited: VecDeque::with_capacity(WINDOW),
            credit: 0,
        }
    }

    /// The longest message that could go now.
    pub fn room(&self) -> usize {
        if self.uncredited.len() == WINDOW {
            0
        } else {
            self.free_bytes.min(self.ring_bytes - self.position)
        }
    }

    /// Takes room for a message of 1 to [`room`](Self::room) bytes, and returns its place.
    pub fn claim(&mut self, bytes: usize) -> usize {
        let (place, taken) = (self.position, footprint(bytes));
        self.position = (place + taken) % self.ring_bytes;
        self.free_bytes -= taken;
        self.uncredited.push_back(taken);
        place
    }

    pub fn take_credit(&mut self, credit: u8) -> Result<(), ProtocolViolation> {
        for _ in 0..credit.wrapping_sub(self.credit) {
            self.free_bytes += self.uncredited.pop_front().ok_or(ProtocolViolation)?;
        }
        self.credit = credit;
        Ok(())
    }
}

impl Inbox {
    pub fn new(ring_bytes: usize) -> Self {
        Inbox {
            ring_bytes,
            position: 0,
            unread: VecDeque::with_capacity(WINDOW),
            credit: 0,
            owed: (0, 0),
            held_bytes: 0,
            read_of_first: 0,
        }
    }

    /// Notes that a message of `bytes` has landed.
    pub fn land(&mut self, bytes: usize) -> Result<(), ProtocolViolation> {
        let (place, taken) = (self.position, footprint(bytes));
        if place.max(self.held_bytes) + taken > self.ring_bytes
            || self.unread.len() + self.owed.0 == WINDOW
        {
            return Err(ProtocolViolation);
        }
        self.position = (place + taken) % self.ring_bytes;
        self.held_bytes += taken;
        self.unread.push_back(place..place + bytes);
        Ok(())
    }

    /// What is left of the oldest message. It lies within the ring.
    pub fn first(&self) -> Range<usize> {
        self.unread.front().map_or(0..0, |message| message.start + self.read_of_first..message.end)
    }

    /// Drops some `bytes` of the oldest message, and returns whether that finished it.
    pub fn release(&mut self, bytes: usize) -> bool {
        let Some(length) = self.unread.front().map(Range::len) else { return false };
        self.read_of_first += bytes;
        let is_finished = self.read_of_first >= length;
        if is_finished {
            self.unread.pop_front();
            self.read_of_first = 0;
            self.owed = (self.owed.0 + 1, self.owed.1 + footprint(length));
        }
        is_finished
    }

    /// Whether a credit is worth a write of its own.
    pub fn owes_much(&self) -> bool {
        self.owed.0 >= WINDOW / 4 || self.owed.1 >= self.ring_bytes / 4
    }

    /// The credit for a write that is about to go.
    pub fn give_credit(&mut self) -> u8 {
        let (messages, bytes) = std::mem::take(&mut self.owed);
        self.held_bytes -= bytes;
        self.credit = self.credit.wrapping_add(messages as u8);
        self.credit
    }
}

fn footprint(bytes: usize) -> usize {
    bytes.next_multiple_of(LINE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_overwrites_an_unread_one_and_the_sender_never_starves() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let ring_bytes = 1 << random.usize(8..14);
            let (mut outbox, mut inbox) = (Outbox::new(ring_bytes), Inbox::new(ring_bytes));
            let (mut ring, mut sent, mut read) = (vec![0u32; ring_bytes], 0, 0);
            let mut credits = VecDeque::new();
            for _ in 0..3000 {
                match random.u8(0..3) {
                    0 if outbox.room() > 0 => {
                        let most = random.choice([1, 100, ring_bytes]).unwrap();
                        let bytes = random.usize(1..=most.min(outbox.room()));
                        let place = outbox.claim(bytes);
                        ring[place..][..bytes].fill_with(|| (sent += 1, sent).1);
                        inbox
                            .land(Label::decode(Label { bytes, credit: 9 }.encode()).bytes)
                            .unwrap();
                    }
                    1 => {
                        let lent = &ring[inbox.first()];
                        let bytes = lent.len().min(random.usize(1..2000));
                        lent[..bytes]
                            .iter()
                            .for_each(|&word| assert_eq!(word, (read += 1, read).1, "seed {seed}"));
                        if inbox.release(bytes) && (inbox.owes_much() || random.u8(..) < 20) {
                            credits.push_back(inbox.give_credit());
                        }
                    }
                    _ => credits
                        .pop_front()
                        .into_iter()
                        .for_each(|credit| outbox.take_credit(credit).unwrap()),
                }
                assert!(outbox.room() > 0 || read < sent || !credits.is_empty(), "seed {seed}");
            }
            assert!(read > 1000, "seed {seed}");
        }
    }

    #[test]
    fn a_peer_that_breaks_the_rules_is_caught() {
        assert_eq!(Outbox::new(256).take_credit(1), Err(ProtocolViolation));
        assert_eq!(Inbox::new(256).land(257), Err(ProtocolViolation));
        let mut full = Inbox::new(256);
        assert_eq!([full.land(256), full.land(1)], [Ok(()), Err(ProtocolViolation)]);
        let mut crowded = Inbox::new(1 << 20);
        assert_eq!((0..=WINDOW).filter(|_| crowded.land(1).is_ok()).count(), WINDOW);
    }
}
