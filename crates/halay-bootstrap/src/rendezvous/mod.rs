//! The rendezvous: every rank meets rank 0 at the coordinator's address, in any order.
//!
//! 1. Each client sends its info. When all have, rank 0 tells each where to get the [roster].
//! 2. Each rank proves its paths and reports. When all have, rank 0 sends each its conclusions.
//!
//! Until then any failure goes through rank 0 to all. Afterwards the control tree takes over, and
//! the coordinator's address is free.

mod client;
mod descriptors;
mod findings;
mod host;
mod meet;
mod roster;
mod silence;
mod ticket;

use std::time::Duration;

use client::Client;
pub use findings::{Conclusions, Findings};
use halay_core::Error;
use host::Host;
pub use meet::Role;
pub use roster::{Admission, Roster};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::rank_info::RankInfo;

/// A start that takes longer says what it is waiting for.
const QUIET_WAIT: Duration = Duration::from_secs(10);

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
    /// It could not get the roster where it was told to.
    RosterWanted,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Admitted(Admission),
    Roster(Roster),
    Concluded(Conclusions),
    Failed(Error),
}

/// Never returns if there is no deadline.
pub async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
