//! The Noise handshake that proves the job's secret, and gives each socket fresh keys.
//!
//! ```text
//! listener   e
//! dialler    e, ee, psk    and a payload
//! ```
//!
//! The secret is mixed in after the key exchange, so whoever overhears this cannot test guesses at
//! it. The listener is Noise's initiator, so it sends nothing that depends on the secret until the
//! dialler has proven itself. Its first sealed message is then its own proof.

use std::io;

use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState};

use crate::Keys;

const PROTOCOL: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
/// The length of the first message, and of the second without its payload.
pub const MESSAGE_BYTES: usize = 48;

/// The listener's half of a handshake.
pub struct Opening(HandshakeState);

impl Opening {
    /// Also returns the first message. Both ends must give the same `prologue`.
    pub fn new(secret: &[u8], prologue: &[u8]) -> io::Result<(Self, [u8; MESSAGE_BYTES])> {
        let (key, mut message) = (preshared_key(secret), [0; MESSAGE_BYTES]);
        let state = builder(&key, prologue).and_then(Builder::build_initiator);
        let mut state = state.map_err(io::Error::other)?;
        state.write_message(&[], &mut message).map_err(io::Error::other)?;
        Ok((Opening(state), message))
    }

    /// Reads the dialler's `message` into `payload`. It fails if the secrets differ.
    pub fn finish(mut self, message: &[u8], payload: &mut [u8]) -> Option<Keys> {
        self.0.read_message(message, payload).ok()?;
        let (sending, receiving) = self.0.dangerously_get_raw_split();
        Some(Keys::new(&sending, &receiving))
    }
}

/// The dialler's half: its answer to the `first` message, and the keys.
pub fn answer(
    secret: &[u8],
    prologue: &[u8],
    first: &[u8; MESSAGE_BYTES],
    payload: &[u8],
) -> io::Result<(Vec<u8>, Keys)> {
    let (key, mut message) = (preshared_key(secret), vec![0; MESSAGE_BYTES + payload.len()]);
    let mut answer = || {
        let mut state = builder(&key, prologue)?.build_responder()?;
        state.read_message(first, &mut [])?;
        state.write_message(payload, &mut message)?;
        Ok(state.dangerously_get_raw_split())
    };
    let (receiving, sending) = answer().map_err(|error: snow::Error| io::Error::other(error))?;
    Ok((message, Keys::new(&sending, &receiving)))
}

pub(crate) fn preshared_key(secret: &[u8]) -> [u8; 32] {
    Sha256::digest(secret).into()
}

pub(crate) fn builder<'a>(
    key: &'a [u8; 32],
    prologue: &'a [u8],
) -> Result<Builder<'a>, snow::Error> {
    Builder::new(PROTOCOL.parse()?).psk(2, key)?.prologue(prologue)
}
