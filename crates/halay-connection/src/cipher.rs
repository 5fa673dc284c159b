//! Sealing and opening records in place, as the transport messages of Noise with AES-256-GCM.
//!
//! snow's own transport copies each message out of one slice. These give the same bytes without
//! that copy, which a test checks against snow.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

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
    key: Option<LessSafeKey>,
    number: u64,
}

impl Keys {
    pub(crate) fn new(sending: &[u8; 32], receiving: &[u8; 32]) -> Self {
        let cipher = |key| Cipher { key: Some(expand(key)), number: 0 };
        Keys { sending: cipher(sending), receiving: cipher(receiving) }
    }

    /// Keys that hide nothing and keep nobody out, but still show damage.
    pub fn without_encryption(mut self) -> Self {
        (self.sending.key, self.receiving.key) = (None, None);
        self
    }

    /// Seals a message that goes ahead of the connection's records.
    pub fn seal(&mut self, message: &[u8]) -> Vec<u8> {
        let mut sealed = message.to_vec();
        let tag = self.sending.seal(&mut sealed);
        [&sealed[..], &tag].concat()
    }

    /// Opens what the other end has [sealed](Self::seal), which is 16 bytes longer.
    pub fn open<'a>(&mut self, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        self.receiving.open(sealed, 0)
    }
}

impl Cipher {
    /// Encrypts `body`, and returns its tag.
    pub fn seal(&mut self, body: &mut [u8]) -> [u8; TAG_BYTES] {
        let tag = match &self.key {
            Some(key) => encrypt(key, self.number, body),
            None => self.checksum(body),
        };
        self.advance();
        tag
    }

    /// Decrypts the body and tag in `bytes[start..]` to the front of `bytes`, unless they were changed.
    pub fn open<'a>(&mut self, bytes: &'a mut [u8], start: usize) -> Option<&'a [u8]> {
        let length = match &self.key {
            Some(key) => {
                key.open_within(nonce(self.number), Aad::empty(), bytes, start..).ok()?.len()
            }
            None => {
                let (body, tag) = bytes[start..].split_last_chunk()?;
                let length = (*tag == self.checksum(body)).then_some(body.len())?;
                bytes.copy_within(start..start + length, 0);
                length
            }
        };
        self.advance();
        Some(&bytes[..length])
    }

    fn checksum(&self, body: &[u8]) -> [u8; TAG_BYTES] {
        (u128::from(self.number) << 32 | u128::from(crc32fast::hash(body))).to_le_bytes()
    }

    fn advance(&mut self) {
        self.number += 1;
        if let Some(key) = self.key.as_mut().filter(|_| self.number.is_multiple_of(RECORDS_A_KEY)) {
            // Noise's REKEY.
            let mut next = [0; 32];
            encrypt(key, u64::MAX, &mut next);
            *key = expand(&next);
        }
    }
}

fn expand(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the right length"))
}

fn encrypt(key: &LessSafeKey, number: u64, body: &mut [u8]) -> [u8; TAG_BYTES] {
    let sealed = key.seal_in_place_separate_tag(nonce(number), Aad::empty(), body);
    let mut tag = [0; TAG_BYTES];
    tag.copy_from_slice(sealed.expect("a record is far under 64 GiB").as_ref());
    tag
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
                assert_eq!(keys().open(&mut changed), None);
            }
            let mut reader = keys();
            assert_eq!(reader.open(&mut sealed.clone()), Some(&b"a tensor"[..]));
            assert_eq!(reader.open(&mut sealed.clone()), None);
        }
    }
}
