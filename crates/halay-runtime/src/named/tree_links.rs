//! The coordinator's messages, on links of their own along the tree.

use std::io::{self, IoSlice};

use halay_connection::frame;
use halay_engine::{Direction, Message, ProtocolViolation, tree};
use halay_transport::{Channel, Fault, Interest};

const READ_BYTES: usize = 64 << 10;

pub struct TreeLinks {
    channel: Channel,
    edges: Vec<Edge>,
    /// The first edge to fail. A neighbour that has finished may close while this rank still runs
    /// the batches that they agreed on, so it is an error only once those run out.
    fault: Option<Fault>,
    pub sent_bytes: u64,
}

struct Edge {
    peer: usize,
    direction: Direction,
    open: bool,
    unsent: Vec<u8>,
    sent: usize,
    unread: Vec<u8>,
}

impl TreeLinks {
    pub fn new(channel: Channel) -> Self {
        let rank = channel.rank();
        let edge = |peer| {
            let direction = if peer < rank { Direction::Up } else { Direction::Down };
            Edge { peer, direction, open: true, unsent: Vec::new(), sent: 0, unread: Vec::new() }
        };
        TreeLinks {
            edges: tree::neighbours(rank, channel.size()).map(edge).collect(),
            channel,
            fault: None,
            sent_bytes: 0,
        }
    }

    pub fn queue(&mut self, direction: Direction, message: &Message) {
        let mut queued = 0;
        self.each_edge(|edge, _| {
            if edge.direction == direction {
                queued += edge
                    .queue(message)
                    .map_err(|cause| Fault::Broken { peer: edge.peer, cause })?;
            }
            Ok(false)
        });
        self.sent_bytes += u64::from(queued);
    }

    /// Returns whether any bytes went.
    pub fn flush(&mut self) -> bool {
        self.each_edge(Edge::flush)
    }

    /// Returns whether any bytes came.
    pub fn receive(
        &mut self,
        mut deliver: impl FnMut(usize, Message) -> Result<(), ProtocolViolation>,
    ) -> bool {
        self.each_edge(|edge, channel| edge.receive(channel, &mut deliver))
    }

    pub fn is_flushed(&self) -> bool {
        self.edges.iter().all(|edge| !edge.open || edge.unsent.is_empty())
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }

    /// The channel, set to watch for room to flush, and for messages if `listening`.
    pub fn blocked_on(&mut self, listening: bool) -> &mut Channel {
        for edge in self.edges.iter().filter(|edge| edge.open) {
            let interest = Interest { bytes: listening, room: !edge.unsent.is_empty() };
            if interest != Interest::default() {
                self.channel.watch(edge.peer, interest);
            }
        }
        &mut self.channel
    }

    pub fn close(&mut self) {
        self.edges.clear();
        self.channel.close();
    }

    fn each_edge(
        &mut self,
        mut act: impl FnMut(&mut Edge, &mut Channel) -> Result<bool, Fault>,
    ) -> bool {
        let mut moved = false;
        for edge in self.edges.iter_mut().filter(|edge| edge.open) {
            moved |= act(edge, &mut self.channel).unwrap_or_else(|fault| {
                edge.open = false;
                self.fault.get_or_insert(fault);
                true
            });
        }
        moved
    }
}

impl Edge {
    fn queue(&mut self, message: &Message) -> io::Result<u32> {
        let start = self.unsent.len();
        frame::append(&mut self.unsent, message).map(|()| (self.unsent.len() - start) as u32)
    }

    fn flush(&mut self, channel: &mut Channel) -> Result<bool, Fault> {
        if self.unsent.is_empty() {
            return Ok(false);
        }
        let peer = self.peer;
        let Some(link) = channel.link(peer)? else { return Ok(false) };
        let taken = link
            .send(&[IoSlice::new(&self.unsent[self.sent..])])
            .map_err(|cause| Fault::Broken { peer, cause })?;
        self.sent += taken;
        if self.sent == self.unsent.len() {
            self.unsent.clear();
            self.sent = 0;
        }
        Ok(taken > 0)
    }

    fn receive(
        &mut self,
        channel: &mut Channel,
        deliver: &mut impl FnMut(usize, Message) -> Result<(), ProtocolViolation>,
    ) -> Result<bool, Fault> {
        let peer = self.peer;
        let broken = |cause| Fault::Broken { peer, cause };
        let Some(link) = channel.link(peer)? else { return Ok(false) };
        let lent = link.lend(READ_BYTES).map_err(broken)?;
        let arrived = lent.len();
        if arrived == 0 {
            return Ok(false);
        }
        self.unread.extend_from_slice(lent);
        link.release(arrived);

        let mut rest = &self.unread[..];
        while let Some((message, after)) = frame::split(rest).map_err(broken)? {
            deliver(peer, message)
                .map_err(|ProtocolViolation| broken(io::Error::other("it broke the protocol")))?;
            rest = after;
        }
        self.unread.drain(..self.unread.len() - rest.len());
        Ok(true)
    }
}
