//! The messages from this rank to one other.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};

use halay_core::{DType, Error, ErrorKind};
use halay_transport::Metered;

use super::frame::{
    CREDIT_BYTES, EAGER_BYTES, HEADER_BYTES, Header, PART_BYTES, Reply, Summary, breach,
};
use super::{Outcomes, Posted};

#[derive(Default)]
pub struct Outgoing {
    /// In the order in which they are written.
    frames: VecDeque<Frame>,
    /// Of the first frame.
    written: usize,
    offered: HashMap<u64, Posted>,
    offers_made: u64,
    /// Those on a device that were accepted, in that order.
    pub for_device: Vec<Posted>,
    /// The credit that has not come back.
    owed: usize,
    reply: ([u8; 8], usize),
}

struct Frame {
    call: Posted,
    /// That of a new message is chosen as late as can be, since credit may come meanwhile.
    header: Option<Header>,
    /// Where its payload starts in the buffer.
    offset: usize,
}

impl Outgoing {
    pub fn push(&mut self, call: Posted) {
        self.frames.push_back(Frame { call, header: None, offset: 0 });
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub fn has_offers(&self) -> bool {
        !self.offered.is_empty()
    }

    /// Reading costs a system call, so credit is fetched only once half is used.
    pub fn needs_replies(&self) -> bool {
        self.has_offers() || self.has_frames() && self.owed > CREDIT_BYTES / 2
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Posted> {
        let frames = self.frames.drain(..).map(|frame| frame.call);
        frames.chain(self.offered.drain().map(|(_, call)| call)).chain(self.for_device.drain(..))
    }

    /// Whether the next thing to write is a payload of bytes.
    pub fn is_at_bytes(&self) -> bool {
        self.written >= HEADER_BYTES
            && self.frames.front().is_some_and(|frame| frame.call.dtype == DType::U8)
    }

    /// Writes some of the first frame, but no bytes after their header if they `go_apart`. Returns
    /// whether anything moved.
    pub fn write(
        &mut self,
        link: &mut Metered,
        go_apart: bool,
        outcomes: &mut Outcomes,
    ) -> io::Result<bool> {
        let Some(Frame { call, header, offset }) = self.frames.front_mut() else {
            return Ok(false);
        };
        let header = *header.get_or_insert_with(|| {
            let (tag, dtype, count) = (call.description.envelope.tag, call.dtype, call.count());
            let summary = Summary { tag, dtype, count, is_on_device: call.is_on_device() };
            if summary.is_on_device
                || summary.bytes() > EAGER_BYTES
                || self.owed + summary.cost() > CREDIT_BYTES
            {
                return Header::Offer(summary);
            }
            self.owed += summary.cost();
            Header::Eager(summary)
        });
        let (encoded, end) = (header.encode(), *offset + header.payload_bytes());
        let in_header = self.written.min(HEADER_BYTES);
        let payload = call.tensor.region.input(*offset + self.written - in_header..end);
        let parts = [&encoded[in_header..], payload].map(IoSlice::new);
        let is_held = go_apart && call.dtype == DType::U8 && in_header < HEADER_BYTES;
        let unwritten =
            usize::from(in_header == HEADER_BYTES)..2 - usize::from(payload.is_empty() || is_held);
        let taken = link.send(&parts[unwritten])?;
        self.written += taken;
        if self.written == HEADER_BYTES + header.payload_bytes()
            && let Some(Frame { call, .. }) = self.frames.pop_front()
        {
            self.written = 0;
            match header {
                Header::Offer(_) => {
                    self.offered.insert(self.offers_made, call);
                    self.offers_made += 1;
                }
                Header::Part { offer, .. } if end < call.tensor.bytes() => {
                    self.push_part(call, offer, end)
                }
                _ => outcomes.succeed(call),
            }
        }
        Ok(taken > 0)
    }

    /// Returns whether anything came.
    pub fn read_replies(
        &mut self,
        link: &mut Metered,
        outcomes: &mut Outcomes,
    ) -> io::Result<bool> {
        let mut moved = false;
        while self.needs_replies()
            && let bytes @ 1.. = link.receive(&mut self.reply.0[self.reply.1..])?
        {
            (self.reply.1, moved) = ((self.reply.1 + bytes) % self.reply.0.len(), true);
            match (self.reply.1 == 0).then(|| Reply::decode(self.reply.0)) {
                None => {}
                Some(Reply::Credit(bytes)) => {
                    self.owed = self.owed.checked_sub(bytes).ok_or_else(breach)?
                }
                Some(Reply::Accept(offer)) => {
                    let call = self.offered.remove(&offer).ok_or_else(breach)?;
                    match call.is_on_device() {
                        true => self.for_device.push(call),
                        false => self.push_part(call, offer, 0),
                    }
                }
                Some(Reply::Decline(offer)) => {
                    let why =
                        "that rank's receive has another length, type or device; see its error";
                    let call = self.offered.remove(&offer).ok_or_else(breach)?;
                    outcomes.fail(call, Error::new(ErrorKind::Mismatch, why));
                }
            }
        }
        Ok(moved)
    }

    fn push_part(&mut self, call: Posted, offer: u64, offset: usize) {
        let bytes = PART_BYTES.min(call.tensor.bytes() - offset);
        self.frames.push_back(Frame { call, header: Some(Header::Part { offer, bytes }), offset });
    }
}
