//! Opening links, as the channels ask for them.

use std::sync::Arc;
use std::time::Duration;

use halay_core::{Loss, Result};
use halay_transport::Link;
use tokio::time::Instant;

use crate::bulletin::Bulletin;
use crate::control::Event;
use crate::door::Visitor;
use crate::edges::{Errand, Relay, Word};
use crate::handshake::Purpose;
use crate::inquiry::Inquirer;
use crate::links::link_over;
use crate::rendezvous::expiry;
use crate::socket::Socket;

pub struct Linker {
    means: Inquirer,
    bulletin: Arc<Bulletin>,
    peer_timeout: Option<Duration>,
}

impl Linker {
    pub fn new(means: &Inquirer, bulletin: Arc<Bulletin>, peer_timeout: Option<Duration>) -> Self {
        Linker { means: means.clone(), bulletin, peer_timeout }
    }

    pub fn dial(&self, channel: u64, peer: usize) {
        let Inquirer { switchboard, topology, events } = self.means.clone();
        let (rank, local) = (topology.rank(), topology.shares_memory(peer));
        let deadline = self.peer_timeout.map(|timeout| Instant::now() + timeout);
        self.open_link(channel, peer, async move {
            let line = switchboard.reserve(peer, Purpose::Link(channel));
            let relay =
                Relay { from: rank, to: peer, channel, errand: Errand::CallBack, is_astray: false };
            let ask = || _ = events.send(Event::Heard(rank, Word::Relay(relay)));
            Some(tokio::select! {
                socket = switchboard.connect(line, local, ask) => socket,
                () = expiry(deadline) => {
                    let why = "no answer within HALAY_PEER_TIMEOUT";
                    Err(switchboard.unconnected(peer, why, [].into_iter()).losing(peer, Loss::Unreachable))
                }
            })
        });
    }

    pub fn call_back(&self, channel: u64, peer: usize) {
        let switchboard = self.means.switchboard.clone();
        self.open_link(channel, peer, async move {
            switchboard.call_back(peer, Purpose::Link(channel)).await.map(Ok)
        });
    }

    pub fn welcome(&self, visitor: Visitor) {
        if let Some(Visitor { rank, purpose: Purpose::Link(channel), socket }) =
            self.means.switchboard.hand_over(visitor)
        {
            self.open_link(channel, rank, async { Some(Ok(socket)) });
        }
    }

    /// Posts the link over the socket that `connecting` gives, if it gives one.
    fn open_link(
        &self,
        channel: u64,
        peer: usize,
        connecting: impl Future<Output = Option<Result<Socket>>> + Send + 'static,
    ) {
        let (switchboard, bulletin) = (self.means.switchboard.clone(), self.bulletin.clone());
        let crew = self.means.topology.workers.clone();
        tokio::spawn(async move {
            let link: Result<Box<dyn Link>> = match connecting.await {
                None => return,
                Some(Err(error)) => Err(error),
                Some(Ok(socket)) => link_over(socket, (channel, peer), &switchboard, crew)
                    .await
                    .map_err(|error| switchboard.unconnected(peer, &error, [&error].into_iter())),
            };
            bulletin.post_link((channel, peer), link);
        });
    }
}
