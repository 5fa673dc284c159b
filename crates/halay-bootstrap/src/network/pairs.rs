//! Which of this host's network cards might be joined to which of another's.

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use super::{Interface, Network};
use crate::rank_info::Endpoint;

/// What one connection, served by one core, can be relied on to carry.
const STREAM_MBITS_S: u32 = 25_000;
const MOST_AUTOMATIC_STREAMS: usize = 8;
/// A pair this many times slower than the best is left out, as a management port should be.
const TOO_SLOW: u32 = 4;

/// A way between two hosts.
#[derive(Clone, Debug)]
pub struct Pair {
    pub near: Endpoint,
    pub far: Endpoint,
}

impl Network {
    /// The ways to `endpoints` that share no interface with `first` or with each other. `route`
    /// gives the address from which this host would reach another.
    pub fn pairs_beside(
        &self,
        first: &Pair,
        endpoints: &[Endpoint],
        route: impl Fn(SocketAddr) -> Option<IpAddr>,
    ) -> Vec<Pair> {
        self.add_pairs(vec![first.clone()], endpoints, route).split_off(1)
    }

    /// All ways to `endpoints` that share no interface. Cards in one subnet are paired first, so
    /// that a default route takes no card from its own counterpart.
    pub fn pairs_with(
        &self,
        endpoints: &[Endpoint],
        route: impl Fn(SocketAddr) -> Option<IpAddr>,
    ) -> Vec<Pair> {
        self.add_pairs(self.add_pairs(Vec::new(), endpoints, |_| None), endpoints, route)
    }

    fn add_pairs(
        &self,
        mut pairs: Vec<Pair>,
        endpoints: &[Endpoint],
        route: impl Fn(SocketAddr) -> Option<IpAddr>,
    ) -> Vec<Pair> {
        for far in endpoints.iter().filter(|far| self.name_of(far.address.ip()).is_none()) {
            let is_free = |near: &&Interface| {
                let taken = |pair: &Pair| {
                    pair.near.interface == near.name || pair.far.interface == far.interface
                };
                !near.is_virtual() && !pairs.iter().any(taken)
            };
            let free = || self.allowed.iter().filter(is_free);
            let near = free().find(|near| near.net.contains(&far.address.ip())).or_else(|| {
                let source = route(far.address)?;
                free().find(|near| near.net.addr() == source)
            });
            let pair = near.map(|near| Pair { near: near.endpoint(0), far: far.clone() });
            pairs.extend(pair);
        }
        pairs
    }
}

impl Pair {
    /// That of the slower card, if both report one.
    fn mbits_s(&self) -> Option<u32> {
        Some(self.near.mbits_s?.min(self.far.mbits_s?))
    }

    /// Whether this is fast enough to be of use beside `others`.
    pub fn keeps_up_with<'a>(&self, others: impl Iterator<Item = &'a Pair>) -> bool {
        let best = others.filter_map(Pair::mbits_s).max().unwrap_or(0);
        self.mbits_s().is_none_or(|own| own > best / TOO_SLOW)
    }

    /// The connections that pay, for a rank with this many `cores`.
    pub fn streams(&self, cores: usize) -> usize {
        let needed = self.mbits_s().unwrap_or(0).div_ceil(STREAM_MBITS_S) as usize;
        needed.min(cores).clamp(1, MOST_AUTOMATIC_STREAMS)
    }
}

/// The speed that an interface reports. Many virtual ones report none.
pub fn mbits_s(interface: &str) -> Option<u32> {
    attribute(interface, "speed")
}

pub fn mtu_bytes(interface: &str) -> Option<u32> {
    attribute(interface, "mtu")
}

fn attribute(interface: &str, name: &str) -> Option<u32> {
    let text = fs::read_to_string(format!("/sys/class/net/{interface}/{name}")).ok()?;
    text.trim().parse().ok().filter(|&number| number > 0)
}

/// Asks the kernel for its route to `target`. Nothing is sent.
pub fn route(target: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoints(line: &str) -> Vec<Endpoint> {
        Interface::list(line).iter().map(|interface| interface.endpoint(1)).collect()
    }

    #[test]
    fn each_card_is_in_one_pair_at_most() {
        let own = "a=10.0.0.1/24 b=10.1.0.1/24 b=fd01::1/64 c=10.1.0.11/24 d=10.3.1.1/24 \
                   docker0=172.17.0.1/16 flannel.1=10.244.0.0/16";
        let theirs = "p=10.0.0.2/24 q=10.1.0.2/24 q=fd01::2/64 r=10.1.0.12/24 s=10.3.2.1/24 \
                      t=10.9.0.2/24 barred=10.8.0.2/24 docker0=172.17.0.1/16 vx=10.244.1.0/16";
        let (allowed, barred) = (Interface::list(own), Interface::list("e=10.8.0.1/24"));
        let (network, theirs) = (Network { allowed, barred, filter: None }, endpoints(theirs));
        let route = |target: SocketAddr| match target.to_string().as_str() {
            "10.3.2.1:1" => "10.3.1.1".parse().ok(),
            "10.8.0.2:1" => "10.8.0.1".parse().ok(),
            _ => "10.0.0.1".parse().ok(),
        };
        let first = Pair { near: endpoints(own).remove(0), far: theirs[0].clone() };
        let names = |pair: &Pair| format!("{}-{}", pair.near.interface, pair.far.interface);
        let pairs: Vec<_> =
            network.pairs_beside(&first, &theirs, route).iter().map(names).collect();
        assert_eq!(pairs, ["b-q", "c-r", "d-s"]);
    }

    #[test]
    fn speeds_decide_the_streams_and_which_pairs_are_used() {
        let end = |mbits_s| Endpoint { mbits_s, ..endpoints("a=10.0.0.1/24").remove(0) };
        let pairs = [Some(1_000), Some(25_000), Some(40_000), Some(400_000), None]
            .map(|speed| Pair { near: end(Some(100_000)), far: end(speed) });
        assert_eq!(pairs.each_ref().map(|pair| pair.streams(16)), [1, 1, 2, 4, 1]);
        assert_eq!(pairs[3].streams(1), 1);
        let used = pairs.each_ref().map(|pair| pair.keeps_up_with(pairs.iter()));
        assert_eq!(used, [false, false, true, true, true]);
    }
}
