//! Which of this host's interfaces a job may use, and in what order to try them.

mod account;
mod cards;
mod filters;
mod grammars;
mod pairs;

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;

pub use account::account;
use halay_core::Log;
use ipnet::IpNet;
pub use pairs::{Pair, route};

use crate::Environment;
use crate::rank_info::Endpoint;

/// Bridges, which seldom lead to another host, and tunnels, which run over some other interface.
const VIRTUAL_PREFIXES: &str =
    "docker virbr br- veth cni podman lxdbr flannel cali cilium kube- vxlan weave tun tailscale wg";

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub net: IpNet,
}

/// This host's interfaces, loopback aside.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// Best first.
    pub allowed: Vec<Interface>,
    pub barred: Vec<Interface>,
    /// The settings that did the barring, as the user wrote them.
    pub filter: Option<String>,
}

/// How this host may dial an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// From wherever the routes say.
    Any,
    From(IpAddr),
}

impl Network {
    /// The error finishes a sentence that starts with the host.
    pub fn survey(environment: &Environment, log: Log) -> Result<Self, String> {
        let (network, conflicts) = Network::choose(Interface::running()?, environment)?;
        conflicts.iter().for_each(|conflict| log.warn(conflict));
        Ok(network)
    }

    /// Also returns a line for each filter that was overruled.
    fn choose(
        mut present: Vec<Interface>,
        environment: &Environment,
    ) -> Result<(Self, Vec<String>), String> {
        // NCCL's preferences, as an order: what it would leave out is only tried later.
        present
            .sort_by_key(|interface| (!interface.name.starts_with("ib"), interface.is_virtual()));
        let verdict = filters::apply(&present, environment)?;
        let (obeyed, conflicts) = (verdict.obeyed(), verdict.conflicts());
        let mut allowed = verdict.allowed;
        allowed.retain(|interface| !interface.is_loopback());
        present.retain(|interface| !interface.is_loopback() && !allowed.contains(interface));
        let filter = (!obeyed.is_empty()).then(|| obeyed.join(" and "));
        Ok((Network { allowed, barred: present, filter }, conflicts))
    }

    /// How to dial `target` within the filters, or why not to.
    pub fn source_for(&self, target: IpAddr) -> Result<Source, &'static str> {
        let leads_there = |interface: &&Interface| interface.net.contains(&target);
        let same_family =
            |interface: &&Interface| interface.net.addr().is_ipv4() == target.is_ipv4();
        if target.is_loopback() {
            return Ok(Source::Any);
        }
        if self.filter.is_none() {
            return self
                .allowed
                .iter()
                .find(same_family)
                .map(|_| Source::Any)
                .ok_or("no address of that family here");
        }
        match (self.allowed.iter().find(leads_there), self.barred.iter().find(leads_there)) {
            (Some(direct), _) => Ok(Source::From(direct.net.addr())),
            (None, Some(_)) => Err("the filter bars the interface that leads there"),
            (None, None) => match self.allowed.iter().find(same_family) {
                Some(routed) => Ok(Source::From(routed.net.addr())),
                None => Err("the filter allows no address of that family here"),
            },
        }
    }

    /// The interface that has `address`.
    pub fn with_address(&self, address: IpAddr) -> Option<&Interface> {
        let mut all = self.allowed.iter().chain(&self.barred);
        all.find(|interface| interface.net.addr() == address.to_canonical())
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        self.with_address(address).map(|interface| interface.name.as_str())
    }
}

impl Interface {
    pub fn endpoint(&self, port: u16) -> Endpoint {
        let (interface, address) = (self.name.clone(), (self.net.addr(), port).into());
        Endpoint { interface, address, mbits_s: pairs::mbits_s(&self.name) }
    }

    /// Fastest first.
    fn running() -> Result<Vec<Self>, String> {
        let mut running: Vec<_> =
            Interface::all()?.into_iter().filter_map(|(found, up)| up.then_some(found)).collect();
        running.sort_by_cached_key(|interface| Reverse(pairs::mbits_s(&interface.name)));
        Ok(running)
    }

    /// Every address of this host, and whether its interface is up.
    fn all() -> Result<Vec<(Self, bool)>, String> {
        let listed = if_addrs::get_if_addrs()
            .map_err(|error| format!("cannot list its interfaces: {error}"))?;
        let convert = |found: if_addrs::Interface| {
            let prefix = match &found.addr {
                if_addrs::IfAddr::V4(address) => address.prefixlen,
                if_addrs::IfAddr::V6(address) => address.prefixlen,
            };
            let (net, up) = (IpNet::new(found.ip(), prefix).ok()?, found.is_oper_up());
            Some((Interface { net, name: found.name }, up))
        };
        Ok(listed.into_iter().filter_map(convert).collect())
    }

    fn is_virtual(&self) -> bool {
        is_virtual(&self.name)
    }

    fn is_loopback(&self) -> bool {
        self.net.addr().is_loopback()
    }

    /// From `name=address/prefix` words.
    #[cfg(test)]
    fn list(line: &str) -> Vec<Self> {
        let pairs = line.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs
            .map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() })
            .collect()
    }
}

fn is_virtual(name: &str) -> bool {
    VIRTUAL_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.net.addr())
    }
}

#[cfg(test)]
mod tests;
