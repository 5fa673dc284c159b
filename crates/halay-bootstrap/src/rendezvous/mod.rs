//! The rendezvous: every rank meets rank 0 at the coordinator's address, in any order.
//!
//! 1. Each guest sends its card. When all have, rank 0 sends everyone the roster.
//! 2. Each rank proves its paths and reports. When all have, rank 0 sends everyone the proofs.
//!
//! Until then any failure goes through rank 0 to all. Afterwards the control tree takes over, and
//! the coordinator's address is free.

mod guest;
mod host;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

pub use guest::Guest;
use halay_core::Error;
use halay_core::settings::Address;
pub use host::Host;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::card::{Card, Proof};

/// A start that takes longer says what it is waiting for.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Who is in the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roster {
    pub generation: u64,
    pub cards: Vec<Card>,
}

#[derive(Serialize, Deserialize)]
struct Application {
    size: usize,
    /// The names and values of the settings that all ranks must share.
    agreed: Vec<(String, String)>,
    card: Card,
}

/// What a guest says after its application.
#[derive(Serialize, Deserialize)]
enum Report {
    Proven(Proof),
    Failed(Error),
    /// Its start timeout has passed. Only rank 0 knows who is missing, so it words the error.
    OutOfTime,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Roster(Roster),
    Proofs(Vec<Proof>),
    Failed(Error),
}

/// Never returns if there is no deadline.
pub async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Where a rank should listen, given the `own` address that it has toward the coordinator.
///
/// Many hosts resolve their own name to a loopback address, which other hosts cannot use. Only a
/// coordinator given as loopback in so many words keeps the job on loopback.
fn listening_ip(coordinator: &Address, own: IpAddr) -> IpAddr {
    let stays_on_host = match coordinator {
        Address::Local(_) => true,
        Address::Network(host, _) => {
            host.eq_ignore_ascii_case("localhost")
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
    };
    if own.is_loopback() && !stays_on_host { any_ip(own) } else { own }
}

fn any_ip(family: IpAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_kept_only_when_it_was_asked_for() {
        for (coordinator, own, expected) in [
            ("localhost:1", "127.0.0.1", "127.0.0.1"),
            ("[::1]:1", "::1", "::1"),
            ("@job", "127.0.0.1", "127.0.0.1"),
            ("node1:1", "127.0.1.1", "0.0.0.0"),
            ("node1:1", "192.0.2.7", "192.0.2.7"),
        ] {
            let chosen = listening_ip(&coordinator.parse().unwrap(), own.parse().unwrap());
            assert_eq!(chosen.to_string(), expected, "{coordinator}");
        }
    }
}
