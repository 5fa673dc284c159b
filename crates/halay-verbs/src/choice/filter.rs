//! The settings that select ports, each in its owner's grammar.
//!
//! `HALAY_HCA` stands alone. Otherwise each filter narrows what those before it left, and is
//! overruled if it would leave nothing, as with interfaces.

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::Port;

pub const OWN: &str = "HALAY_HCA";
pub const NCCL: &str = "NCCL_IB_HCA";
pub const INCLUDE: &str = "btl_openib_if_include";
pub const EXCLUDE: &str = "btl_openib_if_exclude";

#[derive(Clone, Debug)]
pub struct Filter {
    pub name: &'static str,
    pub value: String,
}

/// The names of the ports that `filters` allow, and the words for the filters that barred any.
pub fn apply(filters: &[Filter], alive: &[&Port]) -> (Vec<String>, String) {
    let (mut allowed, mut in_force) = (alive.to_vec(), Vec::new());
    for (turn, Filter { name, value }) in filters.iter().enumerate() {
        let kept = match *name {
            OWN => own(value, &allowed),
            NCCL => only(&allowed, |port| nccl_selects(value, port)),
            _ => only(&allowed, |port| {
                entries(value).any(|entry| is_called(port, entry)) == (*name == INCLUDE)
            }),
        };
        if turn == 0 || !kept.is_empty() {
            in_force.extend(
                (kept.len() < allowed.len()).then(|| format!("{name}={}", value.escape_debug())),
            );
            allowed = kept;
        }
    }
    (allowed.into_iter().map(Port::name).collect(), in_force.join(" and "))
}

/// What is wrong with a value of `HALAY_HCA`, if anything.
pub fn objection(list: &str) -> Option<String> {
    let mut subnets = entries(list)
        .map(|entry| entry.trim_start_matches(['^', ' ']))
        .filter(|entry| entry.contains('/'));
    let bad = subnets.find(|entry| entry.parse::<IpNet>().is_err())?;
    Some(format!("{bad:?} is neither a name nor a subnet such as 10.0.0.0/24"))
}

/// Whole names with or without a port, globs, and the addresses or subnets of GIDs, in the user's
/// order, each with `^` to exclude.
fn own<'a>(list: &str, among: &[&'a Port]) -> Vec<&'a Port> {
    let selects = |pattern: &str, port: &Port| match pattern
        .parse()
        .or_else(|_| pattern.parse::<std::net::IpAddr>().map(IpNet::from))
    {
        Ok(net) => port.gids.iter().any(|gid| net.contains(&gid.ip())),
        Err(_) => {
            [&port.device, &port.name()].iter().any(|name| WildMatch::new(pattern).matches(name))
        }
    };
    let (unwanted, wanted): (Vec<_>, Vec<_>) =
        entries(list).partition(|entry| entry.starts_with('^'));
    let place = |port: &Port| wanted.iter().position(|pattern| selects(pattern, port));
    let is_barred =
        |port: &Port| unwanted.iter().any(|entry| selects(entry[1..].trim_start(), port));
    let mut kept =
        only(among, |port| (wanted.is_empty() || place(port).is_some()) && !is_barred(port));
    kept.sort_by_key(|port| place(port));
    kept
}

/// Entries are `name[:port[:rail[:plane]]]`, where the name is a prefix. A leading `^` excludes and
/// then `=` asks for whole names, both for the entire list.
fn nccl_selects(list: &str, port: &Port) -> bool {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (whole, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let matches = |entry: &str| {
        let mut parts = entry.split(':');
        let (name, number) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_named = if whole { port.device == name } else { port.device.starts_with(name) };
        is_named && (number.is_empty() || number.parse() == Ok(port.number))
    };
    (entries(list).next().is_none() || entries(list).any(matches)) != excludes
}

/// Open MPI's entries are exactly `device` or `device:port`.
fn is_called(port: &Port, entry: &str) -> bool {
    entry == port.device || entry == port.name()
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

fn only<'a>(among: &[&'a Port], keep: impl Fn(&Port) -> bool) -> Vec<&'a Port> {
    among.iter().copied().filter(|port| keep(port)).collect()
}
