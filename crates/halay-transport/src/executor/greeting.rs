//! The signature that opens each direction of each link that a call uses.
//!
//! Ranks that are in different ordered calls may choose schedules that share no link. So each rank
//! also sends its signature to the next rank around a ring, which shows the mismatch.

use std::io::IoSlice;

use halay_schedule::Schedule;

use crate::{Channel, Fault, Interest, Metered};

const BYTES: usize = size_of::<u128>();

/// How far one call's signature has got, on each link.
pub struct Greetings {
    signature: [u8; BYTES],
    /// Counts calls, so that starting one need not visit every peer.
    call: u64,
    peers: Vec<Peer>,
    /// The neighbours in the ring with whom the signature has yet to pass by itself.
    next: Option<usize>,
    previous: Option<usize>,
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
        let peers = vec![Peer::default(); size];
        Greetings { signature: [0; BYTES], call: 0, peers, next: None, previous: None }
    }

    #[inline]
    pub fn start(&mut self, signature: u128) {
        self.signature = signature.to_le_bytes();
        self.call += 1;
        self.forget_neighbours();
    }

    /// Has the signature go around the ring, unless the first step goes that way regardless.
    #[inline]
    pub fn include_neighbours(&mut self, schedule: &Schedule, rank: usize) {
        let (Some(first), size) = (schedule.steps.first(), self.peers.len()) else { return };
        let next = if rank + 1 == size { 0 } else { rank + 1 };
        let previous = if rank == 0 { size - 1 } else { rank - 1 };
        let at_once = first.lag == 0;
        if !(at_once && first.send.is_some_and(|send| send.peer == next)) {
            self.involve(next);
            self.next = Some(next);
        }
        if !(at_once && first.receive.is_some_and(|receive| receive.peer == previous)) {
            self.involve(previous);
            self.previous = Some(previous);
        }
    }

    #[inline]
    pub fn forget_neighbours(&mut self) {
        (self.next, self.previous) = (None, None);
    }

    /// Sends on to the next rank if need be, and returns whether that is over. Data must wait for
    /// it, since a link has to be offered the same bytes again.
    #[inline(always)]
    pub fn tell_next(&mut self, channel: &mut Channel, moved: &mut bool) -> Result<bool, Fault> {
        let Some(peer) = self.next else { return Ok(true) };
        let Some(link) = channel.link(peer)? else { return Ok(false) };
        let sent = link.send(&[IoSlice::new(self.unsent(peer))]);
        let sent = sent.map_err(|cause| Fault::Broken { peer, cause })?;
        self.note_sent(peer, sent);
        *moved |= sent > 0;
        self.next = self.is_due(peer, true).then_some(peer);
        Ok(self.next.is_none())
    }

    /// Reads on from the previous rank if need be, and returns whether that is over.
    #[inline(always)]
    pub fn hear_previous(
        &mut self,
        channel: &mut Channel,
        moved: &mut bool,
    ) -> Result<bool, Fault> {
        let Some(peer) = self.previous else { return Ok(true) };
        let Some(link) = channel.link(peer)? else { return Ok(false) };
        self.previous = (!self.hear(peer, link, 0, moved)?).then_some(peer);
        Ok(self.previous.is_none())
    }

    /// Has `channel` watch the neighbours that are awaited, and returns whether data may move.
    pub fn watch_neighbours(&self, channel: &mut Channel) -> bool {
        self.next.inspect(|&peer| channel.watch(peer, Interest::ROOM));
        self.previous.inspect(|&peer| channel.watch(peer, Interest::BYTES));
        self.next.is_none()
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
