//! What the spine says about the next bytes of the stream.
//!
//! A stripe's header is a run of 32-bit words, one for each slice in the order of the stream. A word holds
//! the slice's length, the connection that carries it, and whether it is the stripe's last.

use std::io;

use arrayvec::ArrayVec;

use super::Place;

/// The most lanes in a link.
pub const MAX_LANES: usize = 32;
pub const WORD_BYTES: usize = 4;

const LENGTH_BITS: u32 = 24;
const ON_SPINE: u32 = 0x7f;
const LAST: u32 = 1 << 31;

/// Bytes of the stream that go one way.
#[derive(Clone, Copy)]
pub struct Slice {
    pub place: Place,
    /// Not 0, and under 16 MiB.
    pub bytes: usize,
}

/// One slice on the spine, or at most one on each lane.
pub type Stripe = ArrayVec<Slice, MAX_LANES>;
pub type Encoded = ArrayVec<u8, { MAX_LANES * WORD_BYTES }>;

pub fn encode(stripe: &[Slice], into: &mut Encoded) {
    for (index, slice) in stripe.iter().enumerate() {
        let place = if let Place::Lane(lane) = slice.place { lane as u32 } else { ON_SPINE };
        let last = if index + 1 == stripe.len() { LAST } else { 0 };
        into.extend((last | place << LENGTH_BITS | slice.bytes as u32).to_le_bytes());
    }
}

/// Adds the slice of `word` to `stripe`, and returns whether that is now whole.
pub fn decode(word: [u8; WORD_BYTES], lanes: usize, stripe: &mut Stripe) -> io::Result<bool> {
    let word = u32::from_le_bytes(word);
    let (bytes, is_last) = ((word % (1 << LENGTH_BITS)) as usize, word & LAST != 0);
    let place = match (word & !LAST) >> LENGTH_BITS {
        ON_SPINE => (is_last && stripe.is_empty()).then_some(Place::Spine),
        lane => ((lane as usize) < lanes).then_some(Place::Lane(lane as usize)),
    };
    match place.filter(|&place| bytes > 0 && stripe.iter().all(|slice| slice.place != place)) {
        Some(place) => stripe.push(Slice { place, bytes }),
        None => return Err(io::Error::new(io::ErrorKind::InvalidData, "the stream is corrupt")),
    }
    Ok(is_last)
}

/// Reads `bytes` as the stripes of a link with `lanes`, and returns how many they hold. It is for
/// fuzzing.
#[doc(hidden)]
pub fn parse_stripes(bytes: &[u8], lanes: usize) -> io::Result<usize> {
    let (mut stripe, mut whole) = (Stripe::new(), 0);
    for &word in bytes.as_chunks().0 {
        if decode(word, lanes.min(MAX_LANES), &mut stripe)? {
            (stripe, whole) = (Stripe::new(), whole + 1);
        }
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stripe_that_makes_no_sense_is_an_error() {
        let decodes = |words: &[u32]| {
            let mut stripe = Stripe::new();
            words.iter().all(|word| decode(word.to_le_bytes(), 2, &mut stripe).is_ok())
        };
        assert!(decodes(&[0x0100_0009, 0x8000_0009]) && decodes(&[0xff00_0009]));
        let (no_such_lane, empty, twice) = ([0x8200_0009], [0x8000_0000], [9, 0x8000_0009]);
        for words in [&no_such_lane[..], &empty, &twice, &[9, 0xff00_0009], &[0x7f00_0009]] {
            assert!(!decodes(words), "{words:x?}");
        }
    }
}
