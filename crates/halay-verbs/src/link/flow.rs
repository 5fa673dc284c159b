//! The arithmetic of one direction of a rail: where each message lies, and when its room is free.
//!
//! Messages lie end to end in a ring, each on a cache line, and none wraps. Both ends work out the
//! same places from the lengths alone. A *credit* is the count of messages that the receiver has
//! finished with; it rides on every write the other way, and has a write of its own once a quarter
//! of the room is at stake. So a sender whose messages were all read has room for more.
//!
//! A message that is *placed* goes to memory that the receiver has advertised. It counts against the
//! window, but takes no room.

use std::collections::VecDeque;
use std::ops::Range;

/// The most messages that may lack a credit.
pub const WINDOW: usize = 32;
const LINE_BYTES: usize = 64;

/// What a write carries as its immediate value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub kind: Kind,
    /// Below 2^22.
    pub bytes: usize,
    pub credit: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No message, and only the credit.
    Credit,
    /// Bytes of the stream, in the ring.
    InRing,
    /// Bytes of the stream, where they were advertised.
    Placed,
    /// An [`Advertisement`], in the ring.
    Advertisement,
}

/// Where the receiver wants the bytes of the stream from `start` to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advertisement {
    pub start: u64,
    pub end: u64,
    pub address: u64,
    pub key: u32,
}

/// What is left of a message of the stream.
#[derive(Debug, PartialEq, Eq)]
pub enum UnreadMessage {
    InRing(Range<usize>),
    Placed(usize),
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
    unread: VecDeque<(Kind, Range<usize>)>,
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
        (self.bytes as u32) << 10 | (self.kind as u32) << 8 | u32::from(self.credit)
    }

    pub fn decode(immediate: u32) -> Self {
        let kinds = [Kind::Credit, Kind::InRing, Kind::Placed, Kind::Advertisement];
        let rest = immediate as usize >> 8;
        Label { kind: kinds[rest & 3], bytes: rest >> 2, credit: immediate as u8 }
    }
}

impl Advertisement {
    pub const BYTES: usize = 32;

    pub fn encode(self) -> [[u8; 8]; 4] {
        [self.start, self.end, self.address, self.key.into()].map(u64::to_le_bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ProtocolViolation> {
        let words = <[[u8; 8]; 4]>::try_from(bytes.as_chunks().0).map_err(|_| ProtocolViolation)?;
        let [start, end, address, key] = words.map(u64::from_le_bytes);
        Ok(Advertisement { start, end, address, key: key as u32 })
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

    /// Whether the window has a place for one more message.
    pub fn is_open(&self) -> bool {
        self.uncredited.len() < WINDOW
    }

    /// The longest message that could go to the ring now. It is a multiple of a cache line.
    pub fn room(&self) -> usize {
        if self.is_open() { self.free_bytes.min(self.ring_bytes - self.position) } else { 0 }
    }

    /// Takes up to [`room`](Self::room) bytes for a message, and returns their place.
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

    /// Notes that a message has landed, and returns what it takes of the ring. An advertisement must
    /// be read from there before the next credit.
    pub fn land(&mut self, kind: Kind, bytes: usize) -> Result<Range<usize>, ProtocolViolation> {
        let in_ring = if kind == Kind::Placed { 0 } else { bytes };
        let (place, taken) = (self.position, footprint(in_ring));
        if bytes == 0
            || place.max(self.held_bytes) + taken > self.ring_bytes
            || self.unread.len() + self.owed.0 == WINDOW
        {
            return Err(ProtocolViolation);
        }
        self.position = (place + taken) % self.ring_bytes;
        self.held_bytes += taken;
        self.unread.push_back((kind, place..place + bytes));
        self.pass_advertisements();
        Ok(place..place + in_ring)
    }

    /// What is left of the oldest message of the stream.
    pub fn first(&self) -> Option<UnreadMessage> {
        let (kind, place) = self.unread.front()?;
        let left = place.start + self.read_of_first..place.end;
        Some(if *kind == Kind::Placed {
            UnreadMessage::Placed(left.len())
        } else {
            UnreadMessage::InRing(left)
        })
    }

    /// Adds to what is left of the `first` message those that lie right behind it, up to a quarter
    /// of the ring. A reader that falls behind then has enough at once to share among its cores.
    pub fn extend(&self, first: Range<usize>) -> Range<usize> {
        let (mut end, most) = (first.end, first.start + self.ring_bytes / 4);
        for (kind, place) in self.unread.iter().skip(1) {
            if *kind != Kind::InRing || place.start != end || end >= most {
                break;
            }
            end = place.end;
        }
        first.start..end
    }

    /// Drops the oldest `bytes`, and returns whether that finished a message.
    pub fn release(&mut self, mut bytes: usize) -> bool {
        let mut has_finished = false;
        while let Some((_, place)) = self.unread.front() {
            let Some(rest) = bytes.checked_sub(place.len() - self.read_of_first) else {
                self.read_of_first += bytes;
                break;
            };
            (bytes, has_finished) = (rest, true);
            self.finish_first();
            self.pass_advertisements();
        }
        has_finished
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

    fn pass_advertisements(&mut self) {
        while let Some((Kind::Advertisement, _)) = self.unread.front() {
            self.finish_first();
        }
    }

    fn finish_first(&mut self) {
        let Some((kind, place)) = self.unread.pop_front() else { return };
        let room = if kind == Kind::Placed { 0 } else { footprint(place.len()) };
        (self.owed, self.read_of_first) = ((self.owed.0 + 1, self.owed.1 + room), 0);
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
                let mut land = |kind, bytes| {
                    let label = Label::decode(Label { kind, bytes, credit: 9 }.encode());
                    inbox.land(label.kind, label.bytes).unwrap()
                };
                match random.u8(0..7) {
                    0 | 1 if outbox.room() > 0 => {
                        let most = random.choice([1, 100, ring_bytes]).unwrap();
                        let bytes = random.usize(1..=most.min(outbox.room()));
                        let place = outbox.claim(bytes);
                        ring[place..][..bytes].fill_with(|| (sent += 1, sent).1);
                        assert_eq!(land(Kind::InRing, bytes), place..place + bytes);
                    }
                    2 if outbox.room() > 0 && random.bool() => {
                        let place = outbox.claim(Advertisement::BYTES);
                        ring[place..][..Advertisement::BYTES].fill(0);
                        assert_eq!(land(Kind::Advertisement, Advertisement::BYTES).start, place);
                    }
                    2 if outbox.is_open() => {
                        outbox.claim(0);
                        sent += 3000;
                        assert!(land(Kind::Placed, 3000).is_empty());
                    }
                    3..=5 => {
                        let most = random.usize(1..2000);
                        let bytes = match inbox.first() {
                            Some(UnreadMessage::InRing(place)) => {
                                let place = inbox.extend(place);
                                let lent = &ring[place.start..][..place.len().min(most)];
                                assert!(
                                    lent.iter().copied().eq(read + 1..=read + lent.len() as u32)
                                );
                                lent.len()
                            }
                            Some(UnreadMessage::Placed(bytes)) => bytes.min(most),
                            None => 0,
                        };
                        read += bytes as u32;
                        inbox.release(bytes);
                    }
                    _ => credits
                        .pop_front()
                        .into_iter()
                        .for_each(|credit| outbox.take_credit(credit).unwrap()),
                }
                if inbox.owes_much() || random.u8(..) < 5 {
                    credits.push_back(inbox.give_credit());
                }
                assert!(outbox.room() > 0 || read < sent || !credits.is_empty(), "seed {seed}");
            }
            assert!(read > 1000, "seed {seed}");
        }
    }

    #[test]
    fn messages_that_wait_side_by_side_are_lent_as_one() {
        let mut inbox = Inbox::new(4096);
        for bytes in [16, 512, 512, 512, 100, 64] {
            inbox.land(Kind::InRing, bytes).unwrap();
        }
        let runs = std::iter::from_fn(|| {
            let UnreadMessage::InRing(first) = inbox.first()? else { return None };
            Some(inbox.extend(first).len()).inspect(|&bytes| _ = inbox.release(bytes))
        });
        assert_eq!(Vec::from_iter(runs), [16, 1024, 612, 64]);
    }

    #[test]
    fn a_peer_that_breaks_the_rules_is_caught() {
        assert_eq!(Outbox::new(256).take_credit(1), Err(ProtocolViolation));
        assert_eq!(Inbox::new(256).land(Kind::InRing, 257), Err(ProtocolViolation));
        assert_eq!(Inbox::new(256).land(Kind::Placed, 0), Err(ProtocolViolation));
        assert_eq!(Advertisement::decode(&[0; 31]), Err(ProtocolViolation));
        let mut full = Inbox::new(256);
        let landed = [256, 1].map(|bytes| full.land(Kind::InRing, bytes));
        assert_eq!(landed, [Ok(0..256), Err(ProtocolViolation)]);
        let mut crowded = Inbox::new(1 << 20);
        assert_eq!((0..=WINDOW).filter(|_| crowded.land(Kind::Placed, 1).is_ok()).count(), WINDOW);
    }
}
