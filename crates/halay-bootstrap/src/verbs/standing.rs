//! What start-up makes of all ranks' RDMA. Every rank comes to the same conclusions.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;
use halay_core::settings::{Settings, Transports};
use halay_core::{Error, ErrorKind, RankSet, Result};
use halay_schedule::Fabric;
use halay_verbs::Absence;
use serde::{Deserialize, Serialize};

use super::Verbs;
use crate::Topology;
use crate::socket::Socket;

/// What one rank found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RdmaStatus {
    absence: Option<Absence>,
    /// Its ports that reached a neighbour in the control tree.
    ports: BTreeSet<String>,
    /// Why its parent, which has ports too, was not reached.
    unreached: Option<String>,
}

impl RdmaStatus {
    /// Proves RDMA on those of the control tree's `edges` whose data would not go through memory.
    pub async fn find(
        verbs: &Verbs,
        edges: &mut [(usize, Socket)],
        allowed: Transports,
    ) -> Result<Self> {
        let apart = edges
            .iter_mut()
            .filter(|(_, socket)| !allowed.shm || matches!(socket, Socket::Network(_)));
        let prove = async |(peer, socket): &mut (usize, Socket)| {
            Ok::<_, Error>((*peer, verbs.prove(*peer, socket).await?))
        };
        let mut standing =
            RdmaStatus { absence: verbs.rdma.as_ref().err().cloned(), ..RdmaStatus::default() };
        for (peer, outcome) in try_join_all(apart.map(prove)).await? {
            match outcome {
                Some(Ok(ports)) => standing.ports.extend(ports),
                Some(Err(why)) if peer < verbs.rank => standing.unreached = Some(why),
                _ => {}
            }
        }
        Ok(standing)
    }
}

/// Tells `verbs` and `topology` which ranks use RDMA, and returns the ports that were proven. It
/// fails if RDMA was demanded and some rank lacks it; if it was only expected, rank 0 says so.
pub fn judge(
    verbs: &mut Verbs,
    topology: &mut Topology,
    all: &[RdmaStatus],
    settings: &Settings,
) -> Result<BTreeSet<String>> {
    verbs.ready = (0..topology.size())
        .map(|rank| all.get(rank).is_some_and(|own| own.absence.is_none()))
        .collect();
    if topology.fabric() == Fabric::SharedMemory
        || !settings.transports.verbs
        || settings.own_transport.is_some()
    {
        return Ok(BTreeSet::new());
    }
    let ports_of = |ranks: &mut dyn Iterator<Item = &RdmaStatus>| {
        ranks.flat_map(|own| own.ports.iter().cloned()).collect::<BTreeSet<_>>()
    };
    let proven = ports_of(&mut all.iter());
    let has_failed = all.iter().any(|own| own.unreached.is_some());
    if !(has_failed && proven.is_empty()) {
        topology.set_rdma(verbs.ready.clone(), has_failed);
    }
    let Some((rank, lack)) = first_lack(topology, all) else {
        let mut on_host = all
            .iter()
            .enumerate()
            .filter(|&(rank, _)| topology.shares_host(rank))
            .map(|(_, own)| own);
        topology.paths.rdma_ports = ports_of(&mut on_host).into_iter().collect();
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
    if verbs.rank == 0
        && all.iter().any(|own| own.absence.as_ref().is_none_or(|absence| absence.is_surprising))
    {
        verbs.log.warn(format_args!("using TCP, since {lack}"));
    }
    Ok(proven)
}

/// The rank that most needs looking into, and what is wrong with it and with those like it.
fn first_lack(topology: &Topology, all: &[RdmaStatus]) -> Option<(usize, String)> {
    let absent =
        || all.iter().enumerate().filter_map(|(rank, own)| Some((rank, own.absence.as_ref()?)));
    let Some((rank, absence)) = absent().min_by_key(|(_, absence)| !absence.is_surprising) else {
        return all.iter().enumerate().find_map(|(rank, own)| Some((rank, own.unreached.clone()?)));
    };
    let others: RankSet = absent().map(|(other, _)| other).filter(|&other| other != rank).collect();
    let too = others.first().map(|_| format!(", like {others},")).unwrap_or_default();
    Some((rank, format!("{}{too} has no RDMA: {}", topology.label(rank), absence.why)))
}
