//! Signatures that the previous rank owes for calls which this one has finished without them.
//!
//! A broadcast's root would otherwise spend a round trip on each call, only to hear that the others
//! are in it too.

use std::collections::VecDeque;

use crate::{Channel, Fault};

/// So few always fit a link, so their sender never waits for them to be read.
const MOST_OWED: usize = 4;

#[derive(Default)]
pub struct UnreadSignatures {
    /// Oldest first.
    owed: VecDeque<u128>,
    /// What has come of the oldest.
    partial: [u8; size_of::<u128>()],
    heard: usize,
}

impl UnreadSignatures {
    #[inline]
    pub fn defer(&mut self, signature: u128) {
        self.owed.push_back(signature);
    }

    /// Until then, the link's next bytes are not the current call's.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.owed.is_empty()
    }

    pub fn owed_bytes(&self) -> usize {
        self.owed.len() * self.partial.len() - self.heard
    }

    #[inline]
    pub fn lets_call_end(&self) -> bool {
        self.owed.len() <= MOST_OWED
    }

    /// Reads on in the oldest signature, and returns whether anything had come.
    pub fn collect(&mut self, channel: &mut Channel, peer: usize) -> Result<bool, Fault> {
        let Some(&own) = self.owed.front() else { return Ok(false) };
        let Some(link) = channel.link(peer)? else { return Ok(false) };
        let received = link.receive(&mut self.partial[self.heard..]);
        let bytes = received.map_err(|cause| Fault::Broken { peer, cause })?;
        self.heard += bytes;
        if self.heard == self.partial.len() {
            let theirs = u128::from_le_bytes(self.partial);
            if theirs != own {
                return Err(Fault::Mismatch { peer, own, theirs });
            }
            self.heard = 0;
            self.owed.pop_front();
        }
        Ok(bytes > 0)
    }
}
