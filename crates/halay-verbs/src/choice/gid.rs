//! Choosing among a port's addresses. Their indices differ from host to host.
//!
//! On RoCE, a routable GID goes before a link-local one, v2 before v1, and IPv4 before IPv6. This
//! differs from NCCL, which takes the link-local v1 GID of a port that has only IPv6 addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::{Layer, Options, Port};

/// A port offers its peers this many, so that two ends can find a kind that both have.
pub const OFFERED: usize = 4;

/// One entry of a port's table of addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// On RoCE, an IP address of `interface`.
    pub address: Ipv6Addr,
    /// The version of RoCE, unless the kernel withholds it.
    pub version: Option<u8>,
    /// Empty on InfiniBand.
    pub interface: String,
}

impl Gid {
    /// An IPv4 address in its usual form.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    /// The LID by which other InfiniBand subnets reach this port, or 0.
    pub(super) fn floating_lid(&self) -> u16 {
        self.address.segments()[2]
    }

    /// Whether two RoCE addresses can form a connection.
    pub(super) fn is_like(&self, other: &Gid) -> bool {
        let kind = |gid: &Gid| (gid.ip().is_ipv4(), gid.address.is_unicast_link_local());
        kind(self) == kind(other) && self.version.zip(other.version).is_none_or(|(a, b)| a == b)
    }
}

/// The entries that `port` may use, best first.
pub fn candidates(port: &Port, options: &Options) -> Result<Vec<Gid>, String> {
    let at = |index: u32| port.gids.iter().find(|gid| u32::from(gid.index) == index);
    let lacking = |what: String, fix: &str| {
        let table: Vec<_> = port.gids.iter().map(Gid::to_string).collect();
        let table = if table.is_empty() { "nothing".into() } else { table.join(", ") };
        format!("{what}: its GID table has {table}; {fix}")
    };
    if port.layer == Layer::InfiniBand {
        let routable = at(options.routable_gid_index).filter(|gid| gid.floating_lid() != 0);
        let gid = routable
            .or(at(0))
            .ok_or_else(|| lacking("it has no GID 0".into(), "check the subnet manager"))?;
        return Ok(vec![gid.clone()]);
    }
    // No filter sees an interface's link-local address, which goes with its others.
    let is_on_allowed_interface = |gid: &&Gid| {
        let has_it = |(name, address): &(String, IpAddr)| {
            *address == gid.ip() || *name == gid.interface && gid.address.is_unicast_link_local()
        };
        options.interfaces.as_ref().is_none_or(|allowed| allowed.iter().any(has_it))
    };
    let barred =
        || lacking("barred by HALAY_IFACE".into(), "allow its interface, or name it in HALAY_HCA");
    if !port.gids.is_empty() && !port.gids.iter().any(|gid| is_on_allowed_interface(&gid)) {
        return Err(barred());
    }
    if let Some(index) = options.gid_index {
        let fix = "unset the variable, since indices differ between hosts";
        let gid = at(index)
            .ok_or_else(|| lacking(format!("NCCL_IB_GID_INDEX={index} names no GID"), fix))?;
        return is_on_allowed_interface(&gid).then(|| vec![gid.clone()]).ok_or_else(barred);
    }
    let is_allowed = |gid: &&Gid| {
        is_on_allowed_interface(gid)
            && options.range.is_none_or(|range| range.contains(&gid.ip()))
            && options.ipv4.is_none_or(|ipv4| ipv4 == gid.ip().is_ipv4())
            && options.roce_version.zip(gid.version).is_none_or(|(wanted, own)| wanted == own)
    };
    let mut gids: Vec<_> = port.gids.iter().filter(is_allowed).cloned().collect();
    // Routers pass only version 2, and no link-local address.
    gids.sort_by_key(|gid| {
        (gid.address.is_unicast_link_local(), std::cmp::Reverse(gid.version), gid.ip().is_ipv6())
    });
    gids.truncate(OFFERED);
    if gids.is_empty() {
        let fix = "give its interface an address, or check NCCL_IB_ADDR_FAMILY, NCCL_IB_ADDR_RANGE and NCCL_IB_ROCE_VERSION_NUM";
        return Err(lacking("it has no usable GID".into(), fix));
    }
    Ok(gids)
}

/// As in `3 = 10.0.0.5 (v2, eth0)`.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.index, self.ip())?;
        match self.version {
            _ if self.interface.is_empty() => Ok(()),
            Some(version) => write!(f, " (v{version}, {})", self.interface),
            None => write!(f, " ({})", self.interface),
        }
    }
}
