//! A way in for the fuzzer, to the parser of records.

use std::io::IoSlice;

use crate::Keys;
use crate::state::{Cause, Payloads, State, append_record};

/// `script` as what happens to one end, whose peer knows the keys and may say anything. Each step is
/// a kind, a length and so many bytes. It is accepted if a payload comes out.
pub fn records(mut script: &[u8]) -> bool {
    // The fuzzer could not find a tag, so the bodies are sealed here.
    let keys = || Keys::new(&[0; 32], &[0; 32]).without_encryption();
    let (mut state, mut peer, mut has_read) = (State::default(), keys().sending, false);
    state.attach(keys());
    while let Some((&[kind, length], rest)) = script.split_first_chunk() {
        let (bytes, mut arriving);
        (bytes, script) = rest.split_at(rest.len().min(length.into()));
        arriving = Vec::new();
        match kind % 8 {
            0 => append_record(&mut arriving, &mut peer, [bytes, &[]]),
            1 => arriving.extend_from_slice(bytes),
            2 => _ = state.write(&[IoSlice::new(&bytes.repeat(usize::from(kind) * 4))]),
            3 => state.handle_sent(state.unsent().len().min(usize::from(length) << (kind / 16))),
            4 => {
                state.attach(keys());
                peer = keys().sending;
            }
            5 => state.handle_tick(true),
            6 => state.close(),
            _ => {
                let mut payloads = Payloads::default();
                state.take_payloads(&mut payloads);
                has_read |= !payloads.unread().is_empty();
            }
        }
        let mut unread = &arriving[..];
        while !unread.is_empty() && state.silent_ticks().is_some() {
            let room = state.room(0);
            let bytes = room.len().min(unread.len());
            room[..bytes].copy_from_slice(unread.split_off(..bytes).unwrap_or_default());
            if state.handle_received(bytes, &mut &mut [][..]).is_err() {
                state.detach(Cause::Damaged);
            }
        }
    }
    has_read
}
