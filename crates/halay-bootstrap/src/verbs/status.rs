//! What start-up makes of all ranks' RDMA. Every rank comes to the same conclusions, from one summary.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;
use halay_core::settings::{Settings, Transports};
use halay_core::{Error, ErrorKind, RankSet, Result};
use halay_schedule::Fabric;
use halay_verbs::Absence;
use serde::{Deserialize, Serialize};

use super::Verbs;
use crate::Topology;
use crate::rank_info::RankInfo;
use crate::stream::Stream;

/// What one rank found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RdmaStatus {
    absence: Option<Absence>,
    /// Its ports that reached a neighbour in the control tree.
    pub ports: BTreeSet<String>,
    /// Why its parent, which has ports too, was not reached.
    unreached: Option<String>,
    /// Whether that or any other neighbour was not.
    has_failed: bool,
}

/// What all ranks found.
#[derive(Clone, Serialize, Deserialize)]
pub struct RdmaSummary {
    /// The ranks that have no ports, or whose host's were tried and reached nobody.
    absent: RankSet,
    /// Whether some rank that has ports did not reach its parent.
    has_failed: bool,
    /// Whether any rank has, or should have had, a port.
    was_expected: bool,
    /// The names of the ports that were proven.
    proven: BTreeSet<String>,
    /// The rank that most needs looking into, and what is wrong with it and with those like it.
    lack: Option<(usize, String)>,
}

impl RdmaSummary {
    pub fn new(infos: &[RankInfo], all: &[&RdmaStatus]) -> Self {
        let is_expected =
            |own: &&RdmaStatus| own.absence.as_ref().is_none_or(|absence| absence.is_surprising);
        let hosts_where = |holds: fn(&RdmaStatus) -> bool| -> HashSet<_> {
            infos.iter().zip(all).filter(|(_, own)| holds(own)).map(|it| it.0.host_hint()).collect()
        };
        // Every link to one of these would wait for its own proof to fail.
        let isolated =
            &hosts_where(|own| own.has_failed) - &hosts_where(|own| !own.ports.is_empty());
        let is_absent = |&rank: &usize| {
            all[rank].absence.is_some() || isolated.contains(&infos[rank].host_hint())
        };
        RdmaSummary {
            absent: (0..all.len()).filter(is_absent).collect(),
            has_failed: all.iter().any(|own| own.unreached.is_some()),
            was_expected: all.iter().any(is_expected),
            proven: all.iter().flat_map(|own| own.ports.iter().cloned()).collect(),
            lack: first_lack(infos, all),
        }
    }
}

impl RdmaStatus {
    /// Proves RDMA on those of the control tree's `edges` whose data would not go through memory.
    pub async fn find(
        verbs: &Verbs,
        edges: &mut [(usize, Stream)],
        allowed: Transports,
    ) -> Result<Self> {
        let apart =
            edges.iter_mut().filter(|(_, edge)| !allowed.shm || !matches!(edge, Stream::Local(_)));
        let prove = async |(peer, edge): &mut (usize, Stream)| {
            Ok::<_, Error>((*peer, verbs.prove(*peer, edge).await?))
        };
        let mut status =
            RdmaStatus { absence: verbs.rdma.as_ref().err().cloned(), ..RdmaStatus::default() };
        for (peer, outcome) in try_join_all(apart.map(prove)).await? {
            status.has_failed |= matches!(outcome, Some(Err(_)));
            match outcome {
                Some(Ok(ports)) => status.ports.extend(ports),
                Some(Err(why)) if peer < verbs.rank => status.unreached = Some(why),
                _ => {}
            }
        }
        Ok(status)
    }
}

/// Tells `verbs` and `topology` which ranks use RDMA, and returns the ports that were proven. It
/// fails if RDMA was demanded and some rank lacks it; if it was only expected, rank 0 says so.
pub fn judge(
    verbs: &mut Verbs,
    topology: &mut Topology,
    RdmaSummary { absent, has_failed, was_expected, proven, lack }: RdmaSummary,
    host_ports: BTreeSet<String>,
    settings: &Settings,
) -> Result<BTreeSet<String>> {
    verbs.ready = (0..topology.size()).map(|rank| !absent.contains(rank)).collect();
    let mut hosts = (topology.hosts().iter().zip(&verbs.ready)).filter(|(_, ready)| **ready);
    topology.has_clear_links =
        hosts.next().is_some_and(|(first, _)| hosts.any(|(host, _)| host != first));
    if topology.fabric() == Fabric::SharedMemory
        || !settings.transports.verbs
        || settings.own_transport.is_some()
    {
        return Ok(BTreeSet::new());
    }
    topology.set_rdma(verbs.ready.clone(), has_failed);
    let Some((rank, lack)) = lack else {
        topology.paths.rdma_ports = host_ports.into_iter().collect();
        return Ok(proven);
    };
    if verbs.is_demanded {
        let message = format!(
            "HALAY_TRANSPORT={} demands RDMA, but {lack}; or allow tcp",
            settings.transports
        );
        return Err(Error::new(ErrorKind::Start, message).blaming(rank));
    }
    verbs.has_warned_of_tcp.store(has_failed, Ordering::Relaxed);
    if verbs.rank == 0 && was_expected {
        verbs.log.warn(format_args!("using TCP, since {lack}"));
    }
    Ok(proven)
}

fn first_lack(infos: &[RankInfo], all: &[&RdmaStatus]) -> Option<(usize, String)> {
    let absent =
        || all.iter().enumerate().filter_map(|(rank, own)| Some((rank, own.absence.as_ref()?)));
    let Some((rank, absence)) = absent().min_by_key(|(_, absence)| !absence.is_surprising) else {
        return all.iter().enumerate().find_map(|(rank, own)| Some((rank, own.unreached.clone()?)));
    };
    let others: RankSet = absent().map(|(other, _)| other).filter(|&other| other != rank).collect();
    let too = others.first().map(|_| format!(", like {others},")).unwrap_or_default();
    Some((rank, format!("{}{too} has no RDMA: {}", infos[rank].label(rank), absence.why)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_whose_ports_reached_nobody_is_not_tried_again() {
        let on =
            |host: &str| RankInfo { kernel: host.into(), ..RankInfo::of_this_process("".into()) };
        let infos = ["a", "a", "b", "c", "c"].map(on);
        let status = |is_proven: bool, has_failed| RdmaStatus {
            ports: is_proven.then(|| "mlx5_0:1".to_owned()).into_iter().collect(),
            has_failed,
            ..RdmaStatus::default()
        };
        let (proven, failed, both) = (status(true, false), status(false, true), status(true, true));
        let absent = |all: [_; 5]| RdmaSummary::new(&infos, &all).absent.to_string();
        let untried = RdmaStatus::default();
        assert_eq!(absent([&both, &untried, &proven, &failed, &untried]), "ranks 3-4");
        assert_eq!(absent([&both, &untried, &failed, &failed, &proven]), "rank 2");
        assert_eq!(absent([&failed, &untried, &failed, &failed, &untried]), "ranks 0-4");
    }
}
