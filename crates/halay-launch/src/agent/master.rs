//! The agents' part in choosing `MASTER_ADDR` and `MASTER_PORT`, where PyTorch's rank 0 listens.
//!
//! The first host's agent reserves a port. Until its ranks start, it also answers there with a
//! random token, so that the other agents can tell which of its addresses lead to it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use halay_bootstrap::{Agent, Environment};
use halay_core::settings::Settings;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use crate::clock::{Timer, expiry};
use crate::protocol::{Changes, MasterOffer};
use crate::system::random_hex;

/// PyTorch's own, for a host that cannot bind any.
const DEFAULT_PORT: u16 = 29500;
const MAX_ADDRESSES: usize = 16;
const BACKLOG: u32 = 4096;
/// Time for the kernel to send a first packet twice.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Once an address has answered, better ones have this long. It is what a dead one costs.
const LEAD: Duration = Duration::from_millis(50);

/// Keeps other jobs off the port until it is dropped.
pub struct Reservation {
    _socket: Option<TcpSocket>,
    answering: JoinSet<()>,
}

impl Reservation {
    /// `variables` are the ranks', and `port` is the user's choice.
    pub fn make(variables: Changes, port: Option<u16>, is_probed: bool) -> (Self, MasterOffer) {
        let mut environment = Environment::of_this_process();
        environment.0.extend(variables.into_iter().map(|(name, value)| {
            (name.to_string_lossy().into(), value.unwrap_or_default().to_string_lossy().into())
        }));
        let own = (environment.0.iter())
            .filter(|(name, _)| name == "HALAY_PORTS" || name == "HALAY_ADVERTISE");
        let settings = Settings::parse(own.cloned()).unwrap_or_default();
        let socket = match port {
            Some(port) => reserve(port).ok(),
            // Ranks take their own ports from the low end.
            None => (settings.ports.into_iter().flatten().rev().chain([0]))
                .find_map(|port| reserve(port).ok()),
        };
        let reserved = socket.as_ref().and_then(|socket| Some(socket.local_addr().ok()?.port()));
        let port = port.or(reserved).unwrap_or(DEFAULT_PORT);

        let mut own = if is_probed { Agent::allowed_addresses(&environment) } else { Vec::new() };
        // Scripts write "{MASTER_ADDR}:{MASTER_PORT}", which an IPv6 address would garble.
        own.sort_by_key(IpAddr::is_ipv6);
        own.truncate(MAX_ADDRESSES);
        if own.is_empty() {
            own.push(Ipv4Addr::LOCALHOST.into());
        }
        let token = random_hex::<16>().unwrap_or_default();
        let listeners = own.iter().filter(|_| is_probed).flat_map(|&ip| listen((ip, port).into()));
        let answering = listeners.map(|listener| answer(listener, token.clone())).collect();
        let advertised = settings.advertise.filter(|_| is_probed).map(|(host, _)| host);
        let addresses = advertised.into_iter().chain(own.iter().map(IpAddr::to_string)).collect();
        (Reservation { _socket: socket, answering }, MasterOffer { addresses, port, token })
    }

    /// Leaves the port for a rank to listen on.
    pub fn stop_answering(&mut self) {
        self.answering.abort_all();
    }
}

/// The places in the offer of the addresses that lead from here to the agent that made it.
pub async fn probe(MasterOffer { addresses, port, token }: MasterOffer) -> Vec<usize> {
    let dial = |(place, address): (usize, String)| {
        let token = token.clone();
        async move {
            let mut heard = vec![0; token.len()];
            TcpStream::connect((address, port)).await.ok()?.read_exact(&mut heard).await.ok()?;
            (heard == token.as_bytes()).then_some(place)
        }
    };
    let mut calls: JoinSet<_> = addresses.into_iter().enumerate().map(dial).collect();
    let (mut reached, mut timer) = (Vec::new(), Timer::new(PROBE_TIMEOUT));
    while !reached.contains(&0) {
        let ended = tokio::select! {
            biased;
            ended = calls.join_next() => ended,
            () = expiry(Some(&mut timer)) => None,
        };
        let Some(ended) = ended else { break };
        if let Ok(Some(place)) = ended {
            if reached.is_empty() {
                timer = Timer::new(LEAD);
            }
            reached.push(place);
        }
    }
    reached
}

/// The kernel gives a bound port to nobody who asks for a free one, nor to another launcher's plain
/// `bind`. A server that asks for it with `SO_REUSEADDR`, as PyTorch's does, still gets it.
fn reserve(port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::UNSPECIFIED, port).into())?;
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn answer(listener: TcpListener, token: String) {
    while let Ok((mut caller, _)) = listener.accept().await {
        let _ = caller.write_all(token.as_bytes()).await;
    }
}
