//! Start-up from first to last: meet, prove who shares a host, and join the control tree.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use halay_connection::frame;
use halay_core::settings::{Encryption, Settings};
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::tree;
use halay_schedule::Fabric;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use crate::acceptor::{Accepted, Acceptor};
use crate::control::Event;
use crate::dialler::Dialler;
use crate::edges::share_failure;
use crate::handshake::Purpose;
use crate::lanes::Lanes;
use crate::link_broker::{Line, LinkBroker};
use crate::listen::ListenScope;
use crate::network::Network;
use crate::rank_info::{Proof, RankInfo, host_name};
use crate::rendezvous::{Admission, Findings, Role, Roster};
use crate::shared_memory::{accept_memory, offer_memory};
use crate::socket::Socket;
use crate::stream::{Proven, Stream};
use crate::topology::leaders;
use crate::verbs::{RdmaStatus, Verbs, judge, may_have_rdma};
use crate::{Identity, Topology};

/// A rank whose job has formed.
pub struct Started {
    pub link_broker: Arc<LinkBroker>,
    pub topology: Topology,
    pub acceptor: Acceptor,
    /// The edges of the control tree, by neighbour.
    pub edges: Vec<(usize, Stream)>,
    /// Links that faster ranks have dialled already.
    pub visitors: Vec<Accepted>,
}

pub async fn start(
    identity: Identity,
    settings: &Settings,
    events: UnboundedSender<Event>,
) -> Result<Started> {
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

    let (listeners, info) = match listen_scope.listen(None).await {
        Ok((listeners, info)) => {
            (listeners, Ok(RankInfo { may_have_rdma: may_have_rdma(settings), ..info }))
        }
        Err(error) => {
            (Vec::new(), Err(own_fault(ErrorKind::Start, format!("cannot listen: {error}"))))
        }
    };
    let Admission { generation, source } =
        role.exchange_infos(size, settings.agreed(), info).await?;
    credentials.generation = generation;
    let mut acceptor = Acceptor::open(listeners, &credentials, log);
    acceptor.expect(size);
    let dialler = Dialler::new(credentials, network);
    let (roster, infos) = role.get_roster(size, source, &dialler).await?;
    let (lanes, connections) = (Lanes::new(settings), acceptor.connections.clone());
    let link_broker = Arc::new(LinkBroker::new(dialler, infos.into(), lanes, connections, events));

    let reserve = |peer| (peer, link_broker.reserve(peer, Purpose::Control));
    let (parent, children) =
        (tree::parent(rank).map(reserve), tree::children(rank, size).map(reserve).collect());
    let (mut edges, mut visitors, mut verbs) = (Vec::new(), Vec::new(), None);
    let proving = async {
        let proof = probe_host(&link_broker, settings).await;
        edges = join_tree(&link_broker, parent, children, proof).await?;
        let apart =
            Vec::from_iter(edges.iter().filter_map(|(peer, edge)| Some((*peer, edge.ends()?))));
        let prove = |(peer, ends)| link_broker.prove_interfaces(peer, ends);
        let interfaces =
            join_all(apart.into_iter().map(prove)).await.into_iter().flatten().collect();
        let opened = Verbs::open(rank, link_broker.infos.clone(), settings, &environment).await?;
        let rdma = RdmaStatus::find(verbs.insert(opened), &mut edges, settings.transports).await?;
        Ok(Findings { proof, interfaces, rdma })
    };
    let conclusions = tokio::select! {
        conclusions = role.exchange_findings(proving) => conclusions,
        never = receive_visitors(&mut acceptor, &link_broker, roster, &mut visitors) => match never {},
    };
    let conclusions = share_failure(conclusions, rank, &mut edges).await?;

    let proofs = Vec::from_iter((0..size).map(|rank| conclusions.proof(rank)));
    let mut topology = Topology::new(rank, link_broker.infos.clone(), &proofs);
    let is_own = |name: &&String| {
        link_broker.infos[rank].endpoints.iter().any(|endpoint| endpoint.interface == **name)
    };
    topology.paths.interfaces = conclusions.interfaces.iter().filter(is_own).cloned().collect();
    if let Some(apart) = topology.out_of_reach(settings.transports) {
        let message = format!(
            "HALAY_TRANSPORT=shm, but rank 0 shares no memory with {apart}; run all ranks on one \
             host, or allow tcp"
        );
        return Err(Error::new(ErrorKind::Setting, message));
    }
    let mut ports = BTreeSet::new();
    if let Some(mut verbs) = verbs {
        ports =
            judge(&mut verbs, &mut topology, conclusions.rdma, conclusions.rdma_ports, settings)?;
        let _ = link_broker.verbs.set(verbs.into());
    }
    let exposure = exposure(&topology, settings)?;
    topology.has_clear_links = exposure.is_some();
    if rank == 0 {
        let tcp_carries_data = !matches!(topology.fabric(), Fabric::Rdma { .. });
        let interfaces = conclusions.interfaces.into_iter().filter(|_| tcp_carries_data);
        let interfaces = Vec::from_iter(ports.into_iter().chain(interfaces)).join(", ");
        let own = settings
            .own_transport
            .as_ref()
            .map(|name| format!(", which sets up {name} for the data"));
        log.info(format_args!(
            "{}{}{interfaces}{}{}",
            topology.summary(),
            if interfaces.is_empty() { "" } else { " through " },
            own.unwrap_or_default(),
            exposure
                .map(|why| format!("; tensors travel between hosts in the clear, {why}"))
                .unwrap_or_default(),
        ));
    }
    Ok(Started { link_broker, topology, acceptor, edges, visitors })
}

/// Why tensors leave a host unencrypted, if they do and may.
fn exposure(topology: &Topology, settings: &Settings) -> Result<Option<String>> {
    Ok(match (&settings.own_transport, settings.encryption) {
        _ if topology.hosts().iter().all(|&host| host == 0) => None,
        (Some(name), Encryption::Required) => {
            let message = format!(
                "HALAY_ENCRYPT=required, but Halay cannot encrypt the program's own transport, {name}; do \
                 without one of them"
            );
            return Err(Error::new(ErrorKind::Setting, message));
        }
        (Some(name), _) => Some(format!("unless {name} encrypts them")),
        (None, Encryption::Off) => Some("since HALAY_ENCRYPT=off".into()),
        (None, _) => topology.has_clear_links.then(|| "over RDMA".into()),
    })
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
            Ok(Proven { socket: Socket::Local(mut stream), .. }) if settings.transports.shm => {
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
    link_broker: &Arc<LinkBroker>,
    parent: Option<(usize, Line)>,
    children: Vec<(usize, Line)>,
    proof: Proof,
) -> Result<Vec<(usize, Stream)>> {
    let keep = |peer, socket| {
        let stream = link_broker.keep((peer, Purpose::Control), socket, true, None);
        stream
            .map(|stream| (peer, stream))
            .map_err(|error| link_broker.unconnected(peer, &error, [&error].into_iter()))
    };
    let upward = async {
        let Some((parent, line)) = parent else { return Ok(None) };
        let local = proof != Proof::Apart && link_broker.infos[parent].may_share_this_host();
        // A parent calls back unasked.
        keep(parent, link_broker.connect(line, local, None, || ()).await?).map(Some)
    };
    let expect = async |(child, line)| keep(child, link_broker.expect(line).await);
    let downward = try_join_all(children.into_iter().map(expect));
    let (up, down) = tokio::try_join!(upward, downward).map_err(|error: Error| {
        error.rank().into_iter().fold(Error::new(ErrorKind::Start, &error), Error::blaming)
    })?;
    Ok(up.into_iter().chain(down).collect())
}

/// Passes the roster on, answers probes, and keeps links for the control thread.
async fn receive_visitors(
    acceptor: &mut Acceptor,
    link_broker: &LinkBroker,
    roster: Roster,
    kept: &mut Vec<Accepted>,
) -> Infallible {
    let roster = Arc::new(roster);
    loop {
        match acceptor.next().await {
            Accepted { purpose: Purpose::Roster, socket, .. } => {
                let roster = roster.clone();
                // A rank that does not get it asks rank 0.
                tokio::spawn(async move {
                    frame::write(&mut socket.into_stream()?.io(), &*roster).await
                });
            }
            Accepted {
                purpose: Purpose::Probe,
                socket: Proven { socket: Socket::Local(mut stream), .. },
                ..
            } => {
                // The rank that probes reports a failure.
                tokio::spawn(async move { accept_memory(&mut stream).await.is_ok() });
            }
            visitor => kept.extend(link_broker.hand_over(visitor)),
        }
    }
}
