//! The rendezvous: every rank meets rank 0 at the coordinator's address, in any order.
//!
//! 1. Each client sends its info. When all have, rank 0 sends everyone the roster.
//! 2. Each rank proves its paths and reports. When all have, rank 0 sends everyone the findings.
//!
//! Until then any failure goes through rank 0 to all. Afterwards the control tree takes over, and
//! the coordinator's address is free.

mod client;
mod descriptors;
mod host;
mod meet;
mod ticket;

use std::collections::BTreeSet;
use std::time::Duration;

use client::Client;
use halay_core::Error;
use halay_engine::Heartbeats;
use host::Host;
pub use meet::Role;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::rank_info::{Proof, RankInfo};
use crate::verbs::RdmaStatus;

/// A start that takes longer says what it is waiting for.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Who is in the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roster {
    pub generation: u64,
    pub infos: Vec<RankInfo>,
}

/// What some ranks found when they proved their paths.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Findings {
    /// One for each of them.
    pub proofs: Vec<Proof>,
    /// The interfaces by which they reached other hosts.
    pub interfaces: BTreeSet<String>,
    /// One for each of them.
    pub rdma: Vec<RdmaStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct Application {
    size: usize,
    /// The names and values of the settings that all ranks must share.
    agreed: Vec<(String, String)>,
    /// A rank that could not listen still applies, so that all learn why the job fails.
    info: Result<RankInfo, Error>,
}

/// What a client says after its application.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Proven(Findings),
    Failed(Error),
    /// Its start timeout has passed. Only rank 0 knows who is missing, so it words the error.
    OutOfTime,
    /// It is alive, and asks whether rank 0 is.
    Ping,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Roster(Roster),
    Findings(Findings),
    Failed(Error),
    Pong,
}

impl Role {
    /// From now on, the other end counts as lost once it has been silent for `peer_timeout`.
    pub fn keep_heartbeats(&mut self, peer_timeout: Option<Duration>) {
        match self {
            Role::Host(host) => host.heartbeats = Heartbeats::new(peer_timeout),
            Role::Client(client) => client.heartbeats = Heartbeats::new(peer_timeout),
        }
    }
}

/// Never returns if there is no deadline.
pub async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
