//! The signature that opens each direction of each link that a call uses.

use crate::{Fault, Metered};

const BYTES: usize = size_of::<u128>();

/// How far one call's signature has got, on each link.
pub struct Greetings {
    signature: [u8; BYTES],
    /// Counts calls, so that starting one need not visit every peer.
    call: u64,
    peers: Vec<Peer>,
}

#[derive(Clone, Default)]
struct Peer {
    call: u64,
    sent: usize,
    heard: usize,
    theirs: [u8; BYTES],
}

impl Greetings {
    pub fn new(size: usize) -> Self {
        Greetings { signature: [0; BYTES], call: 0, peers: vec![Peer::default(); size] }
    }

    #[inline]
    pub fn start(&mut self, signature: u128) {
        self.signature = signature.to_le_bytes();
        self.call += 1;
    }

    /// Notes that this call uses the link to `peer`.
    #[inline]
    pub fn involve(&mut self, peer: usize) {
        let peer = &mut self.peers[peer];
        if peer.call != self.call {
            (peer.call, peer.sent, peer.heard) = (self.call, 0, 0);
        }
    }

    /// What `peer` has yet to be sent.
    #[inline]
    pub fn unsent(&self, peer: usize) -> &[u8] {
        &self.signature[self.peers[peer].sent..]
    }

    /// Notes that a link took `bytes`, starting with what [`unsent`](Self::unsent) gave.
    #[inline]
    pub fn note_sent(&mut self, peer: usize, bytes: usize) {
        let sent = &mut self.peers[peer].sent;
        *sent = BYTES.min(*sent + bytes);
    }

    /// Whether the signature has yet to pass to `peer`, if `outgoing`, or else from it.
    #[inline]
    pub fn is_due(&self, peer: usize, outgoing: bool) -> bool {
        let peer = &self.peers[peer];
        (if outgoing { peer.sent } else { peer.heard }) < BYTES
    }

    /// How much of the signature has yet to come from `peer`.
    pub fn unheard_bytes(&self, peer: usize) -> usize {
        BYTES - self.peers[peer].heard
    }

    /// The signature, if none of it has come from `peer`.
    #[inline]
    pub fn wholly_unheard(&self, peer: usize) -> Option<&[u8; BYTES]> {
        (self.peers[peer].heard == 0).then_some(&self.signature)
    }

    /// Notes that the right signature has come from `peer`.
    #[inline]
    pub fn note_heard(&mut self, peer: usize) {
        self.peers[peer].heard = BYTES;
    }

    /// Reads on in `peer`'s signature if need be, and returns whether all of it has come.
    /// `following` is how much data to fetch along with it.
    #[inline]
    pub fn hear(
        &mut self,
        peer: usize,
        link: &mut Metered,
        following: usize,
        moved: &mut bool,
    ) -> Result<bool, Fault> {
        let Peer { heard, theirs, .. } = &mut self.peers[peer];
        if *heard == BYTES {
            return Ok(true);
        }
        let lent = link.lend(BYTES + following).map_err(|cause| Fault::Broken { peer, cause })?;
        if lent.is_empty() {
            return Ok(false);
        }
        let bytes = lent.len().min(BYTES - *heard);
        match lent.first_chunk() {
            Some(whole) if *heard == 0 => *theirs = *whole,
            _ => theirs[*heard..][..bytes].copy_from_slice(&lent[..bytes]),
        }
        link.release(bytes);
        (*heard, *moved) = (*heard + bytes, true);
        if *heard == BYTES && *theirs != self.signature {
            let [own, theirs] = [self.signature, *theirs].map(u128::from_le_bytes);
            return Err(Fault::Mismatch { peer, own, theirs });
        }
        Ok(*heard == BYTES)
    }
}
