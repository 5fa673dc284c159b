//! Counting a link's bytes, whatever its transport, where another thread can read them.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::{Interest, Link};

/// How one end of a link stands. Only the thread that uses the link writes to it, so counting takes
/// no locked instruction.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Gauge {
    sent_bytes: AtomicU64,
    received_bytes: AtomicU64,
    awaits_bytes: AtomicBool,
    awaits_room: AtomicBool,
}

/// A [`Link`] whose calls move its [`Gauge`].
pub struct Metered {
    pub(crate) link: Box<dyn Link>,
    pub(crate) gauge: Arc<Gauge>,
}

impl Gauge {
    /// All that the link has taken.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Relaxed)
    }

    /// All that was read from it.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes.load(Relaxed)
    }

    /// What a thread is asleep for on it.
    pub fn awaited(&self) -> Interest {
        Interest { bytes: self.awaits_bytes.load(Relaxed), room: self.awaits_room.load(Relaxed) }
    }

    pub(crate) fn show(&self, awaited: Interest) {
        self.awaits_bytes.store(awaited.bytes, Relaxed);
        self.awaits_room.store(awaited.room, Relaxed);
    }
}

impl Metered {
    /// See [`Link::send`].
    #[inline]
    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.link.send(parts).inspect(|&bytes| count(&self.gauge.sent_bytes, bytes))
    }

    /// See [`Link::lend`].
    #[inline]
    pub fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        self.link.lend(wanted)
    }

    /// See [`Link::release`].
    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.link.release(bytes);
        count(&self.gauge.received_bytes, bytes);
    }

    /// See [`Link::lend_to_refill`].
    #[inline]
    pub fn lend_to_refill(&mut self) -> io::Result<Option<&mut [u8]>> {
        self.link.lend_to_refill()
    }

    /// See [`Link::send_refilled`]. Of the bytes that were `lent`, `sent` go back.
    #[inline]
    pub fn send_refilled(&mut self, lent: usize, sent: usize) {
        self.link.send_refilled(sent);
        count(&self.gauge.received_bytes, lent);
        count(&self.gauge.sent_bytes, sent);
    }

    /// See [`Link::receive`].
    #[inline]
    pub fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.link.receive(into).inspect(|&bytes| count(&self.gauge.received_bytes, bytes))
    }

    /// See [`Link::receive_uncached`].
    #[inline]
    pub fn receive_uncached(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.link.receive_uncached(into).inspect(|&bytes| count(&self.gauge.received_bytes, bytes))
    }
}

#[inline]
fn count(total: &AtomicU64, bytes: usize) {
    total.store(total.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
}
