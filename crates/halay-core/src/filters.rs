//! The grammars that select both network interfaces and RDMA ports.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

/// `HALAY_IFACE` and `HALAY_HCA`: whole names, globs, addresses and subnets in the user's order,
/// each with `^` to exclude. `describe` gives the names and addresses of a device.
pub fn halay<T: Clone>(
    list: &str,
    among: &[T],
    describe: impl Fn(&T) -> (Vec<String>, Vec<IpAddr>),
) -> Result<Vec<T>, String> {
    let (mut wanted, mut unwanted) = (None::<Vec<usize>>, Vec::new());
    for entry in entries(list) {
        let (pattern, into) = match entry.strip_prefix('^') {
            Some(pattern) => (pattern.trim_start(), &mut unwanted),
            None => (entry, wanted.get_or_insert_default()),
        };
        let net = match pattern.parse::<IpAddr>() {
            Ok(address) => Some(address.into()),
            Err(_) => pattern.contains('/').then(|| subnet(pattern)).transpose()?,
        };
        for (index, (names, addresses)) in among.iter().map(&describe).enumerate() {
            let matches = match net {
                Some(net) => addresses.iter().any(|address| net.contains(address)),
                None => names.iter().any(|name| WildMatch::new(pattern).matches(name)),
            };
            into.extend((matches && !into.contains(&index)).then_some(index));
        }
    }
    let wanted = wanted.unwrap_or_else(|| (0..among.len()).collect()).into_iter();
    Ok(wanted.filter(|index| !unwanted.contains(index)).map(|index| among[index].clone()).collect())
}

/// `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`: entries are `prefix[:port[:...]]`, and NCCL reads the
/// first `most`. A leading `^` excludes and then `=` asks for whole names, both for the entire list.
pub fn nccl_selects(list: &str, most: usize, device: &str, port: Option<u8>) -> bool {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (whole, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let matches = |entry: &str| {
        let mut parts = entry.split(':');
        let (name, number) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_named = if whole { device == name } else { device.starts_with(name) };
        is_named && (number.is_empty() || port.is_none_or(|port| number.parse() == Ok(port)))
    };
    let entries = list.split(',').filter(|entry| !entry.is_empty() && !entry.starts_with(':'));
    (entries.clone().next().is_none() || entries.take(most).any(matches)) != excludes
}

/// The entries of a list with commas, less blanks.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

/// Reads an entry that is not a name.
pub fn subnet(text: &str) -> Result<IpNet, String> {
    text.parse().map_err(|_| format!("{text:?} is neither a name nor a subnet such as 10.0.0.0/24"))
}
