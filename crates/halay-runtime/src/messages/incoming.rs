//! The messages from one other rank to this one.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::mem;

use halay_core::DType;
use halay_transport::Metered;

use super::frame::{CREDIT_BYTES, HEADER_BYTES, Header, Reply, Summary, breach};
use super::{Outcomes, Posted};

#[derive(Default)]
pub struct Incoming {
    /// How much of a header has come.
    bytes: ([u8; HEADER_BYTES], usize),
    /// Once all of it has, with how much of its payload is left.
    header: Option<(Header, usize)>,
    /// The payload of an eager message, so far.
    elements: Vec<u8>,
    offers_heard: u64,
    /// By offer, with how much of each has come.
    accepted: HashMap<u64, (Posted, usize)>,
    /// Those on a device that were accepted, in that order.
    for_device: Vec<Posted>,
    /// The credit that the sender has used, and the part of that which can go back.
    used: usize,
    freed: usize,
    replies: Vec<u8>,
}

/// A message that has yet to meet its receive.
pub struct Arrival {
    pub summary: Summary,
    pub content: Content,
}

pub enum Content {
    Elements(Vec<u8>),
    Offer(u64),
}

impl Arrival {
    /// Whether it needs nothing more of its sender.
    pub fn is_whole(&self) -> bool {
        matches!(self.content, Content::Elements(_))
    }
}

impl Incoming {
    pub fn has_accepted(&self) -> bool {
        !self.accepted.is_empty() || !self.for_device.is_empty()
    }

    /// None until the sender has been told, since nothing would drive that afterwards.
    pub fn take_for_device(&mut self) -> Vec<Posted> {
        if self.has_replies() { Vec::new() } else { mem::take(&mut self.for_device) }
    }

    pub fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Posted> {
        self.replies.clear();
        self.accepted.drain().map(|(_, (call, _))| call).chain(self.for_device.drain(..))
    }

    /// Whether the next thing to read is a payload of bytes.
    pub fn is_at_bytes(&self) -> bool {
        match self.header {
            Some((Header::Eager(summary), 1..)) => summary.dtype == DType::U8,
            Some((Header::Part { offer, .. }, 1..)) => {
                self.accepted.get(&offer).is_some_and(|(call, _)| call.dtype == DType::U8)
            }
            _ => false,
        }
    }

    /// Reads on in one frame, but no bytes after their header if they `go_apart`. Notes whether
    /// anything `moved`.
    pub fn read(
        &mut self,
        link: &mut Metered,
        go_apart: bool,
        outcomes: &mut Outcomes,
        moved: &mut bool,
    ) -> io::Result<Option<Arrival>> {
        if self.header.is_none() {
            // Lending reads ahead, so a small message takes one system call.
            let (encoded, known) = &mut self.bytes;
            let lent = link.lend(HEADER_BYTES)?;
            let bytes = lent.len().min(HEADER_BYTES - *known);
            if bytes == 0 {
                return Ok(None);
            }
            encoded[*known..][..bytes].copy_from_slice(&lent[..bytes]);
            link.release(bytes);
            (*known, *moved) = ((*known + bytes) % HEADER_BYTES, true);
            if *known == 0 {
                let header = Header::decode(*encoded)?;
                self.header = Some((header, header.payload_bytes()));
            }
            if go_apart && self.is_at_bytes() {
                return Ok(None);
            }
        }
        let Some((header, left)) = &mut self.header else { return Ok(None) };
        let room = match *header {
            Header::Offer(_) => &mut [],
            Header::Eager(summary) => {
                self.elements.resize(summary.bytes(), 0);
                &mut self.elements[summary.bytes() - *left..]
            }
            Header::Part { offer, .. } => {
                let (call, filled) = self.accepted.get_mut(&offer).ok_or_else(breach)?;
                call.tensor.region.split().0[*filled..].get_mut(..*left).ok_or_else(breach)?
            }
        };
        let bytes = if room.is_empty() { 0 } else { link.receive(room)? };
        (*left, *moved) = (*left - bytes, *moved || bytes > 0);
        let (header, is_whole) = (*header, *left == 0);
        self.header.take_if(|_| is_whole);
        Ok(match header {
            Header::Part { offer, .. } => {
                self.note_filled(offer, bytes, is_whole, outcomes);
                None
            }
            _ if !is_whole => None,
            Header::Offer(summary) => {
                self.offers_heard += 1;
                Some(Arrival { summary, content: Content::Offer(self.offers_heard - 1) })
            }
            Header::Eager(summary) => {
                self.used += summary.cost();
                if self.used > CREDIT_BYTES {
                    return Err(breach());
                }
                Some(Arrival { summary, content: Content::Elements(mem::take(&mut self.elements)) })
            }
        })
    }

    /// Gives a message to a `call` that has room for just that, or else drops it.
    pub fn deliver(&mut self, arrival: Arrival, call: Option<Posted>, outcomes: &mut Outcomes) {
        match (arrival.content, call) {
            (Content::Offer(offer), None) => self.reply(Reply::Decline(offer)),
            (Content::Offer(offer), Some(call)) => {
                match call.is_on_device() {
                    true => self.for_device.push(call),
                    false => _ = self.accepted.insert(offer, (call, 0)),
                }
                self.reply(Reply::Accept(offer));
            }
            (Content::Elements(elements), call) => {
                if let Some(mut call) = call {
                    call.tensor.region.split().0.copy_from_slice(&elements);
                    outcomes.succeed(call);
                }
                if self.elements.capacity() == 0 {
                    self.elements = elements;
                }
                self.freed += arrival.summary.cost();
                if self.freed >= CREDIT_BYTES / 4 {
                    let freed = mem::take(&mut self.freed);
                    self.used -= freed;
                    self.reply(Reply::Credit(freed));
                }
            }
        }
    }

    /// Returns whether anything went.
    pub fn write_replies(&mut self, link: &mut Metered) -> io::Result<bool> {
        let taken = link.send(&[IoSlice::new(&self.replies)])?;
        Ok(self.replies.drain(..taken).count() > 0)
    }

    pub fn discard_replies(&mut self) {
        self.replies.clear();
    }

    fn reply(&mut self, reply: Reply) {
        self.replies.extend(reply.encode());
    }

    fn note_filled(&mut self, offer: u64, bytes: usize, is_whole: bool, outcomes: &mut Outcomes) {
        let Some((call, filled)) = self.accepted.get_mut(&offer) else { return };
        *filled += bytes;
        if is_whole && *filled == call.tensor.region.output_bytes() {
            self.accepted.remove(&offer).into_iter().for_each(|(call, _)| outcomes.succeed(call));
        }
    }
}
