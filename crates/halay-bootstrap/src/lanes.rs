//! Opening the further connections over which a TCP link stripes.
//!
//! The end that dialled the link's first connection, its spine, dials these too. The first of
//! them carries the receivers' reports, and the rest data.
//!
//! ```text
//! higher     whether it is the dialler, since a socket that was replaced may leave the other in doubt
//! dialler    how many lanes it will try; 0 ends the exchange
//! listener   a byte, once it is ready for them
//! dialler    a bit for each lane that was proven and is to be used
//! ```

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use halay_core::Log;
use halay_core::settings::Settings;
use halay_transport::MAX_LANES;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::dialler::{CONNECT_TIMEOUT, Path};
use crate::handshake::{Purpose, Refusal};
use crate::insisting::HANDSHAKE_TIMEOUT;
use crate::link_broker::LinkBroker;
use crate::network::{Pair, Source, route};
use crate::rank_info::Endpoint;
use crate::socket::Duplex;
use crate::stream::{Ends, Proven, Stream};

/// What an interface that leads nowhere costs: the first time, and once it has reached nobody.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const LATER_PATIENCE: Duration = Duration::from_millis(20);

/// What a rank has learnt about its pairs of network cards.
pub struct Lanes {
    streams: Option<usize>,
    log: Log,
    /// For one dial. A lane may take two, and its link must open within `HALAY_PEER_TIMEOUT`.
    dial_timeout: Duration,
    /// Whether each pair of addresses that was tried has ever worked.
    tried: Mutex<HashMap<(IpAddr, IpAddr), bool>>,
}

impl Lanes {
    pub fn new(settings: &Settings) -> Self {
        let half = settings.peer_timeout.map_or(Duration::MAX, |timeout| timeout / 2);
        Lanes {
            streams: settings.tcp_streams,
            log: Log(settings.log),
            dial_timeout: HANDSHAKE_TIMEOUT.min(half),
            tried: Mutex::default(),
        }
    }
}

impl LinkBroker {
    /// The names, at both ends, of the interfaces that links to `peer` will use. The end that did
    /// not dial `connection` gives only its own.
    pub async fn prove_interfaces(&self, peer: usize, connection: Ends) -> Vec<String> {
        let first = self.pair_of(peer, connection);
        let mut ends = vec![first.near.interface.clone()];
        if self.has_dialled(connection) {
            let mut pairs = self.pairs_beside(peer, &first);
            let prove = async |pair| self.dial_lane(peer, pair, false, Purpose::Probe).await;
            let mut proofs = join_all(pairs.iter().map(prove)).await.into_iter();
            pairs.retain(|_| proofs.next().flatten().is_some());
            let used = pairs.iter().filter(|pair| pair.keeps_up_with(pairs.iter().chain([&first])));
            ends.extend(
                used.flat_map(|pair| [&pair.near, &pair.far]).map(|end| end.interface.clone()),
            );
        }
        ends.retain(|name| !name.is_empty());
        ends
    }

    /// The lanes of the link whose first connection is `spine`. Both ends call this.
    pub async fn open_lanes(
        self: &Arc<Self>,
        (peer, channel): (usize, u64),
        spine: &mut Stream,
        cores: usize,
        is_encrypted: bool,
    ) -> io::Result<Vec<Stream>> {
        let (ends, spine) = (spine.ends().ok_or(io::ErrorKind::NotConnected)?, spine.io());
        let is_dialler = match self.rank() > peer {
            true => spine
                .write_u8(self.has_dialled(ends).into())
                .await
                .map(|()| self.has_dialled(ends))?,
            false => spine.read_u8().await? == 0,
        };
        let keep = |lane, socket, home| {
            self.keep((peer, Purpose::Lane(channel, lane)), socket, is_encrypted, home)
        };
        if !is_dialler {
            let lanes = self.receive_lanes(peer, channel, spine).await?;
            return lanes.into_iter().map(|(lane, socket)| keep(lane, socket, None)).collect();
        }
        let first = self.pair_of(peer, ends);
        let plan = self.plan_lanes(peer, &first, cores);
        spine.write_u8(plan.len() as u8).await?;
        if plan.is_empty() {
            return spine.flush().await.map(|()| Vec::new());
        }
        spine.read_u8().await?;
        let dial = async |(lane, pair): (u8, &Pair)| {
            let (purpose, is_first) =
                (Purpose::Lane(channel, lane), pair.far.address == first.far.address);
            let socket = match self.dial_lane(peer, pair, is_first, purpose).await {
                // A card that has worked may come back, and the lane then moves to it.
                None if self.has_worked(pair) => self.dial_lane(peer, &first, true, purpose).await,
                socket => socket,
            };
            Some((lane, pair.clone(), socket?))
        };
        let mut lanes: Vec<_> =
            join_all((0..).zip(&plan).map(dial)).await.into_iter().flatten().collect();
        let proven: Vec<_> = lanes.iter().map(|(_, pair, _)| pair.clone()).collect();
        lanes.retain(|(lane, pair, _)| {
            *lane == 0 || pair.keeps_up_with(proven.iter().chain([&first]))
        });
        let adds_to_spine = |(_, pair, _): &(u8, Pair, _)| pair.far.address != first.far.address;
        if lanes.len() < 2 || lanes.len() == 2 && !adds_to_spine(&lanes[1]) {
            lanes.clear();
        }
        spine.write_u32_le(lanes.iter().map(|(lane, ..)| 1 << lane).sum()).await?;
        spine.flush().await?;
        let home = |pair: Pair| Some([pair.near.address, pair.far.address]);
        lanes.into_iter().map(|(lane, pair, socket)| keep(lane, socket, home(pair))).collect()
    }

    async fn receive_lanes(
        &self,
        peer: usize,
        channel: u64,
        spine: &mut dyn Duplex,
    ) -> io::Result<Vec<(u8, Proven)>> {
        let planned = spine.read_u8().await?.min(MAX_LANES as u8);
        if planned == 0 {
            return Ok(Vec::new());
        }
        let lines: Vec<_> =
            (0..planned).map(|lane| self.reserve(peer, Purpose::Lane(channel, lane))).collect();
        spine.write_u8(0).await?;
        let (chosen, mut lanes) = (spine.read_u32_le().await?, Vec::new());
        // One that broke before it got here is dialled again, like any other.
        for (lane, line) in (0..).zip(lines).filter(|(lane, _)| chosen >> lane & 1 == 1) {
            lanes.push((lane, line.answered().await));
        }
        Ok(lanes)
    }

    /// A pair for each lane, with unlike pairs side by side. It is empty if the spine is enough.
    fn plan_lanes(&self, peer: usize, first: &Pair, cores: usize) -> Vec<Pair> {
        let pairs = [vec![first.clone()], self.pairs_beside(peer, first)].concat();
        let streams = |pair: &Pair| self.lanes.streams.unwrap_or_else(|| pair.streams(cores));
        let layer = |layer| pairs.iter().filter(move |pair| streams(pair) > layer);
        let data = (0..MAX_LANES).flat_map(layer);
        let plan: Vec<_> = [first].into_iter().chain(data).take(MAX_LANES).cloned().collect();
        if plan.len() == 2 { Vec::new() } else { plan }
    }

    fn pairs_beside(&self, peer: usize, first: &Pair) -> Vec<Pair> {
        if first.far.address.ip().is_loopback() {
            return Vec::new();
        }
        let mut pairs =
            self.dialler.network.pairs_beside(first, &self.infos[peer].endpoints, route);
        pairs.retain(|pair| self.lanes.tried.lock().get(&addresses(pair)) != Some(&false));
        pairs
    }

    /// `is_first` says that the spine has shown `pair` to work.
    async fn dial_lane(
        &self,
        peer: usize,
        pair: &Pair,
        is_first: bool,
        purpose: Purpose,
    ) -> Option<Proven> {
        let near = pair.near.address.ip();
        let best_so_far = (self.lanes.tried.lock().iter())
            .filter_map(|(&(tried, _), &worked)| (tried == near).then_some(worked))
            .max();
        let patience = match best_so_far {
            _ if is_first => CONNECT_TIMEOUT,
            Some(false) => LATER_PATIENCE,
            _ => FIRST_PATIENCE,
        };
        let path = Path::Tcp(pair.far.clone(), Ok(Source::From(near)));
        let outcome = timeout(
            self.lanes.dial_timeout,
            self.dialler.persist(peer, &path, purpose.into(), patience),
        )
        .await;
        *self.lanes.tried.lock().entry(addresses(pair)).or_default() |=
            matches!(outcome, Ok(Ok(_)));
        match outcome.ok()? {
            Ok(socket) => return Some(socket),
            Err(refusal @ Refusal::Mtu) => {
                let label = |rank: usize| self.infos[rank].label(rank);
                let (own, other, name) = (label(self.rank()), label(peer), &pair.near.interface);
                self.lanes
                    .log
                    .warn(format_args!("{own} does without {name} to {other}: {refusal}"));
            }
            Err(_) => {}
        }
        None
    }

    fn has_worked(&self, pair: &Pair) -> bool {
        self.lanes.tried.lock().get(&addresses(pair)) == Some(&true)
    }

    fn pair_of(&self, peer: usize, [near, far]: Ends) -> Pair {
        let own = self.dialler.network.with_address(near.ip());
        let theirs = self.infos[peer].endpoints.iter().rfind(|endpoint| endpoint.address == far);
        Pair {
            near: own.map_or_else(|| Endpoint::at("", near), |own| own.endpoint(0)),
            far: theirs.cloned().unwrap_or_else(|| Endpoint::at("", far)),
        }
    }
}

fn addresses(pair: &Pair) -> (IpAddr, IpAddr) {
    (pair.near.address.ip(), pair.far.address.ip())
}
