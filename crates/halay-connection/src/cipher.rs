//! Sealing and opening records, as the transport messages of Noise with AES-256-GCM.
//!
//! snow's own transport copies each message, and encrypts a fraction as fast as AWS-LC. These give
//! the same bytes, which a test checks against snow.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

/// What sealing adds.
pub const TAG_BYTES: usize = 16;
/// At most 32 GiB under one key, which is a tenth of what TLS 1.3 allows AES-GCM.
const RECORDS_A_KEY: u64 = 1 << 20;

/// The keys of one socket, from its [handshake](crate::noise).
pub struct Keys {
    pub(crate) sending: Cipher,
    pub(crate) receiving: Cipher,
}

/// One direction of a socket. A record's number is its nonce.
#[derive(Clone)]
pub struct Cipher {
    /// With none, records travel in the clear, and their tag is a checksum.
    key: Option<Arc<LessSafeKey>>,
    number: u64,
}

impl Keys {
    pub(crate) fn new(sending: &[u8; 32], receiving: &[u8; 32]) -> Self {
        let cipher = |key: &[u8; 32]| Cipher { key: Some(expand(key)), number: 0 };
        Keys { sending: cipher(sending), receiving: cipher(receiving) }
    }

    /// Keys that hide nothing and keep nobody out, but still show damage.
    pub fn without_encryption(mut self) -> Self {
        (self.sending.key, self.receiving.key) = (None, None);
        self
    }

    /// Seals a message that goes ahead of the connection's records.
    pub fn seal(&mut self, message: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        self.sending.seal([message, &[]], &mut sealed);
        sealed
    }

    /// Opens what the other end has [sealed](Self::seal), which is 16 bytes longer.
    pub fn open(&mut self, sealed: &[u8]) -> Option<Vec<u8>> {
        let mut message = vec![0; sealed.len().checked_sub(TAG_BYTES)?];
        self.receiving.open(sealed, &mut message).then_some(message)
    }
}

impl Cipher {
    /// Adds the ciphertext of `body`, and its tag, to `sealed`.
    #[inline]
    pub fn seal(&mut self, body: [&[u8]; 2], sealed: &mut Vec<u8>) {
        match &self.key {
            Some(key) => encrypt(key, self.number, body, sealed),
            None => {
                let start = sealed.len();
                body.into_iter().for_each(|part| sealed.extend_from_slice(part));
                sealed.extend(self.checksum(&sealed[start..]));
            }
        }
        self.advance();
    }

    /// Decrypts `sealed` into `body`, which is shorter by the tag. Returns whether it was unchanged.
    #[inline]
    pub fn open(&mut self, sealed: &[u8], body: &mut [u8]) -> bool {
        let (ciphertext, tag) = sealed.split_at(body.len());
        let is_intact = match &self.key {
            Some(key) => key
                .open_separate_gather(nonce(self.number), Aad::empty(), ciphertext, tag, body)
                .is_ok(),
            None => {
                body.copy_from_slice(ciphertext);
                *tag == self.checksum(ciphertext)
            }
        };
        self.advance();
        is_intact
    }

    fn checksum(&self, body: &[u8]) -> [u8; TAG_BYTES] {
        (u128::from(self.number) << 32 | u128::from(crc32fast::hash(body))).to_le_bytes()
    }

    #[inline]
    fn advance(&mut self) {
        self.number += 1;
        if let Some(key) = self.key.as_mut().filter(|_| self.number.is_multiple_of(RECORDS_A_KEY)) {
            // Noise's REKEY.
            let mut next = Vec::new();
            encrypt(key, u64::MAX, [&[0; 32], &[]], &mut next);
            *key = expand(&next[..32]);
        }
    }
}

fn expand(key: &[u8]) -> Arc<LessSafeKey> {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has 32 bytes")).into()
}

#[inline]
fn encrypt(key: &LessSafeKey, number: u64, [first, second]: [&[u8]; 2], sealed: &mut Vec<u8>) {
    let outcome = key.seal_out_of_place_append(nonce(number), Aad::empty(), first, second, sealed);
    outcome.expect("a record is far under 64 GiB");
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::noise::{Opening, builder, preshared_key};

    #[test]
    fn snow_reads_the_records_across_a_change_of_key() {
        let mut theirs =
            builder(&preshared_key(b"sesame"), b"").unwrap().build_responder().unwrap();
        let (opening, first) = Opening::new(b"sesame", b"").unwrap();
        let mut second = [0; 100];
        theirs.read_message(&first, &mut []).unwrap();
        let length = theirs.write_message(b"", &mut second).unwrap();
        let mut keys = opening.finish(&second[..length], &mut []).unwrap();
        let mut theirs = theirs.into_transport_mode().unwrap();

        keys.sending.number = RECORDS_A_KEY - 1;
        theirs.set_receiving_nonce(RECORDS_A_KEY - 1);
        for message in [b"before", b"after!"] {
            let mut opened = [0; 100];
            let length = theirs.read_message(&keys.seal(message), &mut opened).unwrap();
            assert_eq!(&opened[..length], message);
            theirs.rekey_incoming();
        }
    }

    #[test]
    fn any_changed_bit_and_any_replay_is_noticed() {
        for is_encrypted in [true, false] {
            let keys = || {
                let keys = Keys::new(&[1; 32], &[1; 32]);
                if is_encrypted { keys } else { keys.without_encryption() }
            };
            let sealed = keys().seal(b"a tensor");
            assert_eq!(sealed.starts_with(b"a tensor"), !is_encrypted);
            for bit in 0..8 * sealed.len() {
                let mut changed = sealed.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(keys().open(&changed), None);
            }
            let mut reader = keys();
            assert_eq!(reader.open(&sealed), Some(b"a tensor".into()));
            assert_eq!(reader.open(&sealed), None);
        }
    }
}
