//! How a segment is laid out: a header of envelopes and counters, and then the slots.

use super::{AtomicU32, UnsafeCell};

pub const SLOT_BYTES: usize = 64 << 10;
pub const INLINE_BYTES: usize = 48;
/// Unread messages in one direction.
pub const DEPTH: u32 = 8;
/// Spare slots above which an end returns them to the pool.
pub const KEPT: usize = 4;
pub const HEADER_BYTES: usize = 4096;
pub const SEGMENT_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

// Both ends can fill their rings and hold their spares at once, so the pool never runs dry. It
// hands out its lowest slot, so the pages of the high ones are rarely touched.
pub const SLOTS: usize = 2 * (DEPTH as usize + KEPT);
const _: () = assert!(SLOTS <= u32::BITS as usize);
const _: () = assert!(size_of::<Header>() <= HEADER_BYTES && size_of::<Envelope>() == 64);

/// The start of a segment. Zeros are its initial state.
#[repr(C)]
pub struct Header {
    pub ends: [End; 2],
    /// Each end starts with one, and uses them in the order in which it got them: by turns.
    pub shuttles: [Shuttle; 2],
    /// One bit for each slot that is in use or is some end's spare. The rest are the pool.
    pub taken: Line,
}

/// What one end publishes.
#[repr(C)]
pub struct End {
    pub envelopes: [Envelope; DEPTH as usize],
    /// How many messages this end has read to their last byte, or up to three fewer.
    pub consumed: Line,
    /// What this end is asleep for, as `bits` has it; 0 while it is awake.
    pub asleep_for: Line,
}

/// Processors fetch lines in pairs, so unrelated words keep 128 bytes apart.
#[repr(C, align(128))]
pub struct Line(pub AtomicU32);

#[repr(C, align(128))]
pub struct Shuttle(pub Envelope);

#[repr(C, align(64))]
pub struct Envelope {
    /// The message's number, from 1, and its sender. Storing it passes the letter and its slot to the reader.
    pub stamp: AtomicU32,
    pub letter: UnsafeCell<Contents>,
}

#[repr(C)]
pub struct Contents {
    pub summary: Summary,
    pub inline: [u8; INLINE_BYTES],
}

/// A message is its inline bytes, followed by its slot's.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Summary {
    /// A copy of the sender's `consumed`, which saves the reader a cache miss.
    pub consumed: u32,
    pub slot_bytes: u32,
    pub slot: u16,
    pub inline_bytes: u16,
}
