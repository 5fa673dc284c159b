//! What a peer's notes and writes reach with no device, for the fuzzer. Each function returns whether
//! its input was accepted.

use crate::choice::{Endpoint, Pair, Route, every_pair, matched_pairs, rails_among};
use crate::link::flow::{Inbox, Kind, Label, Outbox, UnreadMessage};

/// Two ranks' offers, and pairs from a leader's plan.
pub fn offers(bytes: &[u8]) -> bool {
    let Ok((near, far, planned)) =
        postcard::from_bytes::<(Vec<Endpoint>, Vec<Endpoint>, Vec<Pair>)>(bytes)
    else {
        return false;
    };
    if !Endpoint::are_few(&near) || !Endpoint::are_few(&far) {
        return false;
    }
    let rails = rails_among(matched_pairs(&near, &far), (&near, &far), false, (1, 2));
    let pairs = [rails, every_pair(&near, &far), planned].concat();
    pairs.iter().all(|pair| pair.ends(&near, &far).map(Route::between).is_some())
}

/// The immediate values of a peer's writes, with some of this end's reading and sending between them.
pub fn labels(bytes: &[u8]) -> bool {
    const RING_BYTES: usize = 4096;
    let (mut inbox, mut outbox) = (Inbox::new(RING_BYTES), Outbox::new(RING_BYTES));
    bytes.as_chunks().0.iter().all(|&[a, b, c, d, own]: &[u8; 5]| {
        if let bytes @ 1.. = outbox.room().min(usize::from(own) * 8) {
            assert!(outbox.claim(bytes) + bytes <= RING_BYTES);
        }
        let label = Label::decode(u32::from_le_bytes([a, b, c, d]));
        let is_allowed = outbox.take_credit(label.credit).is_ok()
            && (label.kind == Kind::Credit || inbox.land(label.kind, label.bytes).is_ok());
        let unread = match inbox.first() {
            Some(UnreadMessage::InRing(place)) => [0u8; RING_BYTES][place].len(),
            Some(UnreadMessage::Placed(bytes)) => bytes,
            None => 0,
        };
        if inbox.release(unread.min(usize::from(own) * 8)) {
            inbox.give_credit();
        }
        is_allowed
    })
}
