//! One link's messages, in both directions.
//!
//! Each end receives on two tags of its own: one for data, and the next for a *farewell*, which
//! gives the number of messages sent. MPI has no other end of stream.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use halay::transport::Interest;

use crate::request::{Address, Private, Request};

const MESSAGE_BYTES: usize = 256 << 10;
const RECEIVES: usize = 4;
/// One send in this many is synchronous, or MPI would queue small messages without limit.
const SENDS: usize = 8;

pub struct PeerRequests {
    communicator: Private,
    /// Where this end sends, and where its messages come from.
    to: Address,
    from: Address,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    spare: Vec<Vec<u8>>,
    sent: u64,
    received: u64,
    farewell: Option<Request>,
    /// How many messages the other end sent before it closed.
    peer_total: Option<u64>,
}

impl PeerRequests {
    pub fn new(communicator: Private, to: Address, from: Address) -> io::Result<Self> {
        let receive = |_| communicator.receive(Vec::with_capacity(MESSAGE_BYTES), from);
        Ok(PeerRequests {
            receives: (0..RECEIVES).map(receive).collect::<io::Result<_>>()?,
            farewell: Some(
                communicator.receive(Vec::with_capacity(size_of::<u64>()), next_tag(from))?,
            ),
            communicator,
            to,
            from,
            sends: VecDeque::new(),
            spare: Vec::new(),
            sent: 0,
            received: 0,
            peer_total: None,
        })
    }

    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let is_synchronous = self.sent % SENDS as u64 == SENDS as u64 - 1;
        if is_synchronous {
            self.listen_for_farewell()?;
        }
        self.retire_sends()?;
        if self.peer_total.is_some() {
            return Err(closed());
        }
        let mut message = self.spare.pop().unwrap_or_default();
        message.clear();
        for part in parts.iter().filter(|_| self.sends.len() < SENDS) {
            message.extend_from_slice(&part[..part.len().min(MESSAGE_BYTES - message.len())]);
        }
        let bytes = message.len();
        if bytes == 0 {
            self.spare.push(message);
        } else {
            self.sends.push_back(self.communicator.send(message, self.to, is_synchronous)?);
            self.sent += 1;
        }
        Ok(bytes)
    }

    /// Trades `message`, which has been read, for the next, if that has come.
    pub fn receive(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        if !self.has_message()? {
            return if self.is_drained() { Err(closed()) } else { Ok(false) };
        }
        let next = self.receives.pop_front().map(Request::into_buffer).unwrap_or_default();
        let mut used = std::mem::replace(message, next);
        used.clear();
        used.reserve_exact(MESSAGE_BYTES);
        self.receives.push_back(self.communicator.receive(used, self.from)?);
        self.received += 1;
        Ok(true)
    }

    /// Whether a call for `interest` would get anywhere, or fail.
    pub fn is_ready(&mut self, interest: Interest) -> io::Result<bool> {
        self.listen_for_farewell()?;
        self.retire_sends()?;
        Ok(interest.bytes && (self.has_message()? || self.is_drained())
            || interest.room && (self.sends.len() < SENDS || self.peer_total.is_some()))
    }

    /// Whether some sends are unfinished. Large ones move only while this end calls MPI.
    pub fn is_sending(&self) -> bool {
        !self.sends.is_empty()
    }

    pub fn say_farewell(&mut self) -> io::Result<()> {
        let total = self.sent.to_le_bytes().into();
        self.sends.push_back(self.communicator.send(total, next_tag(self.to), false)?);
        Ok(())
    }

    /// Discards what has come, so that the other end's sends finish. Returns whether both ends are
    /// done with each other.
    pub fn wind_down(&mut self) -> io::Result<bool> {
        let mut discarded = Vec::new();
        while self.is_ready(Interest::BYTES)? && !self.is_drained() {
            self.receive(&mut discarded)?;
        }
        Ok(self.is_drained() && !self.is_sending())
    }

    fn is_drained(&self) -> bool {
        self.peer_total.is_some_and(|total| self.received >= total)
    }

    fn has_message(&mut self) -> io::Result<bool> {
        self.receives.front_mut().map_or(Ok(false), Request::test)
    }

    fn retire_sends(&mut self) -> io::Result<()> {
        while self.sends.front_mut().map_or(Ok(false), Request::test)? {
            self.spare.extend(self.sends.pop_front().map(Request::into_buffer));
        }
        Ok(())
    }

    fn listen_for_farewell(&mut self) -> io::Result<()> {
        if self.farewell.as_mut().map_or(Ok(false), Request::test)? {
            let total = self.farewell.take().map(Request::into_buffer).unwrap_or_default();
            self.peer_total = Some(total.try_into().map_or(0, u64::from_le_bytes));
        }
        Ok(())
    }
}

fn next_tag(address: Address) -> Address {
    Address { tag: address.tag + 1, ..address }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the link")
}
