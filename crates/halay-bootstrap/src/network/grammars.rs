//! What each kind of filter means. Each function picks from `present`, in the order to try.

use halay_core::filters::{self, entries, nccl_selects, subnet};

use super::Interface;

pub type Selection = Result<Vec<Interface>, String>;

/// NCCL reads no more entries than this.
const NCCL_ENTRIES: usize = 16;

/// `HALAY_IFACE`.
pub fn halay(list: &str, present: &[Interface]) -> Selection {
    filters::halay(list, present, |own| (vec![own.name.clone()], vec![own.net.addr()]))
}

/// `NCCL_SOCKET_IFNAME`, whose order means nothing.
pub fn nccl(list: &str, present: &[Interface]) -> Selection {
    Ok(only(present, |interface| nccl_selects(list, NCCL_ENTRIES, &interface.name, None)))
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
    for entry in entries(list) {
        if entry.starts_with(char::is_alphabetic) && !entry.contains('/') {
            names.push(entry);
        } else {
            let net = subnet(entry)?;
            let inside = present.iter().filter(|interface| net.contains(&interface.net.addr()));
            names.extend(inside.map(|interface| interface.name.as_str()));
        }
    }
    Ok(names)
}

fn only(among: &[Interface], keep: impl Fn(&Interface) -> bool) -> Vec<Interface> {
    among.iter().filter(|interface| keep(interface)).cloned().collect()
}

fn extend(into: &mut Vec<Interface>, among: &[Interface], keep: impl Fn(&Interface) -> bool) {
    into.extend(only(among, |interface| keep(interface) && !into.contains(interface)));
}
