//! A record on the wire.
//!
//! ```text
//! length, and its complement   2 + 2 bytes, in the clear
//! payload                      up to 32 KiB            | sealed
//! trailer                      8 + 8 + 1 bytes         |
//! tag                          16 bytes
//! ```
//!
//! The complement shows a damaged length at once, where the reader would wait for bytes that never
//! come. A *position* counts the bytes of whole records since the connection began, across sockets.

use crate::cipher::{Cipher, TAG_BYTES};

/// None of a record can be used until all has come, so it is well under the 64 KiB that Noise allows.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 10;
const HEADER_BYTES: usize = 4;
pub const TRAILER_BYTES: usize = 17;
pub const OVERHEAD_BYTES: usize = HEADER_BYTES + TRAILER_BYTES + TAG_BYTES;

/// The bytes are not what the other end sent, or make no sense.
#[derive(Debug, PartialEq, Eq)]
pub struct Damage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// With no payload, it is an acknowledgement or a heartbeat.
    Data,
    /// The sender wants nothing more, and sends nothing more.
    Close,
    /// The first record of each socket. It has no position, and its payload is a cause.
    Resume,
}

#[derive(Clone, Copy)]
pub struct Trailer {
    pub kind: Kind,
    /// What the sender holds, so that the other end need not keep it.
    pub received: u64,
    /// What the sender's program has taken, so that the other end may send more.
    pub consumed: u64,
}

impl Trailer {
    pub fn encode(self) -> [u8; TRAILER_BYTES] {
        let mut bytes = [self.kind as u8; TRAILER_BYTES];
        bytes[..8].copy_from_slice(&self.received.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.consumed.to_le_bytes());
        bytes
    }

    /// Takes the trailer off an opened record.
    pub fn split(body: &[u8]) -> Result<(&[u8], Trailer), Damage> {
        let (payload, bytes) = body.split_last_chunk::<TRAILER_BYTES>().ok_or(Damage)?;
        let kind =
            *[Kind::Data, Kind::Close, Kind::Resume].get(usize::from(bytes[16])).ok_or(Damage)?;
        let [received, consumed] = [0, 1].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        Ok((payload, Trailer { kind, received, consumed }))
    }
}

/// Adds a record to `bytes`. Its `body` is a payload and a trailer.
#[inline]
pub fn append(bytes: &mut Vec<u8>, cipher: &mut Cipher, body: [&[u8]; 2]) {
    let length = (body[0].len() + body[1].len() + TAG_BYTES) as u16;
    bytes.extend((u32::from(length) << 16 | u32::from(!length)).to_be_bytes());
    cipher.seal(body, bytes);
}

/// Decrypts a whole `record` to the start of `into`, and returns its payload and trailer.
#[inline]
pub fn open<'a>(
    record: &[u8],
    cipher: &mut Cipher,
    into: &'a mut [u8],
) -> Result<&'a [u8], Damage> {
    let body = &mut into[..record.len() - HEADER_BYTES - TAG_BYTES];
    if cipher.open(&record[HEADER_BYTES..], body) { Ok(body) } else { Err(Damage) }
}

/// The length of the record with which `bytes` begin, once its header is there.
#[inline]
pub fn length(bytes: &[u8]) -> Result<Option<usize>, Damage> {
    let Some(&header) = bytes.first_chunk() else { return Ok(None) };
    let header = u32::from_be_bytes(header);
    let (sealed, complement) = ((header >> 16) as u16, header as u16);
    let length = HEADER_BYTES + usize::from(sealed);
    let is_possible = (OVERHEAD_BYTES..=OVERHEAD_BYTES + MAX_PAYLOAD_BYTES).contains(&length);
    if sealed == !complement && is_possible { Ok(Some(length)) } else { Err(Damage) }
}
