//! The bytes that have arrived: payloads that were opened, and then records that were not yet.
//!
//! Opening a record moves its payload up to the last one, so the payloads form one slice.

use std::mem;
use std::ops::Range;

use super::record::{self, Damage, HEADER_BYTES, Kind, MAX_PAYLOAD_BYTES, OVERHEAD_BYTES, Trailer};
use crate::cipher::Cipher;

/// The least that is asked of the kernel, so that small messages share a system call.
const LEAST_READ_BYTES: usize = 4 << 10;
/// The most, so that opening and reducing find the bytes in cache.
pub const MOST_READ_BYTES: usize = 256 << 10;

/// Payloads that the program has yet to read.
#[derive(Default)]
pub struct Payloads {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

#[derive(Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    /// The end of the payloads, which start at 0.
    opened: usize,
    unopened: Range<usize>,
}

/// A record that was opened.
pub struct Opened {
    pub trailer: Trailer,
    pub length: usize,
    /// The first byte of its payload.
    pub first: Option<u8>,
}

impl Payloads {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.unread.clone()]
    }

    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }
}

impl Incoming {
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        self.opened
    }

    /// Where the socket's next bytes go, given that `wanted` bytes of payload are of use. With full
    /// records it ends where one does, so that no part of the next is left to copy.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> &mut [u8] {
        let wanted = wanted.clamp(LEAST_READ_BYTES, MOST_READ_BYTES);
        let records = wanted + wanted.div_ceil(MAX_PAYLOAD_BYTES) * OVERHEAD_BYTES;
        let begun = record::length(&self.bytes[self.unopened.clone()]).ok().flatten();
        let length = records.max(begun.unwrap_or(0));
        if self.unopened.is_empty() || self.unopened.start + length > self.bytes.len() {
            self.bytes.copy_within(self.unopened.clone(), self.opened);
            self.unopened = self.opened..self.opened + self.unopened.len();
            self.bytes.resize(self.bytes.len().max(self.opened + length), 0);
        }
        &mut self.bytes[self.unopened.end..self.unopened.start + length]
    }

    /// Notes that the first `bytes` of the [room](Self::room) were filled.
    #[inline]
    pub fn fill(&mut self, bytes: usize) {
        self.unopened.end += bytes;
    }

    /// Opens the next record, if all of it has come. Only data joins the payloads.
    #[inline]
    pub fn open(&mut self, cipher: &mut Cipher) -> Result<Option<Opened>, Damage> {
        let Range { start, end } = self.unopened;
        let length = record::length(&self.bytes[start..end])?;
        let Some(length) = length.filter(|&length| start + length <= end) else { return Ok(None) };
        let (bytes, gap) = (&mut self.bytes[self.opened..start + length], start - self.opened);
        let (payload, trailer) =
            Trailer::split(cipher.open(bytes, gap + HEADER_BYTES).ok_or(Damage)?)?;
        self.unopened.start += length;
        Ok(Some(Opened { trailer, length, first: payload.first().copied() }))
    }

    /// Adds the payload of the record that was just opened to the others.
    #[inline]
    pub fn keep(&mut self, record: &Opened) {
        if record.trailer.kind == Kind::Data {
            self.opened += record.length - OVERHEAD_BYTES;
        }
    }

    /// Trades all payloads for the memory of some that were read.
    #[inline]
    pub fn swap(&mut self, read: &mut Payloads) {
        // Only a program that was away makes them grow so large.
        if read.bytes.len() > 4 * MOST_READ_BYTES {
            read.bytes = Vec::new();
        }
        mem::swap(&mut self.bytes, &mut read.bytes);
        read.unread = 0..mem::take(&mut self.opened);
        let unopened = &read.bytes[self.unopened.clone()];
        self.bytes.resize(self.bytes.len().max(unopened.len()), 0);
        self.bytes[..unopened.len()].copy_from_slice(unopened);
        self.unopened = 0..unopened.len();
    }

    pub fn discard_payloads(&mut self) {
        self.opened = 0;
    }

    pub fn discard_unopened(&mut self) {
        self.unopened = self.opened..self.opened;
    }
}
