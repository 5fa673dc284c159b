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
//! Two further envelopes, the shuttles, pass from end to end in the same way, and a message takes
//! one if its sender has one. Ends that answer each other then need no ring.
//!
//! `tests/loom` compiles this file and `header` too, with models of what they take from `super`.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::slice;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use arrayvec::ArrayVec;
use halay_kernels::prefetch_to_write;

use super::Segment;
use super::header::{
    Contents, DEPTH, End, Envelope, HEADER_BYTES, Header, INLINE_BYTES, KEPT, SLOT_BYTES, SLOTS,
    Summary,
};
use crate::Interest;

/// The ring is written once in so many messages, or else a stamp there could grow so old that it
/// passed for a new one.
const REFRESH_PERIOD: u32 = 1 << 16;

/// One end of the protocol.
pub struct Mailbox {
    segment: Segment,
    posted: u32,
    /// How many of the posted messages are known to be read.
    acknowledged: u32,
    consumed: u32,
    /// Counts of the messages that went in a shuttle.
    shuttles_sent: u32,
    shuttles_read: u32,
    open: Option<Open>,
    /// Slots that this end may fill, the most recently read last.
    spare: ArrayVec<u16, KEPT>,
}

/// The message being read.
#[derive(Clone, Copy)]
struct Open {
    summary: Summary,
    is_in_shuttle: bool,
    read: usize,
}

impl Mailbox {
    pub fn new(segment: Segment) -> Self {
        Mailbox {
            segment,
            posted: 0,
            acknowledged: 0,
            consumed: 0,
            shuttles_sent: 0,
            shuttles_read: 0,
            open: None,
            spare: ArrayVec::new(),
        }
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
        self.seal(inline, slot, slot_bytes)
    }

    /// The next run of unread bytes, which is empty if there are none.
    #[inline]
    pub fn unread(&mut self) -> io::Result<&[u8]> {
        let Some(Open { summary, is_in_shuttle, read }) = self.open()? else { return Ok(&[]) };
        Ok(match read.checked_sub(summary.inline_bytes.into()) {
            None => &self.next_letter(is_in_shuttle).inline[read..summary.inline_bytes.into()],
            // SAFETY: `open` checked the slot and its length, and posting it made it ours.
            Some(read) => unsafe {
                &slice::from_raw_parts(self.slot(summary.slot), summary.slot_bytes as usize)[read..]
            },
        })
    }

    /// Marks `bytes` as read, and returns whether that gave the peer room.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> bool {
        let Some(Open { summary, read, .. }) = &mut self.open else { return false };
        *read += bytes;
        if *read < usize::from(summary.inline_bytes) + summary.slot_bytes as usize {
            return false;
        }
        let (slot, had_slot) = (summary.slot, summary.slot_bytes > 0);
        if had_slot {
            self.keep(slot);
        }
        self.close(had_slot)
    }

    /// The next run of unread bytes, if that is a whole slot and a message can be posted.
    #[inline]
    pub fn unread_slot(&mut self) -> io::Result<Option<&mut [u8]>> {
        let Some(Open { summary, read, .. }) = self.open()? else { return Ok(None) };
        let is_whole = read == summary.inline_bytes.into() && summary.slot_bytes > 0;
        // SAFETY: as in `unread`.
        Ok((is_whole && self.has_room()).then(|| unsafe {
            slice::from_raw_parts_mut(self.slot(summary.slot), summary.slot_bytes as usize)
        }))
    }

    /// Marks what [`unread_slot`](Self::unread_slot) gave as read, and posts its first `bytes`.
    #[inline]
    pub fn post_unread_slot(&mut self, bytes: usize) {
        let Some(Open { summary, .. }) = self.open else { return };
        assert!((1..=summary.slot_bytes as usize).contains(&bytes) && self.has_room());
        self.close(true);
        self.seal(&[], summary.slot, bytes);
    }

    /// Asks the peer for a wake-up, and returns false if `interest` is met already.
    ///
    /// This end stores its flag and then looks for work; the peer publishes work and then looks at
    /// the flag. All four accesses are sequentially consistent, so at least one sees the other.
    pub fn announce_sleep(&mut self, interest: Interest) -> bool {
        self.mine().asleep_for.0.store(bits(interest), SeqCst);
        !(interest.bytes && self.find_mail().is_some() || interest.room && self.has_room())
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

    /// Posts a message, for which there must be room, and returns its length.
    #[inline]
    fn seal(&mut self, inline: &[IoSlice<'_>], slot: u16, slot_bytes: usize) -> usize {
        let holds_shuttle = self.shuttles_sent != self.shuttles_read.wrapping_add(1);
        let by_shuttle = holds_shuttle && self.posted % REFRESH_PERIOD < REFRESH_PERIOD - DEPTH;
        let side = self.segment.side();
        let envelope = match by_shuttle {
            true => self.shuttle(side, self.shuttles_sent),
            false => &self.mine().envelopes[(self.posted % DEPTH) as usize],
        };
        // SAFETY: the peer has finished with this envelope's last message, since there is room or the
        // shuttle came from it. It reads no further than the stamp until that changes.
        let letter = unsafe { &mut *envelope.letter.get() };
        let inline_bytes = gather(&mut letter.inline, inline);
        letter.summary = Summary {
            consumed: self.consumed,
            slot_bytes: slot_bytes as u32,
            slot,
            inline_bytes: inline_bytes as u16,
        };
        envelope.stamp.store(stamp(self.posted, side), SeqCst);
        self.posted = self.posted.wrapping_add(1);
        self.shuttles_sent = self.shuttles_sent.wrapping_add(by_shuttle.into());
        inline_bytes + slot_bytes
    }

    /// If the next message has come, whether it is in a shuttle.
    #[inline]
    fn find_mail(&self) -> Option<bool> {
        let awaited = stamp(self.consumed, 1 - self.segment.side());
        let holds_both = self.shuttles_read == self.shuttles_sent.wrapping_add(1);
        let has_come = |shuttle| self.next_envelope(shuttle).stamp.load(SeqCst) == awaited;
        if !holds_both && has_come(true) { Some(true) } else { has_come(false).then_some(false) }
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

    /// The message being read, or else the next if it has come.
    #[inline]
    fn open(&mut self) -> io::Result<Option<Open>> {
        if self.open.is_some() {
            return Ok(self.open);
        }
        let Some(is_in_shuttle) = self.find_mail() else { return Ok(None) };
        let summary = self.next_letter(is_in_shuttle).summary;
        if usize::from(summary.slot) >= SLOTS
            || summary.slot_bytes as usize > SLOT_BYTES
            || usize::from(summary.inline_bytes) > INLINE_BYTES
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is corrupt"));
        }
        // This end is the next to write there.
        if summary.slot_bytes > 0 {
            prefetch_to_write(self.slot(summary.slot), summary.slot_bytes as usize);
        }
        self.acknowledge(summary.consumed);
        self.open = Some(Open { summary, is_in_shuttle, read: 0 });
        Ok(self.open)
    }

    /// Ends the open message, and returns whether that gave the peer room.
    #[inline]
    fn close(&mut self, had_slot: bool) -> bool {
        let was_in_shuttle = self.open.take().is_some_and(|open| open.is_in_shuttle);
        self.shuttles_read = self.shuttles_read.wrapping_add(was_in_shuttle.into());
        self.consumed = self.consumed.wrapping_add(1);
        // Publishing costs a fence, so small messages share one. A writer with no room has a whole
        // ring unacknowledged, so reading on always reaches the next.
        let publish = had_slot || self.consumed.is_multiple_of(DEPTH / 2);
        if publish {
            self.mine().consumed.0.store(self.consumed, SeqCst);
        }
        publish
    }

    /// Only for use once `find_mail` has found it.
    #[inline]
    fn next_letter(&self, is_in_shuttle: bool) -> &Contents {
        // SAFETY: the stamp showed that the letter is written, and the peer leaves it alone until
        // `consumed` passes it, or the shuttle comes back.
        unsafe { &*self.next_envelope(is_in_shuttle).letter.get() }
    }

    #[inline]
    fn next_envelope(&self, is_shuttle: bool) -> &Envelope {
        match is_shuttle {
            true => self.shuttle(1 - self.segment.side(), self.shuttles_read),
            false => &self.theirs().envelopes[(self.consumed % DEPTH) as usize],
        }
    }

    /// The one that `side` takes after it has sent so many.
    #[inline]
    fn shuttle(&self, side: usize, sent: u32) -> &Envelope {
        &self.header().shuttles[(side ^ sent as usize) % 2].0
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

/// That of the message which `side` posts after so many.
#[inline]
fn stamp(posted: u32, side: usize) -> u32 {
    posted.wrapping_add(1) << 1 | side as u32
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
