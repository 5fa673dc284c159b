//! Start-up from first to last: meet, prove who shares a host, and join the control tree.

use std::io;
use std::net::IpAddr;

use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::tree;
use tokio::time::Instant;

use crate::card::{Card, Proof};
use crate::door::{Door, Visitor};
use crate::handshake::{self, Credentials, Purpose};
use crate::rendezvous::{Guest, Host, Roster};
use crate::socket::{Listener, Socket};
use crate::switchboard::{accept_memory, dial, offer_memory};
use crate::topology::leaders;
use crate::{Identity, Topology};

/// A rank whose job has formed.
pub struct Started {
    pub credentials: Credentials,
    pub topology: Topology,
    pub door: Door,
    /// The edges of the control tree, and any links that faster ranks have dialled already.
    pub visitors: Vec<Visitor>,
}

enum Role {
    Host(Host),
    Guest(Guest),
}

pub async fn start(identity: Identity, settings: &Settings) -> Result<Started> {
    let Identity { rank, size, coordinator, secret } = identity;
    let log = Log(settings.log);
    let deadline = settings.start_timeout.map(|timeout| Instant::now() + timeout);
    let mut credentials = Credentials { secret: secret.into(), generation: 0, rank };
    let mut role = match rank {
        0 => Role::Host(Host::open(&coordinator, &credentials, deadline, log).await?),
        _ => Role::Guest(Guest::arrive(&coordinator, &credentials, deadline, log).await?),
    };

    let (listeners, card) = listen(role.listening_ip()).map_err(|error| {
        Error::new(ErrorKind::System, format!("rank {rank} cannot listen: {error}")).blaming(rank)
    })?;
    let Roster { generation, cards } = role.exchange_cards(size, settings.agreed(), card).await?;
    credentials.generation = generation;

    let mut door = Door::open(listeners, &credentials, log);
    let (mut visitors, mut parent) = (Vec::new(), None);
    let proving = async {
        let proof = probe_host(&credentials, &cards, settings).await;
        parent = dial_parent(&credentials, &cards, proof).await?;
        Ok(proof)
    };
    let proofs = tokio::select! {
        proofs = role.exchange_proofs(size, proving) => proofs?,
        never = receive_visitors(&mut door, &mut visitors) => match never {},
    };
    visitors.extend(parent);

    let topology = Topology::new(rank, cards, &proofs);
    if let Some(apart) = topology.out_of_reach(settings.transports) {
        let message = format!(
            "HALAY_TRANSPORT=shm, but rank 0 shares no memory with {apart}; run all ranks on one \
             host, or allow tcp"
        );
        return Err(Error::new(ErrorKind::Setting, message));
    }
    if rank == 0 {
        log.info(format_args!("{size} ranks started, over {}", topology.transports()));
    }
    Ok(Started { credentials, topology, door, visitors })
}

/// A job on shared memory needs no TCP, so lacking it is an error only once a link does.
fn listen(ip: IpAddr) -> io::Result<(Vec<Listener>, Card)> {
    let local_name = format!("halay-{:032x}", u128::from_le_bytes(handshake::random()?));
    let local = Listener::bind_local(&local_name)?;
    let network = Listener::bind_network((ip, 0).into()).ok();
    let card =
        Card::of_this_process(local_name, network.as_ref().and_then(Listener::network_address));
    Ok((network.into_iter().chain([local]).collect(), card))
}

/// Tries the Unix socket, and then shared memory, of the lowest rank that may be on this host.
async fn probe_host(own: &Credentials, cards: &[Card], settings: &Settings) -> Proof {
    let (rank, leader) = (own.rank, leaders(cards)[own.rank]);
    let best = if settings.transports.shm { Proof::SharedMemory } else { Proof::SameHost };
    if leader == rank {
        return best;
    }
    let (proof, cause) = match dial(own, leader, &cards[leader], true, Purpose::Probe).await {
        Ok(Socket::Local(mut stream)) if settings.transports.shm => {
            match offer_memory(&mut stream).await {
                Ok(_) => return best,
                Err(error) => (Proof::SameHost, error.to_string()),
            }
        }
        Ok(_) => return best,
        Err(refusal) => (Proof::Apart, refusal.to_string()),
    };
    if settings.transports.shm {
        let (own, other) = (cards[rank].label(rank), cards[leader].label(leader));
        Log(settings.log)
            .warn(format_args!("{own} cannot share memory with {other}, so it needs TCP: {cause}"));
    }
    proof
}

async fn dial_parent(own: &Credentials, cards: &[Card], proof: Proof) -> Result<Option<Visitor>> {
    let Some(parent) = tree::parent(own.rank) else { return Ok(None) };
    let (card, own_card) = (&cards[parent], &cards[own.rank]);
    let local = proof != Proof::Apart && card.host_hint() == own_card.host_hint();
    match dial(own, parent, card, local, Purpose::Control).await {
        Ok(socket) => Ok(Some(Visitor { rank: parent, purpose: Purpose::Control, socket })),
        Err(refusal) => {
            let at = card.address.filter(|_| !local).map(|address| format!(" at {address}"));
            let message = format!(
                "{} cannot reach {}{}: {refusal}; check that it runs and that no firewall stands \
                 between them",
                own_card.label(own.rank),
                card.label(parent),
                at.unwrap_or_default(),
            );
            Err(Error::new(ErrorKind::Start, message).blaming(parent))
        }
    }
}

/// Answers probes, and keeps every other visitor for the control thread.
async fn receive_visitors(door: &mut Door, kept: &mut Vec<Visitor>) -> std::convert::Infallible {
    loop {
        match door.next().await {
            Visitor { purpose: Purpose::Probe, socket: Socket::Local(mut stream), .. } => {
                // The rank that probes reports a failure.
                tokio::spawn(async move { accept_memory(&mut stream).await.is_ok() });
            }
            visitor => kept.push(visitor),
        }
    }
}

impl Role {
    fn listening_ip(&self) -> IpAddr {
        match self {
            Role::Host(host) => host.listening_ip(),
            Role::Guest(guest) => guest.listening_ip(),
        }
    }

    async fn exchange_cards(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        card: Card,
    ) -> Result<Roster> {
        match self {
            Role::Host(host) => host.exchange_cards(size, agreed, card).await,
            Role::Guest(guest) => guest.exchange_cards(size, agreed, card).await,
        }
    }

    async fn exchange_proofs(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Proof>>,
    ) -> Result<Vec<Proof>> {
        match self {
            Role::Host(host) => host.exchange_proofs(size, proving).await,
            Role::Guest(guest) => guest.exchange_proofs(size, proving).await,
        }
    }
}
