//! Opening links, as the channels ask for them.

use std::sync::Arc;
use std::time::Duration;

use halay_core::{Loss, Result};
use halay_transport::Link;
use tokio::time::Instant;

use crate::acceptor::Accepted;
use crate::control::Event;
use crate::edges::{EdgeMessage, Relay, RelayRequest};
use crate::handshake::Purpose;
use crate::inquiry::Inquirer;
use crate::links::link_over;
use crate::rendezvous::expiry;
use crate::shared_state::SharedState;
use crate::socket::Socket;

pub struct Linker {
    means: Inquirer,
    shared_state: Arc<SharedState>,
    peer_timeout: Option<Duration>,
}

impl Linker {
    pub fn new(
        means: &Inquirer,
        shared_state: Arc<SharedState>,
        peer_timeout: Option<Duration>,
    ) -> Self {
        Linker { means: means.clone(), shared_state, peer_timeout }
    }

    pub fn dial(&self, channel: u64, peer: usize) {
        let Inquirer { link_broker, topology, events } = self.means.clone();
        let (rank, local) = (topology.rank(), topology.shares_memory(peer));
        let deadline = self.peer_timeout.map(|timeout| Instant::now() + timeout);
        self.open_link(channel, peer, async move {
            let line = link_broker.reserve(peer, Purpose::Link(channel));
            let relay =
                Relay { from: rank, to: peer, channel, relay_request: RelayRequest::CallBack, is_astray: false };
            let ask = || _ = events.send(Event::Heard(rank, EdgeMessage::Relay(relay)));
            Some(tokio::select! {
                socket = link_broker.connect(line, local, ask) => socket,
                () = expiry(deadline) => {
                    let why = "no answer within HALAY_PEER_TIMEOUT";
                    Err(link_broker.unconnected(peer, why, [].into_iter()).losing(peer, Loss::Unreachable))
                }
            })
        });
    }

    pub fn call_back(&self, channel: u64, peer: usize) {
        let link_broker = self.means.link_broker.clone();
        self.open_link(channel, peer, async move {
            link_broker.call_back(peer, Purpose::Link(channel)).await.map(Ok)
        });
    }

    pub fn welcome(&self, visitor: Accepted) {
        if let Some(Accepted { rank, purpose: Purpose::Link(channel), socket }) =
            self.means.link_broker.hand_over(visitor)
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
        let (link_broker, shared_state) =
            (self.means.link_broker.clone(), self.shared_state.clone());
        let workers = self.means.topology.workers.clone();
        tokio::spawn(async move {
            let link: Result<Box<dyn Link>> = match connecting.await {
                None => return,
                Some(Err(error)) => Err(error),
                Some(Ok(socket)) => link_over(socket, (channel, peer), &link_broker, workers)
                    .await
                    .map_err(|error| link_broker.unconnected(peer, &error, [&error].into_iter())),
            };
            shared_state.post_link((channel, peer), link);
        });
    }
}
