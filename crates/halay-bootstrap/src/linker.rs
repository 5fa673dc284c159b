//! Opening links, as the channels ask for them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use halay_core::Result;
use halay_core::settings::Encryption;
use halay_transport::shm::ShmLink;
use halay_transport::{Link, MAX_LANES, StripedLink};

use crate::ENCRYPTED;
use crate::acceptor::Accepted;
use crate::control::Event;
use crate::edges::{EdgeMessage, Relay, RelayRequest};
use crate::handshake::Purpose;
use crate::inquiry::Inquirer;
use crate::shared_memory::{accept_memory, offer_memory};
use crate::shared_state::SharedState;
use crate::stream::{Proven, Stream};

#[derive(Clone)]
pub struct Linker {
    pub means: Inquirer,
    pub shared_state: Arc<SharedState>,
    /// How long a peer may be out of reach.
    pub patience: Duration,
    pub encryption: Encryption,
}

impl Linker {
    pub fn dial(&self, channel: u64, peer: usize) {
        let (Inquirer { link_broker, topology, events }, patience) =
            (self.means.clone(), self.patience);
        let (rank, local) = (topology.rank(), topology.shares_memory(peer));
        self.open_link(channel, peer, async move {
            let line = link_broker.reserve(peer, Purpose::Link(channel));
            let relay_request = RelayRequest::CallBack;
            let relay = Relay { from: rank, to: peer, channel, relay_request, is_astray: false };
            let ask = || _ = events.send(Event::Heard(rank, EdgeMessage::Relay(relay)));
            Some(link_broker.connect(line, local, Some(patience), ask).await)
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

    /// Posts the link over the socket that `connecting` gives, if it gives a link's first.
    fn open_link(
        &self,
        channel: u64,
        peer: usize,
        connecting: impl Future<Output = Option<Result<Proven>>> + Send + 'static,
    ) {
        let linker = self.clone();
        tokio::spawn(async move {
            let Inquirer { link_broker, topology, .. } = &linker.means;
            let is_private = channel & ENCRYPTED != 0 && !topology.shares_host(peer);
            let link = match connecting.await {
                None => return,
                Some(Err(error)) => Err(error),
                Some(Ok(socket)) => {
                    let key = (peer, Purpose::Link(channel));
                    let Some(socket) = link_broker.connections.offer(key, socket) else { return };
                    let link = linker.link_over(socket, channel, peer, is_private).await;
                    link.map_err(|error| {
                        link_broker.unconnected(peer, &error, [&error].into_iter())
                    })
                }
            };
            match is_private {
                true => linker.shared_state.post_link((channel, peer), link),
                false => linker.shared_state.upgrade_and_post_link((channel, peer), link),
            }
        });
    }

    /// Over a Unix socket the link is shared memory, which the higher rank makes.
    async fn link_over(
        &self,
        socket: Proven,
        channel: u64,
        peer: usize,
        is_private: bool,
    ) -> io::Result<Box<dyn Link>> {
        let Inquirer { link_broker, topology, .. } = &self.means;
        let verbs = link_broker.verbs.get().filter(|verbs| !is_private && verbs.reaches(peer));
        // The notes that set RDMA up are control, and no tensors.
        let is_encrypted = is_private || verbs.is_some() || self.encryption != Encryption::Off;
        let mut stream =
            link_broker.keep((peer, Purpose::Link(channel)), socket, is_encrypted, None)?;
        if let Stream::Local(mut stream) = stream {
            let segment = match link_broker.rank() > peer {
                true => offer_memory(&mut stream).await?,
                false => accept_memory(&mut stream).await?,
            };
            return Ok(Box::new(ShmLink::new(segment, stream.into_std()?)));
        }
        if let Some(verbs) = verbs
            && let Some(link) = verbs.connect(peer, &mut stream).await?
        {
            return Ok(Box::new(match stream {
                Stream::Local(stream) => link.with_lifeline(stream.into_std()?),
                Stream::Loopback(stream) => link.with_lifeline(stream.into_std()?),
                Stream::Remote(connection, _) => link.with_lifeline(connection.into_lifeline()?),
            }?));
        }
        let (workers, link) = (topology.workers.clone(), (peer, channel));
        let cores = workers.cores().min(MAX_LANES);
        let lanes = link_broker.open_lanes(link, &mut stream, cores, is_encrypted).await?;
        let (spine, mut lanes) = (stream.into_lane()?, lanes.into_iter().map(Stream::into_lane));
        let Some(reports) = lanes.next() else { return Ok(spine) };
        Ok(Box::new(StripedLink::new(spine, reports?, lanes.collect::<io::Result<_>>()?, workers)?))
    }
}
