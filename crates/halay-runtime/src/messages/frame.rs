//! What travels: frames from a sender, and replies to it.
//!
//! Replies have links of their own. Closing a TCP socket with some unread would discard the frames
//! that it has yet to send.

use std::io;

use halay_core::DType;

/// The longest message that travels unasked.
pub const EAGER_BYTES: usize = 64 << 10;
/// The most of those that a receiver keeps from one sender.
pub const CREDIT_BYTES: usize = 1 << 20;
/// The longest part of an accepted message. Other messages pass between two.
pub const PART_BYTES: usize = 1 << 20;
pub const HEADER_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub tag: u64,
    pub dtype: DType,
    pub count: usize,
    pub is_on_device: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    /// The elements follow.
    Eager(Summary),
    /// Both ends number a link's offers from 0.
    Offer(Summary),
    /// So many of an accepted offer's next bytes follow.
    Part { offer: u64, bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accept(u64),
    /// No receive fits that offer, and none will.
    Decline(u64),
    Credit(usize),
}

impl Summary {
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.dtype.size())
    }

    /// The credit that it takes, which also covers the receiver's record of it.
    pub fn cost(&self) -> usize {
        self.bytes().saturating_add(128)
    }
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let (kind, word, dtype, count) = match self {
            Header::Eager(Summary { tag, dtype, count, .. }) => (0, tag, dtype, count),
            Header::Offer(Summary { tag, dtype, count, is_on_device }) => {
                (if is_on_device { 3 } else { 1 }, tag, dtype, count)
            }
            Header::Part { offer, bytes } => (2, offer, DType::U8, bytes),
        };
        let rest = (count as u64) << 8 | (dtype as u64) << 2 | kind;
        (u128::from(rest) << 64 | u128::from(word)).to_le_bytes()
    }

    pub fn decode(bytes: [u8; HEADER_BYTES]) -> io::Result<Self> {
        let bits = u128::from_le_bytes(bytes);
        let (word, rest) = (bits as u64, (bits >> 64) as u64);
        let dtype = *DType::ALL.get(rest as usize >> 2 & 63).ok_or_else(breach)?;
        let (count, is_on_device) = ((rest >> 8) as usize, rest & 3 == 3);
        let summary = Summary { tag: word, dtype, count, is_on_device };
        match rest & 3 {
            0 if summary.bytes() <= EAGER_BYTES => Ok(Header::Eager(summary)),
            1 | 3 => Ok(Header::Offer(summary)),
            2 => Ok(Header::Part { offer: word, bytes: summary.count }),
            _ => Err(breach()),
        }
    }

    /// How many bytes follow it.
    pub fn payload_bytes(self) -> usize {
        match self {
            Header::Eager(summary) => summary.bytes(),
            Header::Offer(_) => 0,
            Header::Part { bytes, .. } => bytes,
        }
    }
}

impl Reply {
    pub fn encode(self) -> [u8; 8] {
        let word = match self {
            Reply::Accept(offer) => offer << 2,
            Reply::Decline(offer) => offer << 2 | 1,
            Reply::Credit(bytes) => (bytes as u64) << 2 | 2,
        };
        word.to_le_bytes()
    }

    pub fn decode(bytes: [u8; 8]) -> Self {
        let word = u64::from_le_bytes(bytes);
        match word & 3 {
            0 => Reply::Accept(word >> 2),
            1 => Reply::Decline(word >> 2),
            _ => Reply::Credit((word >> 2) as usize),
        }
    }
}

pub fn breach() -> io::Error {
    io::Error::other("it broke the protocol of messages")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_and_reply_survives_the_wire() {
        for &dtype in DType::ALL {
            let small = Summary { tag: u64::MAX, dtype, count: 3, is_on_device: false };
            let (large, is_on_device) = (1 << 50, dtype.is_float());
            let offer = Header::Offer(Summary { count: large, is_on_device, ..small });
            for header in [Header::Eager(small), offer, Header::Part { offer: 9, bytes: large }] {
                assert_eq!(Header::decode(header.encode()).unwrap(), header);
            }
            assert!(
                Header::decode(Header::Eager(Summary { count: large, ..small }).encode()).is_err()
            );
        }
        for reply in [Reply::Accept(5), Reply::Decline(1 << 40), Reply::Credit(CREDIT_BYTES)] {
            assert_eq!(Reply::decode(reply.encode()), reply);
        }
        assert!(Header::decode([u8::MAX; HEADER_BYTES]).is_err());
    }
}
