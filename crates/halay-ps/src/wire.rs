//! One link, with what it waits for and what has gone wrong with it.
//!
//! A link that has failed takes and gives nothing, so that only one place need ask why.

use std::io::{self, IoSlice};

use arrayvec::ArrayVec;
use halay::World;
use halay_transport::{Channel, Fault, Interest, Metered};

use crate::request::{Header, Port, WORD_BYTES};

pub struct DataLink {
    /// A channel of two, since only a whole channel can be closed.
    channel: Channel,
    peer: usize,
    pub fault: Option<Fault>,
    /// What the calls since the last [`begin_pass`](Self::begin_pass) lacked.
    pub lacks: Interest,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Bytes that were accepted, and that the link has yet to take.
    backlog: Vec<u8>,
    /// The start of a word that the link cut in two.
    split_word: ArrayVec<u8, WORD_BYTES>,
}

impl DataLink {
    /// Both ends give the same `number`, which no other channel has.
    pub fn new(world: &World, number: u64, peer: usize) -> Self {
        let (own, place) = (world.rank(), usize::from(world.rank() > peer));
        let members = [own.min(peer), own.max(peer)].into();
        DataLink {
            channel: world.as_ref().job().session.channel(number, members, place),
            peer: 1 - place,
            fault: None,
            lacks: Interest::default(),
            sent_bytes: 0,
            received_bytes: 0,
            backlog: Vec::new(),
            split_word: ArrayVec::new(),
        }
    }

    /// Returns whether any of the backlog went.
    pub fn begin_pass(&mut self) -> bool {
        self.lacks = Interest::default();
        self.flush()
    }

    /// What it does not take must be offered again, unchanged: a link may have sent some already.
    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let bytes = self.attempt(|link| link.send(parts));
        self.lacks.room |= bytes == 0;
        self.sent_bytes += bytes as u64;
        bytes
    }

    pub fn receive(&mut self, into: &mut [u8]) -> usize {
        let bytes = self.attempt(|link| link.receive(into));
        self.lacks.bytes |= bytes == 0;
        self.received_bytes += bytes as u64;
        bytes
    }

    /// Accepts all of `bytes`, however long the backlog is.
    pub fn queue(&mut self, bytes: &[u8]) {
        let sent = if self.has_backlog() { 0 } else { self.send_until_full(bytes) };
        self.backlog.extend_from_slice(&bytes[sent..]);
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The channel, set to end a sleep when what this lacks has come.
    pub fn watched(&mut self) -> &mut Channel {
        if self.lacks != Interest::default() && self.fault.is_none() {
            self.channel.watch(self.peer, self.lacks);
        }
        &mut self.channel
    }

    fn flush(&mut self) -> bool {
        let mut backlog = std::mem::take(&mut self.backlog);
        let sent = self.send_until_full(&backlog);
        backlog.drain(..sent);
        self.backlog = backlog;
        sent > 0
    }

    fn send_until_full(&mut self, bytes: &[u8]) -> usize {
        let mut sent = 0;
        while sent < bytes.len()
            && let more @ 1.. = self.send(&[IoSlice::new(&bytes[sent..])])
        {
            sent += more;
        }
        sent
    }

    fn attempt(&mut self, call: impl FnOnce(&mut Metered) -> io::Result<usize>) -> usize {
        if self.fault.is_some() {
            return 0;
        }
        let broken = |cause| Fault::Broken { peer: self.peer, cause };
        let outcome = self.channel.link(self.peer);
        let outcome = outcome.and_then(|link| link.map_or(Ok(0), call).map_err(broken));
        outcome.map_err(|fault| self.fault = Some(fault)).unwrap_or(0)
    }
}

impl Port for DataLink {
    fn lend(&mut self, most: usize) -> &[Header] {
        let wanted = most * WORD_BYTES;
        while !self.split_word.is_full() {
            match self.attempt(|link| link.lend(wanted).map(<[u8]>::len)) {
                0 => {
                    self.lacks.bytes = true;
                    return &[];
                }
                WORD_BYTES.. if self.split_word.is_empty() => {
                    // Should the link now lend less, the next pass finds the rest.
                    self.lacks.bytes = true;
                    let link = self.channel.link(self.peer).ok().flatten();
                    let lent = link.and_then(|link| link.lend(wanted).ok()).unwrap_or_default();
                    return lent[..lent.len().min(wanted)].as_chunks().0;
                }
                _ => {
                    let mut rest = [0; WORD_BYTES];
                    let bytes = self.receive(&mut rest[self.split_word.len()..]);
                    self.split_word
                        .extend(rest.into_iter().skip(self.split_word.len()).take(bytes));
                }
            }
        }
        self.split_word.as_chunks().0
    }

    fn release(&mut self, words: usize) {
        if words > 0 && self.split_word.is_full() {
            self.split_word.clear();
        } else if let (1.., Ok(Some(link))) = (words, self.channel.link(self.peer)) {
            link.release(words * WORD_BYTES);
            self.received_bytes += (words * WORD_BYTES) as u64;
        }
    }

    /// A link may stop in the middle of a word, and values change between calls. So what it leaves
    /// is copied.
    fn put(&mut self, words: &[Header]) -> usize {
        if self.has_backlog() {
            return 0;
        }
        self.queue(words.as_flattened());
        words.len()
    }
}
