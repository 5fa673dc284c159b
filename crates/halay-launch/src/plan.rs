//! Which ranks run where.

use std::ops::Range;

use halay_core::settings::MAX_RANKS;

use crate::hosts::OwnNames;
use crate::{Error, Host, system};

/// One agent's share of a job.
#[derive(Clone)]
pub struct Site {
    /// `None` if the job was given no hosts. Its slots are its ranks.
    pub host: Option<Host>,
    pub ranks: Range<usize>,
    pub is_local: bool,
}

impl Site {
    pub fn name(&self) -> &str {
        self.host.as_ref().map_or("localhost", Host::name)
    }

    /// The value of its own `gpus=`.
    pub fn gpus(&self) -> Option<String> {
        let gpus = &self.host.as_ref()?.gpus;
        (!gpus.is_empty()).then(|| gpus.join(","))
    }

    /// The host to log in to, if it takes a login.
    pub fn remote(&self) -> Option<&Host> {
        self.host.as_ref().filter(|_| !self.is_local)
    }
}

/// Ranks fill the hosts in order. If no host states its slots, more ranks are shared out evenly.
pub fn place(hosts: &[Host], ranks: Option<usize>) -> Result<Vec<Site>, Error> {
    let slots: usize = hosts.iter().map(Host::slots).sum();
    let size = checked(ranks.unwrap_or(if hosts.is_empty() { system::cores() } else { slots }))?;
    if hosts.is_empty() {
        return Ok(vec![Site { host: None, ranks: 0..size, is_local: true }]);
    }
    if size > slots && hosts.iter().any(|host| host.has_limit) {
        return Err(Error::Slots { ranks: size, slots });
    }
    let own = OwnNames::find();
    let sites = hosts.iter().zip(share(hosts, size.max(slots))).map(|(host, share)| {
        let ranks = share.start.min(size)..share.end.min(size);
        let placed = Host { slots: ranks.len(), has_limit: true, ..host.clone() };
        Site { host: Some(placed), ranks, is_local: host.is_one_of(&own) }
    });
    Ok(sites.filter(|site| !site.ranks.is_empty()).collect())
}

/// Each host's part of `size` ranks, in proportion to its slots.
pub fn share(hosts: &[Host], size: usize) -> impl Iterator<Item = Range<usize>> {
    let slots = hosts.iter().map(Host::slots).sum::<usize>().max(1);
    let boundary = move |filled: usize| (filled as u128 * size as u128).div_ceil(slots as u128);
    hosts.iter().scan(0, move |filled, host| {
        let start = boundary(*filled);
        *filled += host.slots;
        Some(start as usize..boundary(*filled) as usize)
    })
}

pub fn checked(size: usize) -> Result<usize, Error> {
    if (1..=MAX_RANKS).contains(&size) { Ok(size) } else { Err(Error::RankCount(size)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(hosts: &str, ranks: Option<usize>) -> Result<Vec<(usize, usize)>, Error> {
        let sites = place(&Host::parse_list(hosts)?, ranks)?;
        Ok(sites.iter().map(|site| (site.ranks.start, site.ranks.end)).collect())
    }

    #[test]
    fn ranks_fill_the_hosts_in_order() {
        assert_eq!(shares("a:2,b:0,c:3", None).unwrap(), [(0, 2), (2, 5)]);
        assert_eq!(shares("a:2,b:4,c:4", Some(3)).unwrap(), [(0, 2), (2, 3)]);
    }

    #[test]
    fn only_stated_slots_are_a_limit() {
        assert_eq!(shares("a,b,c", Some(8)).unwrap(), [(0, 3), (3, 6), (6, 8)]);
        assert!(matches!(shares("a:2,b", Some(4)), Err(Error::Slots { ranks: 4, slots: 3 })));
        assert!(matches!(shares("n[1-2]:40000", None), Err(Error::RankCount(80_000))));
    }
}
