//! Finding a path to one rank: its addresses race, best first, and the first to be proven wins.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use crate::handshake::{self, Credentials, Purpose, Refusal, Request};
use crate::network::{Network, Source, route};
use crate::rank_info::{Endpoint, RankInfo};
use crate::socket::Socket;
use crate::stream::Proven;

/// Each address gets this much of a lead over the next, which is what a dead one costs.
pub const LEAD: Duration = Duration::from_millis(50);
/// Time for the kernel to send its first packet three times.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ADVICE_TIMEOUT: Duration = Duration::from_secs(2);
/// A listener that is swamped drops handshakes, or has no room in its queue.
const REDIALS: u32 = 5;
const FIRST_REDIAL: Duration = Duration::from_millis(10);

pub struct Dialler {
    pub credentials: Credentials,
    pub network: Network,
    /// For each other host, the address that last won.
    winners: Mutex<HashMap<(String, u64), IpAddr>>,
}

/// One way to a listener.
#[derive(Clone)]
pub enum Path {
    Local(String),
    Tcp(Endpoint, Result<Source, &'static str>),
}

/// What became of each path.
pub struct Unreached(pub Vec<(Path, Refusal)>);

impl Dialler {
    pub fn new(credentials: Credentials, network: Network) -> Self {
        Dialler { credentials, network, winners: Mutex::default() }
    }

    /// Dials `peer` over its Unix socket if `local`, and else over TCP.
    pub async fn dial(
        &self,
        peer: usize,
        info: &RankInfo,
        local: bool,
        purpose: Purpose,
    ) -> Result<Proven, Unreached> {
        let socket = self.race(peer, self.paths_to(info, local), purpose).await?;
        if let Some([_, far]) = socket.ends {
            self.winners.lock().insert((info.kernel.clone(), info.namespace), far.ip());
        }
        Ok(socket)
    }

    /// Best first.
    pub fn paths_to(&self, info: &RankInfo, local: bool) -> Vec<Path> {
        if local {
            return vec![Path::Local(info.local_name.clone())];
        }
        let winner = self.winners.lock().get(&(info.kernel.clone(), info.namespace)).copied();
        let mut endpoints = info.endpoints.clone();
        endpoints.sort_by_key(|endpoint| Some(endpoint.address.ip()) != winner);
        let loopback = info
            .port
            .filter(|_| info.may_share_this_host())
            .map(|port| Endpoint::at("lo", (Ipv4Addr::LOCALHOST, port).into()));
        let endpoints = loopback.into_iter().chain(endpoints);
        endpoints.map(|endpoint| self.path(endpoint, &self.network)).collect()
    }

    /// Returns the first connection to be proven. The rest are dropped.
    pub async fn race(
        &self,
        peer: usize,
        paths: Vec<Path>,
        purpose: Purpose,
    ) -> Result<Proven, Unreached> {
        let run = |(place, path): (u32, Path)| async move {
            if place > 0 {
                sleep(LEAD * place).await;
            }
            let outcome = self.persist(peer, &path, purpose.into(), CONNECT_TIMEOUT).await;
            outcome.map_err(|refusal| (path, refusal))
        };
        let mut attempts: FuturesUnordered<_> = (0..).zip(paths).map(run).collect();
        let mut failures = Vec::new();
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Ok(socket) => return Ok(socket),
                Err(failure) => failures.push(failure),
            }
        }
        Err(Unreached(failures))
    }

    /// Says why `peer` was not reached and what to change.
    pub async fn advise(&self, info: &RankInfo, unreached: &Unreached) -> String {
        let has_answered = unreached.is_final() || unreached.is_refused();
        if let Some(filter) = info.filter.as_ref().or(self.network.filter.as_ref())
            && !has_answered
            && let Ok(Some(names)) = timeout(ADVICE_TIMEOUT, self.answering_interfaces(info)).await
        {
            return format!(
                "under {filter}, {unreached}; {names} works: unset the filter or use HALAY_IFACE={names}"
            );
        }
        if unreached.is_final() {
            return unreached.to_string();
        }
        format!(
            "{unreached}; check that it runs; behind a firewall, open some ports and set HALAY_PORTS; \
             in containers, use host networking, or publish the ports and set HALAY_ADVERTISE"
        )
    }

    /// The interfaces at both ends of a path, in or outside the filters, on which a host answers.
    /// Nothing listens on a barred address, so a refusal counts.
    async fn answering_interfaces(&self, info: &RankInfo) -> Option<String> {
        let everything = Network {
            allowed: [&self.network.allowed[..], &self.network.barred].concat(),
            ..Network::default()
        };
        let attempt = async |endpoint: &Endpoint| {
            let outcome = self.path(endpoint.clone(), &everything).connect().await;
            outcome.err().is_none_or(|error| is_refused(&error)).then(|| endpoint.clone())
        };
        let mut attempts: FuturesUnordered<_> =
            info.endpoints.iter().chain(&info.barred).map(attempt).collect();
        let far = loop {
            if let Some(answered) = attempts.next().await? {
                break answered;
            }
        };
        let near = route(far.address).and_then(|own| self.network.name_of(own));
        let near = near.filter(|name| *name != far.interface);
        Some(Vec::from_iter([&far.interface[..]].into_iter().chain(near)).join(","))
    }

    fn path(&self, endpoint: Endpoint, network: &Network) -> Path {
        let source = match network.name_of(endpoint.address.ip()) {
            // Every host with Docker has 172.17.0.1.
            Some(_) => Err("this host has the same address"),
            None => network.source_for(endpoint.address.ip()),
        };
        Path::Tcp(endpoint, source)
    }

    /// Proves one path. `patience` is for the other kernel's answer, however busy its rank is.
    pub async fn persist(
        &self,
        peer: usize,
        path: &Path,
        request: Request,
        patience: Duration,
    ) -> Result<Proven, Refusal> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        let mut redials = 0;
        loop {
            let attempt = async {
                let connecting = timeout(patience, path.connect());
                let socket = connecting.await.map_err(|_| io::Error::other("no answer"))??;
                self.shake_hands(peer, socket, request).await
            };
            match attempt.await {
                Err(Refusal::Io(error))
                    if redials < REDIALS
                        && matches!(
                            error.kind(),
                            WouldBlock | UnexpectedEof | ConnectionReset | BrokenPipe
                        ) =>
                {
                    sleep(FIRST_REDIAL * (1 << redials)).await;
                    redials += 1;
                }
                outcome => return self.await_choice(peer, outcome?, request).await,
            }
        }
    }

    /// Proves a socket that has connected, and waits for it to be chosen if it must be.
    pub async fn prove(
        &self,
        peer: usize,
        socket: Socket,
        request: Request,
    ) -> Result<Proven, Refusal> {
        self.await_choice(peer, self.shake_hands(peer, socket, request).await?, request).await
    }

    async fn await_choice(
        &self,
        peer: usize,
        mut proven: Proven,
        request: Request,
    ) -> Result<Proven, Refusal> {
        if request.is_chosen_by(peer, self.credentials.rank) {
            proven.socket.io().read_u8().await?;
        }
        Ok(proven)
    }

    async fn shake_hands(
        &self,
        peer: usize,
        mut socket: Socket,
        request: Request,
    ) -> Result<Proven, Refusal> {
        let (own, ends, is_within_host) =
            (&self.credentials, socket.ends(), socket.is_within_host());
        let keys = handshake::dial(socket.io(), own, peer, request, is_within_host).await?;
        if matches!(socket, Socket::Network(_)) {
            handshake::send_trial(socket.io()).await?;
        }
        Ok(Proven { socket, ends, keys, awaits_choice: request.is_chosen_by(own.rank, peer) })
    }
}

fn is_refused(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

impl Path {
    /// To an address that the user gave, which no filter governs.
    pub fn given(address: SocketAddr) -> Self {
        Path::Tcp(Endpoint::at("", address), Ok(Source::Any))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        if let Path::Tcp(endpoint, _) = self { Some(endpoint.address) } else { None }
    }

    /// A socket that proves nothing yet.
    pub async fn connect(&self) -> io::Result<Socket> {
        match self {
            Path::Local(name) => Socket::connect_local(name).await,
            Path::Tcp(endpoint, source) => {
                Socket::connect_network(endpoint.address, source.map_err(io::Error::other)?).await
            }
        }
    }
}

impl Unreached {
    /// Whether some listener answered and was wrong for us, so that trying again is of no use.
    pub fn is_final(&self) -> bool {
        self.0.iter().any(|(_, refusal)| !matches!(refusal, Refusal::Io(_)))
    }

    /// Whether some host said that nothing listens there.
    pub fn is_refused(&self) -> bool {
        self.errors().any(is_refused)
    }

    pub fn errors(&self) -> impl Iterator<Item = &io::Error> {
        self.0.iter().filter_map(
            |(_, refusal)| if let Refusal::Io(error) = refusal { Some(error) } else { None },
        )
    }
}

impl fmt::Display for Unreached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("it offers no address");
        }
        for (index, (path, refusal)) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "; " })?;
            match path {
                Path::Local(_) => write!(f, "{refusal}")?,
                Path::Tcp(Endpoint { interface, address, .. }, _) if interface.is_empty() => {
                    write!(f, "{address}: {refusal}")?
                }
                Path::Tcp(Endpoint { interface, address, .. }, _) => {
                    write!(f, "{interface} {address}: {refusal}")?
                }
            }
        }
        Ok(())
    }
}
