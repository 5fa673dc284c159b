//! Opening a rank's listeners, and saying how to reach them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use halay_core::settings::{Address, Settings};
use tokio::net::lookup_host;

use crate::card::{Card, Endpoint};
use crate::handshake::random;
use crate::network::{Interface, Network};
use crate::socket::Listener;

/// A host with more addresses offers only its best ones.
const MAX_ENDPOINTS: usize = 16;

/// Where a rank may listen.
pub struct Premises<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub on_one_host: bool,
}

impl Premises<'_> {
    /// A Unix socket and a TCP port: new ones, or those of the card `again`.
    pub async fn listen(&self, again: Option<&Card>) -> io::Result<(Vec<Listener>, Card)> {
        let local_name = match again {
            Some(card) => card.local_name.clone(),
            None => format!("halay-{}", hex::encode(random::<16>()?)),
        };
        let local = Listener::bind_local(&local_name)?;
        let tcp = match again.and_then(|card| card.port) {
            Some(port) => self.bind(port),
            None => self.bind_free_port(),
        };
        // A job on shared memory needs no TCP, so lacking it is an error only once a link does.
        let tcp = if self.on_one_host { tcp.ok() } else { Some(tcp?) };

        let mut card = Card::of_this_process(local_name);
        card.port = tcp.as_ref().and_then(Listener::port);
        if let Some(port) = card.port.filter(|_| !self.on_one_host) {
            card.endpoints = self.advertised(port).await?;
            card.endpoints.extend(endpoints(&self.network.allowed, port));
            card.barred = endpoints(&self.network.barred, port).collect();
            card.filter.clone_from(&self.network.filter);
        }
        Ok((tcp.into_iter().chain([local]).collect(), card))
    }

    /// The listener for a coordinator's address. Off loopback, the host's name plays no part: it may
    /// resolve to loopback here, or to an address that is forwarded here.
    pub async fn listen_at(&self, coordinator: &Address) -> io::Result<Listener> {
        match coordinator {
            Address::Local(name) => Listener::bind_local(name),
            Address::Network(host, port) if self.on_one_host => {
                let first =
                    lookup_host((host.as_str(), *port)).await?.min_by_key(SocketAddr::is_ipv6);
                Listener::bind_network(
                    first.ok_or_else(|| io::Error::other("the name has no address"))?,
                )
            }
            Address::Network(_, port) => Listener::bind_everywhere(*port),
        }
    }

    fn bind(&self, port: u16) -> io::Result<Listener> {
        if self.on_one_host {
            Listener::bind_network((Ipv4Addr::LOCALHOST, port).into())
        } else {
            Listener::bind_everywhere(port)
        }
    }

    fn bind_free_port(&self) -> io::Result<Listener> {
        let Some(ports) = &self.settings.ports else { return self.bind(0) };
        let taken = |bound: &io::Result<_>| {
            bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        ports.clone().map(|port| self.bind(port)).find(|bound| !taken(bound)).unwrap_or_else(|| {
            Err(io::Error::other(format!(
                "every port of HALAY_PORTS={}-{} is taken; a host needs one for each of its ranks, and \
                 rank 0's host one more",
                ports.start(),
                ports.end(),
            )))
        })
    }

    async fn advertised(&self, own_port: u16) -> io::Result<Vec<Endpoint>> {
        let Some((host, port)) = &self.settings.advertise else { return Ok(Vec::new()) };
        let found = lookup_host((host.as_str(), port.unwrap_or(own_port))).await;
        let found =
            found.map_err(|error| io::Error::other(format!("HALAY_ADVERTISE={host}: {error}")))?;
        let endpoint = |address| Endpoint::at("HALAY_ADVERTISE", address);
        Ok(found.take(MAX_ENDPOINTS).map(endpoint).collect())
    }
}

fn endpoints(interfaces: &[Interface], port: u16) -> impl Iterator<Item = Endpoint> {
    interfaces.iter().take(MAX_ENDPOINTS).map(move |interface| interface.endpoint(port))
}
