//! What each kind of filter means. Each function picks from `present`, in the order to try.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::Interface;

pub type Selection = Result<Vec<Interface>, String>;

/// NCCL reads no more entries than this.
const NCCL_ENTRIES: usize = 16;

/// `HALAY_IFACE`: whole names, globs, addresses and CIDRs in the user's order, each with `^` to
/// exclude.
pub fn halay(list: &str, present: &[Interface]) -> Selection {
    let (mut wanted, mut unwanted) = (None::<Vec<Interface>>, Vec::new());
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (pattern, into) = match entry.strip_prefix('^') {
            Some(pattern) => (pattern.trim_start(), &mut unwanted),
            None => (entry, wanted.get_or_insert_default()),
        };
        let net = match pattern.parse::<IpAddr>() {
            Ok(address) => Some(address.into()),
            Err(_) => pattern.contains('/').then(|| cidr(pattern)).transpose()?,
        };
        let glob = WildMatch::new(pattern);
        extend(into, present, |interface| match net {
            Some(net) => net.contains(&interface.net.addr()),
            None => glob.matches(&interface.name),
        });
    }
    Ok(only(&wanted.unwrap_or_else(|| present.to_vec()), |interface| !unwanted.contains(interface)))
}

/// `NCCL_SOCKET_IFNAME`: prefixes. A leading `^` excludes and then `=` asks for whole names, both
/// for the entire list. The list's order means nothing.
pub fn nccl(list: &str, present: &[Interface]) -> Selection {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (whole, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let names =
        list.split(',').filter_map(|entry| entry.split(':').next()).filter(|name| !name.is_empty());
    let names: Vec<_> = names.take(NCCL_ENTRIES).collect();
    let named = |interface: &Interface| {
        let matches = |name: &&str| {
            if whole { interface.name == *name } else { interface.name.starts_with(name) }
        };
        names.is_empty() || names.iter().any(matches)
    };
    Ok(only(present, |interface| named(interface) != excludes))
}

/// `NCCL_SOCKET_FAMILY`: `AF_INET` or `AF_INET6`.
pub fn nccl_family(family: &str, present: &[Interface]) -> Selection {
    Ok(only(present, |interface| interface.net.addr().is_ipv4() == (family == "AF_INET")))
}

/// Open MPI's `btl_tcp_if_include`: whole names and CIDRs.
pub fn open_mpi_include(list: &str, present: &[Interface]) -> Selection {
    let mut included = Vec::new();
    for name in open_mpi_names(list, present)? {
        extend(&mut included, present, |interface| interface.name == name);
    }
    Ok(included)
}

/// Open MPI's `btl_tcp_if_exclude`: prefixes and CIDRs.
pub fn open_mpi_exclude(list: &str, present: &[Interface]) -> Selection {
    let names = open_mpi_names(list, present)?;
    Ok(only(present, |interface| !names.iter().any(|name| interface.name.starts_with(name))))
}

/// `GLOO_SOCKET_IFNAME` and `HOROVOD_GLOO_IFACE`: whole names, in order.
pub fn gloo(list: &str, present: &[Interface]) -> Selection {
    let mut named = Vec::new();
    for name in list.split(',') {
        extend(&mut named, present, |interface| interface.name == name.trim());
    }
    Ok(named)
}

/// A CIDR stands for the names of the interfaces in it.
fn open_mpi_names<'a>(list: &'a str, present: &'a [Interface]) -> Result<Vec<&'a str>, String> {
    let mut names = Vec::new();
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        if entry.starts_with(char::is_alphabetic) && !entry.contains('/') {
            names.push(entry);
        } else {
            let net = cidr(entry)?;
            let inside = present.iter().filter(|interface| net.contains(&interface.net.addr()));
            names.extend(inside.map(|interface| interface.name.as_str()));
        }
    }
    Ok(names)
}

fn cidr(text: &str) -> Result<IpNet, String> {
    text.parse().map_err(|_| format!("{text:?} is neither a name nor a subnet such as 10.0.0.0/24"))
}

fn only(among: &[Interface], keep: impl Fn(&Interface) -> bool) -> Vec<Interface> {
    among.iter().filter(|interface| keep(interface)).cloned().collect()
}

fn extend(into: &mut Vec<Interface>, among: &[Interface], keep: impl Fn(&Interface) -> bool) {
    into.extend(only(among, |interface| keep(interface) && !into.contains(interface)));
}
