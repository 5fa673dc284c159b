//! Opening a rank's listeners, and saying how to reach them.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use halay_core::settings::{Address, Settings};
use tokio::net::lookup_host;

use crate::handshake::random;
use crate::network::{Interface, Network};
use crate::rank_info::{Endpoint, RankInfo};
use crate::socket::Listener;

/// A host with more addresses offers only its best ones.
const MAX_ENDPOINTS: usize = 16;
/// A port that the kernel picks on one address may be taken on another.
const FREE_PORT_ATTEMPTS: usize = 16;

/// Where a rank may listen.
pub struct ListenScope<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub on_one_host: bool,
}

impl ListenScope<'_> {
    /// A Unix socket and a TCP port: new ones, or those of the info `again`.
    pub async fn listen(&self, again: Option<&RankInfo>) -> io::Result<(Vec<Listener>, RankInfo)> {
        let local_name = match again {
            Some(info) => info.local_name.clone(),
            None => format!("halay-{}", hex::encode(random::<16>()?)),
        };
        let local = Listener::bind_local(&local_name)?;
        let advertised = self.advertised().await?;
        let named: Vec<_> = advertised.iter().map(SocketAddr::ip).collect();
        let tcp = match again.and_then(|info| info.port) {
            Some(port) => self.bind(port, &named),
            None => self.bind_free_port(&named),
        };
        // A job on shared memory needs no TCP, so lacking it is an error only once a link does.
        let tcp = if self.on_one_host { tcp.unwrap_or_default() } else { tcp? };

        let mut info = RankInfo::of_this_process(local_name);
        info.port = tcp.first().and_then(Listener::port);
        if let Some(port) = info.port.filter(|_| !self.on_one_host) {
            let endpoint = |address: SocketAddr| {
                let port = if address.port() == 0 { port } else { address.port() };
                Endpoint::at("HALAY_ADVERTISE", (address.ip(), port).into())
            };
            info.endpoints = advertised.into_iter().map(endpoint).collect();
            info.endpoints.extend(endpoints(&self.network.allowed, port));
            info.barred = endpoints(&self.network.barred, port).collect();
            info.filter.clone_from(&self.network.filter);
        }
        Ok((tcp.into_iter().chain([local]).collect(), info))
    }

    /// The listeners for a coordinator's address. Off loopback, the host's name is not enough: it
    /// may resolve to loopback here, or to an address that is forwarded here.
    pub async fn listen_at(&self, coordinator: &Address) -> io::Result<Vec<Listener>> {
        match coordinator {
            Address::Local(name) => Ok(vec![Listener::bind_local(name)?]),
            Address::Network(host, port) if self.on_one_host => {
                let first =
                    lookup_host((host.as_str(), *port)).await?.min_by_key(SocketAddr::is_ipv6);
                let first = first.ok_or_else(|| io::Error::other("the name has no address"))?;
                Ok(vec![Listener::bind_network(first)?])
            }
            Address::Network(_, port) if self.network.filter.is_none() => self.bind(*port, &[]),
            Address::Network(host, port) => {
                let found = lookup_host((host.as_str(), *port)).await.into_iter().flatten();
                self.bind(*port, &Vec::from_iter(found.map(|address| address.ip())))
            }
        }
    }

    /// One port on loopback, on each address that the filters allow, and on those of this host that
    /// the user has `named` for others to dial.
    fn bind(&self, mut port: u16, named: &[IpAddr]) -> io::Result<Vec<Listener>> {
        if !self.on_one_host && self.network.filter.is_none() {
            return Ok(vec![Listener::bind_everywhere(port)?]);
        }
        let is_own = |address: &IpAddr| {
            address.is_ipv4() && address.is_loopback() || self.network.name_of(*address).is_some()
        };
        let addresses: BTreeSet<_> = (self.network.allowed.iter())
            .map(|interface| interface.net.addr())
            .chain(named.iter().copied().filter(is_own))
            .chain([Ipv4Addr::LOCALHOST.into()])
            .collect();
        let mut listeners = Vec::new();
        for address in addresses {
            match Listener::bind_network((address, port).into()) {
                Ok(listener) => {
                    port = listener.port().unwrap_or(port);
                    listeners.push(listener);
                }
                // Loopback may be down, and a new IPv6 address is not usable at once.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => return Err(error),
            }
        }
        if listeners.is_empty() {
            Err(io::ErrorKind::AddrNotAvailable.into())
        } else {
            Ok(listeners)
        }
    }

    fn bind_free_port(&self, named: &[IpAddr]) -> io::Result<Vec<Listener>> {
        let bind = |port| self.bind(port, named);
        let is_settled = |bound: &io::Result<_>| {
            !bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        let Some(ports) = &self.settings.ports else {
            let bound = (0..FREE_PORT_ATTEMPTS).map(|_| bind(0)).find(is_settled);
            return bound.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()));
        };
        ports.clone().map(bind).find(is_settled).unwrap_or_else(|| {
            Err(io::Error::other(format!(
                "every port of HALAY_PORTS={}-{} is taken; a host needs one for each of its ranks, and \
                 rank 0's host one more",
                ports.start(),
                ports.end(),
            )))
        })
    }

    /// Port 0 stands for the rank's own.
    async fn advertised(&self) -> io::Result<Vec<SocketAddr>> {
        let advertise = self.settings.advertise.as_ref().filter(|_| !self.on_one_host);
        let Some((host, port)) = advertise else { return Ok(Vec::new()) };
        let found = lookup_host((host.as_str(), port.unwrap_or(0))).await;
        let found =
            found.map_err(|error| io::Error::other(format!("HALAY_ADVERTISE={host}: {error}")))?;
        Ok(found.take(MAX_ENDPOINTS).collect())
    }
}

fn endpoints(interfaces: &[Interface], port: u16) -> impl Iterator<Item = Endpoint> {
    interfaces.iter().take(MAX_ENDPOINTS).map(move |interface| interface.endpoint(port))
}
