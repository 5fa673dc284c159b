//! The thread's side of a worker: one request to every server at once, straight from the program's
//! gradients and into its values.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::mpsc::Sender;

use arrayvec::ArrayVec;
use halay::Result;

use super::Loan;
use crate::connection::Connection;
use crate::request::{Header, Port, Request, WORD_BYTES};
use crate::shards::Shards;
use crate::wire::DataLink;

const HEADER_BYTES: usize = 2 * WORD_BYTES;
/// Small variables share a send, until it has this many parts or bytes.
const SEND_PARTS: usize = 64;
const SEND_BYTES: usize = 256 << 10;

pub struct Client {
    /// By server. This rank's own has none, and nor has one that has given its last answer.
    pub connections: Vec<Option<Connection>>,
    own_server: Option<usize>,
    exchange: Exchange,
    /// Gets the count of updates when a request is complete, and the loans are given back.
    answers: Sender<u64>,
    is_awaited: bool,
    is_done: bool,
}

/// A request in progress.
struct Exchange {
    shards: Shards,
    request: Option<Request>,
    header: [Header; 2],
    /// By variable, and empty until they are lent.
    inputs: Vec<&'static [u8]>,
    outputs: Vec<&'static mut [u8]>,
    /// By server.
    transfers: Vec<Transfer>,
}

#[derive(Clone, Copy, Default)]
struct Transfer {
    sent_bytes: usize,
    received_bytes: usize,
    /// The shard's size, for each way that it travels.
    input_bytes: usize,
    output_bytes: usize,
    updates: [u8; 8],
}

impl Client {
    pub fn new(shards: Shards, connections: Vec<Option<Connection>>, answers: Sender<u64>) -> Self {
        let (inputs, outputs, transfers, header) = Default::default();
        Client {
            own_server: connections.iter().position(Option::is_none),
            connections,
            exchange: Exchange { shards, request: None, header, inputs, outputs, transfers },
            answers,
            is_awaited: false,
            is_done: false,
        }
    }

    pub fn begin(&mut self, request: Request) {
        let exchange = &mut self.exchange;
        (exchange.request, exchange.header) = (Some(request), request.encode());
        exchange.inputs.resize(exchange.shards.variables(), &[]);
        exchange.outputs.resize_with(exchange.shards.variables(), Default::default);
        exchange.transfers.extend((0..self.connections.len()).map(|server| {
            let bytes = exchange.shards.length(server) * WORD_BYTES;
            Transfer {
                input_bytes: if request.pushes || request.assigns { bytes } else { 0 },
                output_bytes: if request.pulls { bytes } else { 0 },
                ..Transfer::default()
            }
        }));
    }

    pub fn borrow(&mut self, Loan { variable, input, output }: Loan) {
        (self.exchange.inputs[variable], self.exchange.outputs[variable]) = (input, output);
    }

    pub fn note_waiter(&mut self) {
        self.is_awaited = self.exchange.request.is_some();
    }

    /// Whether the program is waiting for the request in progress.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Sends each server a piece, and takes one. Returns whether anything moved.
    pub fn pass(&mut self) -> Result<bool> {
        let (mut has_moved, request) = (false, self.exchange.request);
        for (server, place) in self.connections.iter_mut().enumerate() {
            let Some(connection) = place else { continue };
            connection.data.begin_pass();
            if let Some(request) = request {
                has_moved |= self.exchange.pump(server, &mut connection.data);
                if request.is_last && self.exchange.transfers[server].is_answered() {
                    *place = None;
                    continue;
                }
            }
            if let Some(error) = connection.trouble() {
                *place = None;
                return Err(error);
            }
        }
        if let Some(request) = request
            && self.exchange.transfers.iter().all(Transfer::is_answered)
        {
            (self.is_awaited, self.is_done) = (false, request.is_last);
            let _ = self.answers.send(self.exchange.end());
        }
        Ok(has_moved)
    }

    fn own_transfer(&self) -> Option<usize> {
        self.exchange.request.and(self.own_server)
    }
}

/// How this rank's own server reaches its worker, with no copy between.
impl Port for Client {
    fn lend(&mut self, most: usize) -> &[Header] {
        let Some(server) = self.own_transfer() else { return &[] };
        let unsent = self.exchange.outgoing(server, self.exchange.transfers[server].sent_bytes);
        unsent[..unsent.len().min(most * WORD_BYTES)].as_chunks().0
    }

    fn release(&mut self, words: usize) {
        if let Some(server) = self.own_transfer() {
            self.exchange.transfers[server].sent_bytes += words * WORD_BYTES;
        }
    }

    fn put(&mut self, words: &[Header]) -> usize {
        let Some(server) = self.own_transfer() else { return 0 };
        let room = self.exchange.incoming(server);
        let bytes = room.len().min(size_of_val(words));
        room[..bytes].copy_from_slice(&words.as_flattened()[..bytes]);
        self.exchange.transfers[server].received_bytes += bytes;
        bytes / WORD_BYTES
    }
}

impl Exchange {
    fn pump(&mut self, server: usize, wire: &mut DataLink) -> bool {
        let start = self.transfers[server].sent_bytes;
        let (mut parts, mut offered) = (ArrayVec::<_, SEND_PARTS>::new(), 0);
        while offered < SEND_BYTES
            && !parts.is_full()
            && let part @ [_, ..] = self.outgoing(server, start + offered)
        {
            parts.push(IoSlice::new(part));
            offered += part.len();
        }
        let sent = if offered > 0 { wire.send(&parts) } else { 0 };
        drop(parts);
        self.transfers[server].sent_bytes += sent;

        let mut received = 0;
        while received < SEND_BYTES
            && let room @ [_, ..] = self.incoming(server)
            && let bytes @ 1.. = wire.receive(room)
        {
            self.transfers[server].received_bytes += bytes;
            received += bytes;
        }
        sent + received > 0
    }

    /// The request's next bytes from `position` on, or none if they have yet to be lent.
    fn outgoing(&self, server: usize, position: usize) -> &[u8] {
        match position.checked_sub(HEADER_BYTES) {
            None => &self.header.as_flattened()[position..],
            Some(offset) if offset < self.transfers[server].input_bytes => {
                let (variable, bytes) = self.locate(server, offset);
                self.inputs[variable].get(bytes).unwrap_or_default()
            }
            Some(_) => &[],
        }
    }

    /// Where the answer's next bytes go, or nowhere if that has yet to be lent.
    fn incoming(&mut self, server: usize) -> &mut [u8] {
        let Transfer { received_bytes, output_bytes, .. } = self.transfers[server];
        match received_bytes.checked_sub(output_bytes) {
            Some(beyond) => &mut self.transfers[server].updates[beyond..],
            None => {
                let (variable, bytes) = self.locate(server, received_bytes);
                self.outputs[variable].get_mut(bytes).unwrap_or_default()
            }
        }
    }

    /// As [`Shards::locate`], in bytes.
    fn locate(&self, server: usize, offset: usize) -> (usize, Range<usize>) {
        let (variable, run) = self.shards.locate(server, offset / WORD_BYTES);
        (variable, run.start * WORD_BYTES + offset % WORD_BYTES..run.end * WORD_BYTES)
    }

    /// Gives the loans back, and returns the updates that every server has applied.
    fn end(&mut self) -> u64 {
        self.request = None;
        self.inputs.clear();
        self.outputs.clear();
        let updates = self.transfers.drain(..).map(|from| u64::from_ne_bytes(from.updates));
        updates.min().unwrap_or(0)
    }
}

impl Transfer {
    fn is_answered(&self) -> bool {
        self.received_bytes == self.output_bytes + self.updates.len()
    }
}
