//! The records that have arrived, and the payloads that were opened and that nobody has taken.

use std::mem;
use std::ops::Range;

use super::record::{self, Damage, MAX_PAYLOAD_BYTES, OVERHEAD_BYTES, Trailer};
use crate::cipher::Cipher;

/// The least that is asked of the kernel, so that small messages share a system call.
const LEAST_READ_BYTES: usize = 4 << 10;
/// The most, so that opening and reducing find the bytes in cache.
pub const MOST_READ_BYTES: usize = 256 << 10;

/// A smaller payload is not worth decrypting straight into its place.
const LEAST_DIRECT_BYTES: usize = 8 << 10;

/// Payloads that the program has yet to read.
#[derive(Default)]
pub struct Payloads {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

#[derive(Default)]
pub struct Incoming {
    records: Vec<u8>,
    unopened: Range<usize>,
    payloads: Payloads,
}

/// A record that was opened.
pub struct Opened {
    pub trailer: Trailer,
    pub length: usize,
    /// The first byte of its payload.
    pub first: Option<u8>,
    /// Whether its payload went to the program's own memory.
    is_direct: bool,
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
        self.payloads.unread.end
    }

    /// Where the socket's next bytes go, given that `wanted` bytes of payload are of use. With full
    /// records it ends where one does, so that no part of the next is left to copy.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> &mut [u8] {
        let wanted = wanted.clamp(LEAST_READ_BYTES, MOST_READ_BYTES);
        let records = wanted + wanted.div_ceil(MAX_PAYLOAD_BYTES) * OVERHEAD_BYTES;
        let begun = record::length(&self.records[self.unopened.clone()]).ok().flatten();
        let length = records.max(begun.unwrap_or(0));
        if self.unopened.is_empty() || self.unopened.start + length > self.records.len() {
            self.records.copy_within(self.unopened.clone(), 0);
            self.unopened = 0..self.unopened.len();
            self.records.resize(self.records.len().max(length), 0);
        }
        &mut self.records[self.unopened.end..self.unopened.start + length]
    }

    /// Notes that the first `bytes` of the [room](Self::room) were filled.
    #[inline]
    pub fn fill(&mut self, bytes: usize) {
        self.unopened.end += bytes;
    }

    /// Opens the next record, if all of it has come. A payload that is next to be read goes to the
    /// start of `direct` if it fits there with its trailer.
    #[inline]
    pub fn open(
        &mut self,
        cipher: &mut Cipher,
        direct: &mut [u8],
    ) -> Result<Option<Opened>, Damage> {
        let unopened = &self.records[self.unopened.clone()];
        let Some(record) = record::length(unopened)?.and_then(|length| unopened.get(..length))
        else {
            return Ok(None);
        };
        let (length, Payloads { bytes, unread }) = (record.len(), &mut self.payloads);
        let is_direct = unread.end == 0 && (LEAST_DIRECT_BYTES..=direct.len()).contains(&length);
        if !is_direct && bytes.len() < unread.end + length {
            bytes.resize(unread.end + length, 0);
        }
        let into = if is_direct { direct } else { &mut bytes[unread.end..] };
        let (payload, trailer) = Trailer::split(record::open(record, cipher, into)?)?;
        self.unopened.start += length;
        Ok(Some(Opened { trailer, length, first: payload.first().copied(), is_direct }))
    }

    /// Keeps the payload of the record that was just opened, and moves `direct` past it if it is there.
    #[inline]
    pub fn keep(&mut self, record: &Opened, direct: &mut &mut [u8]) {
        let bytes = record.length - OVERHEAD_BYTES;
        match record.is_direct {
            true => _ = direct.split_off_mut(..bytes),
            false => self.payloads.unread.end += bytes,
        }
    }

    /// Trades all payloads for the memory of some that were read.
    #[inline]
    pub fn swap(&mut self, read: &mut Payloads) {
        // Only a program that was away makes them grow so large.
        if read.bytes.len() > 16 * MOST_READ_BYTES {
            read.bytes = Vec::new();
        }
        mem::swap(&mut self.payloads, read);
        self.discard_payloads();
    }

    #[inline]
    pub fn discard_payloads(&mut self) {
        self.payloads.unread = 0..0;
    }

    pub fn discard_unopened(&mut self) {
        self.unopened = 0..0;
    }
}
