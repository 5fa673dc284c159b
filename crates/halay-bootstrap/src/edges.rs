//! The connections of the control tree, and what travels on them.

use std::collections::HashMap;

use futures_util::future::join_all;
use halay_connection::frame;
use halay_core::{Error, ErrorKind, Loss, Result};
use halay_engine::progress::Reading;
use halay_engine::{Notice, tree};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

use crate::control::Event;
use crate::incidents::Incident;
use crate::stream::Stream;

/// What neighbours tell each other.
#[derive(Serialize, Deserialize)]
pub enum EdgeMessage {
    Notice(Notice),
    Message(Vec<u8>),
    Relay(Relay),
    Incident(Incident),
}

/// A message between the two ends of a link, which need not be neighbours.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Relay {
    pub from: usize,
    pub to: usize,
    pub channel: u64,
    pub relay_request: RelayRequest,
    /// Its way led through a rank that is gone, so it goes everywhere.
    pub is_astray: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RelayRequest {
    /// The sender cannot dial, and asks to be dialled.
    CallBack,
    ReadingWanted,
    Reading(Reading),
}

pub struct Edges {
    rank: usize,
    events: UnboundedSender<Event>,
    open: HashMap<usize, (UnboundedSender<EdgeMessage>, JoinHandle<()>)>,
}

impl Edges {
    pub fn new(rank: usize, events: UnboundedSender<Event>) -> Self {
        Edges { rank, events, open: HashMap::new() }
    }

    pub fn has(&self, neighbour: usize) -> bool {
        self.open.contains_key(&neighbour)
    }

    pub fn parent(&self) -> Option<usize> {
        self.open.keys().copied().find(|&neighbour| neighbour < self.rank)
    }

    pub fn add(&mut self, neighbour: usize, stream: Stream) {
        let (outbox, words) = unbounded_channel();
        let serving = tokio::spawn(serve(neighbour, stream, words, self.events.clone()));
        self.open.insert(neighbour, (outbox, serving));
    }

    /// Closing this side tells a neighbour that leaves that its last notice has arrived.
    pub fn remove(&mut self, neighbour: usize) {
        self.open.remove(&neighbour);
    }

    pub fn send(&self, neighbour: usize, word: EdgeMessage) {
        if let Some((outbox, _)) = self.open.get(&neighbour) {
            let _ = outbox.send(word);
        }
    }

    /// Passes on a `relay` for another rank, which came from `neighbour`.
    pub fn forward(&self, relay: Relay, neighbour: usize) {
        let next = tree::toward(self.rank, relay.to).filter(|&next| self.has(next));
        if let Some(next) = next.filter(|_| !relay.is_astray) {
            return self.send(next, EdgeMessage::Relay(relay));
        }
        for &next in self.open.keys().filter(|&&next| next != neighbour || !relay.is_astray) {
            self.send(next, EdgeMessage::Relay(Relay { is_astray: true, ..relay }));
        }
    }

    /// Returns once every neighbour has taken all that was sent.
    pub async fn close(self) {
        join_all(Vec::from_iter(self.open.into_values().map(|(_, serving)| serving))).await;
    }
}

/// A neighbour may have finished the start-up that fails here, and would take a bare end of its edge
/// for a death.
pub async fn share_failure<T>(
    outcome: Result<T>,
    rank: usize,
    edges: &mut [(usize, Stream)],
) -> Result<T> {
    let Err(error) = &outcome else { return outcome };
    let shared =
        Error::new(ErrorKind::PeerLost, format!("rank {rank} failed in start-up: {error}"));
    let shared = match error.rank().unwrap_or(0) {
        // Rank 0 has got through to that neighbour.
        0 => shared.between([rank, 0], Loss::BrokenPath),
        culprit => shared.blaming(culprit),
    };
    let word = EdgeMessage::Notice(Notice::Failed(shared));
    for (_, stream) in edges {
        let _ = frame::write(&mut stream.io(), &word).await;
    }
    outcome
}

/// Ends when both sides have closed. Closing with bytes unread could discard the last ones sent.
async fn serve(
    rank: usize,
    mut stream: Stream,
    mut outbox: UnboundedReceiver<EdgeMessage>,
    events: UnboundedSender<Event>,
) {
    let (mut reader, mut writer) = tokio::io::split(stream.io());
    let speak = async {
        while let Some(word) = outbox.recv().await {
            // A broken connection is the reader's to report, after what it still holds.
            let _ = frame::write(&mut writer, &word).await;
        }
        let _ = writer.shutdown().await;
    };
    let listen = async {
        while let Ok(word) = frame::read(&mut reader).await {
            let _ = events.send(Event::Heard(rank, word));
        }
        let _ = events.send(Event::Disconnected(rank));
    };
    tokio::join!(speak, listen);
}
