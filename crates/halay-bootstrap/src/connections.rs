//! A rank's connections to other hosts, so that a new socket finds the one that it is for.

use std::collections::HashMap;
use std::time::Duration;

use halay_connection::Monitor;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::handshake::Purpose;
use crate::stream::Proven;

/// A connection's peer, and what it is for.
pub type Key = (usize, Purpose);

#[derive(Default)]
pub struct Connections(Mutex<HashMap<Key, (UnboundedSender<Proven>, Monitor)>>);

impl Connections {
    /// Returns where the sockets that the peer dials for it will come.
    pub fn insert(&self, key: Key, monitor: Monitor) -> UnboundedReceiver<Proven> {
        let (sender, offers) = unbounded_channel();
        self.0.lock().insert(key, (sender, monitor));
        offers
    }

    pub fn remove(&self, key: Key) {
        self.0.lock().remove(&key);
    }

    pub fn contains(&self, key: Key) -> bool {
        self.0.lock().contains_key(&key)
    }

    /// Gives `socket` to its connection, or returns it if there is none.
    pub fn offer(&self, key: Key, socket: Proven) -> Option<Proven> {
        match self.0.lock().get(&key) {
            Some((offers, _)) => offers.send(socket).err().map(|refused| refused.0),
            None => Some(socket),
        }
    }

    /// The peer of each connection that carries tensors, with its [`Monitor::load`].
    pub fn loads(&self) -> Vec<(usize, (bool, u64))> {
        let load = |(&(peer, purpose), (_, monitor)): (&Key, &(_, Monitor))| match purpose {
            Purpose::Link(_) | Purpose::Lane(..) => Some((peer, monitor.load()?)),
            _ => None,
        };
        self.0.lock().iter().filter_map(load).collect()
    }

    /// Whether this process may end, and no peer lose a byte. One that has not been heard for `limit`
    /// does not count.
    pub fn settle(&self, limit: Duration) -> bool {
        self.0.lock().values().filter(|(_, monitor)| !monitor.settle(limit)).count() == 0
    }
}
