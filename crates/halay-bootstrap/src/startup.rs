//! Start-up from first to last: meet, prove who shares a host, and join the control tree.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::join_all;
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::tree;
use halay_schedule::Fabric;
use tokio::time::Instant;

use crate::acceptor::{Accepted, Acceptor};
use crate::dialler::Dialler;
use crate::edges::share_failure;
use crate::handshake::Purpose;
use crate::lanes::Lanes;
use crate::link_broker::{Line, LinkBroker};
use crate::links::{accept_memory, offer_memory};
use crate::listen::ListenScope;
use crate::network::Network;
use crate::rank_info::{Proof, RankInfo, host_name};
use crate::rendezvous::{Findings, Role, Roster};
use crate::socket::Socket;
use crate::topology::leaders;
use crate::verbs::{RdmaStatus, Verbs, judge, may_have_rdma};
use crate::{Identity, Topology};

/// A rank whose job has formed.
pub struct Started {
    pub link_broker: LinkBroker,
    pub topology: Topology,
    pub acceptor: Acceptor,
    /// The edges of the control tree, by neighbour.
    pub edges: Vec<(usize, Socket)>,
    /// Links that faster ranks have dialled already.
    pub visitors: Vec<Accepted>,
}

pub async fn start(identity: Identity, settings: &Settings) -> Result<Started> {
    let Identity { rank, size, meeting, on_one_host, environment } = identity;
    let log = Log(settings.log);
    let deadline = settings.start_timeout.map(|timeout| Instant::now() + timeout);
    let own_fault = |kind, what: String| {
        Error::new(kind, format!("rank {rank} ({}) {what}", host_name().escape_debug()))
            .blaming(rank)
    };
    let network =
        if on_one_host { Ok(Network::default()) } else { Network::survey(&environment, log) };
    let network = network.map_err(|why| own_fault(ErrorKind::Setting, why))?;
    let listen_scope = ListenScope { settings, network: &network, on_one_host };
    let (mut role, mut credentials) = Role::take(rank, meeting, &listen_scope, deadline).await?;
    role.keep_heartbeats(settings.peer_timeout);

    let (listeners, info) = match listen_scope.listen(None).await {
        Ok((listeners, info)) => {
            (listeners, Ok(RankInfo { may_have_rdma: may_have_rdma(settings), ..info }))
        }
        Err(error) => {
            (Vec::new(), Err(own_fault(ErrorKind::Start, format!("cannot listen: {error}"))))
        }
    };
    let Roster { generation, infos } = role.exchange_infos(size, settings.agreed(), info).await?;
    credentials.generation = generation;
    let mut acceptor = Acceptor::open(listeners, &credentials, log);
    acceptor.expect(size);
    let mut link_broker =
        LinkBroker::new(Dialler::new(credentials, network), infos.into(), Lanes::new(settings));

    let reserve = |peer| (peer, link_broker.reserve(peer, Purpose::Control));
    let (parent, children) =
        (tree::parent(rank).map(reserve), tree::children(rank, size).map(reserve).collect());
    let (mut edges, mut visitors, mut verbs) = (Vec::new(), Vec::new(), None);
    let proving = async {
        let proof = probe_host(&link_broker, settings).await;
        edges = join_tree(&link_broker, parent, children, proof).await?;
        let prove = async |(peer, socket): &(usize, Socket)| match socket {
            Socket::Network(stream) => link_broker.prove_interfaces(*peer, stream).await,
            Socket::Local(_) => Vec::new(),
        };
        let interfaces = join_all(edges.iter().map(prove)).await.into_iter().flatten().collect();
        let opened = Verbs::open(rank, link_broker.infos.clone(), settings, &environment).await?;
        let standing =
            RdmaStatus::find(verbs.insert(opened), &mut edges, settings.transports).await?;
        Ok(Findings { proofs: vec![proof], interfaces, rdma: vec![standing] })
    };
    let findings = tokio::select! {
        findings = role.exchange_findings(size, proving) => findings,
        never = receive_visitors(&mut acceptor, &link_broker, &mut visitors) => match never {},
    };
    let findings = share_failure(findings, rank, &mut edges).await?;

    let mut topology = Topology::new(rank, link_broker.infos.clone(), &findings.proofs);
    let is_own = |name: &&String| {
        link_broker.infos[rank].endpoints.iter().any(|endpoint| endpoint.interface == **name)
    };
    topology.paths.interfaces = findings.interfaces.iter().filter(is_own).cloned().collect();
    if let Some(apart) = topology.out_of_reach(settings.transports) {
        let message = format!(
            "HALAY_TRANSPORT=shm, but rank 0 shares no memory with {apart}; run all ranks on one \
             host, or allow tcp"
        );
        return Err(Error::new(ErrorKind::Setting, message));
    }
    let judged = verbs.as_mut().map(|verbs| judge(verbs, &mut topology, &findings.rdma, settings));
    let ports = judged.transpose()?.unwrap_or_default();
    link_broker.verbs = verbs.map(Arc::new);
    if rank == 0 {
        let tcp_carries_data = !matches!(topology.fabric(), Fabric::Rdma { .. });
        let interfaces = findings.interfaces.into_iter().filter(|_| tcp_carries_data);
        let interfaces = Vec::from_iter(ports.into_iter().chain(interfaces)).join(", ");
        let own = settings
            .own_transport
            .as_ref()
            .map(|name| format!(", which sets up {name} for the data"));
        log.info(format_args!(
            "{}{}{interfaces}{}",
            topology.summary(),
            if interfaces.is_empty() { "" } else { " through " },
            own.unwrap_or_default(),
        ));
    }
    Ok(Started { link_broker, topology, acceptor, edges, visitors })
}

/// Tries the Unix socket, and then shared memory, of the lowest rank that may be on this host.
async fn probe_host(link_broker: &LinkBroker, settings: &Settings) -> Proof {
    let (rank, infos): (_, &[RankInfo]) = (link_broker.rank(), &link_broker.infos);
    let leader = leaders(infos)[rank];
    let best = if settings.transports.shm { Proof::SharedMemory } else { Proof::SameHost };
    if leader == rank {
        return best;
    }
    let (proof, cause) =
        match link_broker.dialler.dial(leader, &infos[leader], true, Purpose::Probe).await {
            Ok(Socket::Local(mut stream)) if settings.transports.shm => {
                match offer_memory(&mut stream).await {
                    Ok(_) => return best,
                    Err(error) => (Proof::SameHost, error.to_string()),
                }
            }
            Ok(_) => return best,
            Err(unreached) => (Proof::Apart, unreached.to_string()),
        };
    if settings.transports.shm {
        let (own, other) = (infos[rank].label(rank), infos[leader].label(leader));
        Log(settings.log)
            .warn(format_args!("{own} cannot share memory with {other}, so it needs TCP: {cause}"));
    }
    proof
}

async fn join_tree(
    link_broker: &LinkBroker,
    parent: Option<(usize, Line)>,
    children: Vec<(usize, Line)>,
    proof: Proof,
) -> Result<Vec<(usize, Socket)>> {
    let upward = async {
        let Some((parent, line)) = parent else { return Ok(None) };
        let local = proof != Proof::Apart && link_broker.infos[parent].may_share_this_host();
        // A parent calls back unasked.
        match link_broker.connect(line, local, || ()).await {
            Ok(socket) => Ok(Some((parent, socket))),
            Err(error) => Err(error
                .rank()
                .into_iter()
                .fold(Error::new(ErrorKind::Start, &error), Error::blaming)),
        }
    };
    let expect = async |(child, line)| (child, link_broker.expect(line).await);
    let downward = async { Ok(join_all(children.into_iter().map(expect)).await) };
    let (up, down) = tokio::try_join!(upward, downward)?;
    Ok(up.into_iter().chain(down).collect())
}

/// Answers probes, and keeps links for the control thread.
async fn receive_visitors(
    acceptor: &mut Acceptor,
    link_broker: &LinkBroker,
    kept: &mut Vec<Accepted>,
) -> Infallible {
    loop {
        match acceptor.next().await {
            Accepted { purpose: Purpose::Probe, socket: Socket::Local(mut stream), .. } => {
                // The rank that probes reports a failure.
                tokio::spawn(async move { accept_memory(&mut stream).await.is_ok() });
            }
            visitor => kept.extend(link_broker.hand_over(visitor)),
        }
    }
}
