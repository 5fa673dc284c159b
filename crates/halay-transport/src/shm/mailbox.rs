//! The protocol within a segment.
//!
//! Each direction has a ring of envelopes, one cache line each. A small message lies in its
//! envelope, so one cache miss brings both the news and the data. A larger one lies in a slot that
//! the envelope names.
//!
//! Slots belong to neither direction: whoever reads one keeps it for its next send. Reading has
//! just pulled those lines into the reader's cache, so refilling them costs no second trip between
//! cores. An end that receives more than it sends puts its surplus in a common pool.
//!
//! `tests/loom` compiles this file too, and gives it models of what it takes from `super`.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::slice;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use arrayvec::ArrayVec;

use super::{AtomicU32, Segment, UnsafeCell};
use crate::Interest;

const SLOT_BYTES: usize = 64 << 10;
const INLINE_BYTES: usize = 48;
/// Unread messages in one direction.
const DEPTH: u32 = 8;
/// Spare slots above which an end returns them to the pool.
const KEPT: usize = 4;
const HEADER_BYTES: usize = 4096;
pub const SEGMENT_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

// Both ends can fill their rings and hold their spares at once, so the pool never runs dry. It
// hands out its lowest slot, so the pages of the high ones are rarely touched.
const SLOTS: usize = 2 * (DEPTH as usize + KEPT);
const _: () = assert!(SLOTS <= u32::BITS as usize);
const _: () = assert!(size_of::<Header>() <= HEADER_BYTES && size_of::<Envelope>() == 64);

/// The start of a segment. Zeros are its initial state.
#[repr(C)]
struct Header {
    ends: [End; 2],
    /// One bit for each slot that is in use or is some end's spare. The rest are the pool.
    taken: Line,
}

/// What one end publishes.
#[repr(C)]
struct End {
    envelopes: [Envelope; DEPTH as usize],
    /// How many messages this end has read to their last byte, or up to three fewer.
    consumed: Line,
    /// What this end is asleep for, as `bits` has it; 0 while it is awake.
    asleep_for: Line,
}

/// Processors fetch lines in pairs, so unrelated words keep 128 bytes apart.
#[repr(C, align(128))]
struct Line(AtomicU32);

#[repr(C, align(64))]
struct Envelope {
    /// The message's number, from 1. Storing it passes the letter and its slot to the reader.
    stamp: AtomicU32,
    letter: UnsafeCell<Letter>,
}

#[repr(C)]
struct Letter {
    summary: Summary,
    inline: [u8; INLINE_BYTES],
}

/// A message is its inline bytes, followed by its slot's.
#[repr(C)]
#[derive(Clone, Copy)]
struct Summary {
    /// A copy of the sender's `consumed`, which saves the reader a cache miss.
    consumed: u32,
    slot_bytes: u32,
    slot: u16,
    inline_bytes: u16,
}

/// One end of the protocol.
pub struct Mailbox {
    segment: Segment,
    posted: u32,
    /// How many of the posted messages are known to be read.
    acknowledged: u32,
    consumed: u32,
    /// The message being read, and how far.
    open: Option<(Summary, usize)>,
    /// Slots that this end may fill, the most recently read last.
    spare: ArrayVec<u16, KEPT>,
}

impl Mailbox {
    pub fn new(segment: Segment) -> Self {
        let spare = ArrayVec::new();
        Mailbox { segment, posted: 0, acknowledged: 0, consumed: 0, open: None, spare }
    }

    /// Sends one message made of the leading bytes of `parts`, and returns its length.
    #[inline]
    pub fn post(&mut self, parts: &[IoSlice<'_>]) -> usize {
        if !self.has_room() {
            return 0;
        }
        // Only whole parts go inline, which keeps the rest aligned in its slot.
        let mut inline_bytes = 0;
        let fits = |part: &&IoSlice| {
            let fits = inline_bytes + part.len() <= INLINE_BYTES;
            inline_bytes += if fits { part.len() } else { 0 };
            fits
        };
        let (inline, bulk) = parts.split_at(parts.iter().take_while(fits).count());
        let (mut slot, mut slot_bytes) = (0, 0);
        if !bulk.is_empty() {
            let Some(spare) = self.spare.pop().or_else(|| self.draw_from_pool()) else { return 0 };
            // SAFETY: a spare slot is in bounds, and the peer does not touch it until it is posted.
            let room = unsafe { slice::from_raw_parts_mut(self.slot(spare), SLOT_BYTES) };
            (slot, slot_bytes) = (spare, gather(room, bulk));
        } else if inline_bytes == 0 {
            return 0;
        }

        let envelope = &self.mine().envelopes[(self.posted % DEPTH) as usize];
        // SAFETY: `has_room` saw that the peer has finished with this envelope's last message, and
        // it reads no further than the stamp until that changes.
        let letter = unsafe { &mut *envelope.letter.get() };
        gather(&mut letter.inline, inline);
        letter.summary = Summary {
            consumed: self.consumed,
            slot_bytes: slot_bytes as u32,
            slot,
            inline_bytes: inline_bytes as u16,
        };
        envelope.stamp.store(self.posted.wrapping_add(1), SeqCst);
        self.posted = self.posted.wrapping_add(1);
        inline_bytes + slot_bytes
    }

    /// The next run of unread bytes, which is empty if there are none.
    #[inline]
    pub fn unread(&mut self) -> io::Result<&[u8]> {
        let (summary, read) = match self.open {
            Some(open) => open,
            None if self.has_mail() => (self.open_next()?, 0),
            None => return Ok(&[]),
        };
        Ok(match read.checked_sub(summary.inline_bytes.into()) {
            None => &self.next_letter().inline[read..summary.inline_bytes.into()],
            // SAFETY: `open_next` checked the slot and its length, and posting it made it ours.
            Some(read) => unsafe {
                &slice::from_raw_parts(self.slot(summary.slot), summary.slot_bytes as usize)[read..]
            },
        })
    }

    /// Marks `bytes` as read, and returns whether that gave the peer room.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> bool {
        let Some((summary, read)) = &mut self.open else { return false };
        *read += bytes;
        if *read < usize::from(summary.inline_bytes) + summary.slot_bytes as usize {
            return false;
        }
        let (slot, had_slot) = (summary.slot, summary.slot_bytes > 0);
        self.open = None;
        if had_slot {
            self.keep(slot);
        }
        self.consumed = self.consumed.wrapping_add(1);
        // Publishing costs a fence, so small messages share one. A writer with no room has a whole
        // ring unacknowledged, so reading on always reaches the next.
        let publish = had_slot || self.consumed.is_multiple_of(DEPTH / 2);
        if publish {
            self.mine().consumed.0.store(self.consumed, SeqCst);
        }
        publish
    }

    /// Asks the peer for a wake-up, and returns false if `interest` is met already.
    ///
    /// This end stores its flag and then looks for work; the peer publishes work and then looks at
    /// the flag. All four accesses are sequentially consistent, so at least one sees the other.
    pub fn announce_sleep(&mut self, interest: Interest) -> bool {
        self.mine().asleep_for.0.store(bits(interest), SeqCst);
        !(interest.bytes && self.has_mail() || interest.room && self.has_room())
    }

    pub fn announce_awake(&self) {
        self.mine().asleep_for.0.store(0, Relaxed);
    }

    /// Whether the peer sleeps for what it has just `gained`, in which case the caller must wake it.
    #[inline]
    pub fn claim_sleeper(&self, gained: Interest) -> bool {
        let flag = &self.theirs().asleep_for.0;
        flag.load(SeqCst) & bits(gained) != 0 && flag.swap(0, SeqCst) != 0
    }

    #[inline]
    fn has_mail(&self) -> bool {
        let envelope = &self.theirs().envelopes[(self.consumed % DEPTH) as usize];
        envelope.stamp.load(SeqCst) == self.consumed.wrapping_add(1)
    }

    /// Whether an envelope is free. The peer's count is read only when need be.
    #[inline]
    fn has_room(&mut self) -> bool {
        if self.posted.wrapping_sub(self.acknowledged) >= DEPTH {
            self.acknowledge(self.theirs().consumed.0.load(SeqCst));
        }
        self.posted.wrapping_sub(self.acknowledged) < DEPTH
    }

    /// The peer's count comes by two ways, so `consumed` may be older than what is known.
    #[inline]
    fn acknowledge(&mut self, consumed: u32) {
        if self.posted.wrapping_sub(consumed) < self.posted.wrapping_sub(self.acknowledged) {
            self.acknowledged = consumed;
        }
    }

    fn draw_from_pool(&self) -> Option<u16> {
        let lowest_free = |taken: u32| taken.trailing_ones() as usize;
        let take = |taken| (lowest_free(taken) < SLOTS).then(|| taken | 1 << lowest_free(taken));
        let before = self.header().taken.0.fetch_update(SeqCst, SeqCst, take).ok()?;
        Some(lowest_free(before) as u16)
    }

    #[inline]
    fn keep(&mut self, slot: u16) {
        if self.spare.len() == KEPT {
            let coldest = self.spare.remove(0);
            self.header().taken.0.fetch_and(!(1 << coldest), SeqCst);
        }
        self.spare.push(slot);
    }

    #[inline]
    fn open_next(&mut self) -> io::Result<Summary> {
        let summary = self.next_letter().summary;
        if usize::from(summary.slot) >= SLOTS
            || summary.slot_bytes as usize > SLOT_BYTES
            || usize::from(summary.inline_bytes) > INLINE_BYTES
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is corrupt"));
        }
        self.acknowledge(summary.consumed);
        self.open = Some((summary, 0));
        Ok(summary)
    }

    /// Only for use once `has_mail` has returned true.
    #[inline]
    fn next_letter(&self) -> &Letter {
        // SAFETY: the stamp showed that the letter is written, and the peer leaves it alone until
        // `consumed` passes it.
        unsafe { &*self.theirs().envelopes[(self.consumed % DEPTH) as usize].letter.get() }
    }

    #[inline]
    fn mine(&self) -> &End {
        &self.header().ends[self.segment.side()]
    }

    #[inline]
    fn theirs(&self) -> &End {
        &self.header().ends[1 - self.segment.side()]
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the header fits the segment's first page, any bytes are valid for it, and all of
        // it is atomics or cells.
        unsafe { &*self.segment.at(0).cast() }
    }

    #[inline]
    fn slot(&self, slot: u16) -> *mut u8 {
        self.segment.at(HEADER_BYTES + usize::from(slot) * SLOT_BYTES)
    }
}

#[inline]
fn bits(interest: Interest) -> u32 {
    u32::from(interest.bytes) | u32::from(interest.room) << 1
}

/// Copies as much of `parts` as fits, and returns how much that was.
#[inline]
fn gather(room: &mut [u8], parts: &[IoSlice<'_>]) -> usize {
    let mut filled = 0;
    for part in parts {
        let bytes = part.len().min(room.len() - filled);
        room[filled..][..bytes].copy_from_slice(&part[..bytes]);
        filled += bytes;
        if filled == room.len() {
            break;
        }
    }
    filled
}
