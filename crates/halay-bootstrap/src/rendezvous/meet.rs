//! Getting rank 0 and the others in touch, however the job was launched.

use std::fmt::Display;
use std::sync::Arc;

use halay_core::{Error, ErrorKind, Log, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::guest::Whereabouts;
use super::{Findings, Guest, Host, QUIET_WAIT, Roster, expiry};
use crate::card::Card;
use crate::dialler::Dialler;
use crate::handshake::{Credentials, random};
use crate::identity::Meeting;
use crate::launchers::Share;
use crate::listen::Premises;
use crate::socket::Listener;

/// A launcher's channel serves a process once, so a later `init` meets where the first did. This is
/// as process-wide as the launcher's variables are.
static TICKET: Mutex<Option<Ticket>> = Mutex::new(None);

/// What rank 0 tells the others through a launcher.
#[derive(Clone, Serialize, Deserialize)]
struct Ticket {
    secret: [u8; 32],
    card: Card,
}

pub struct Role {
    side: Side,
    is_called_off: watch::Sender<bool>,
}

enum Side {
    Host(Host),
    Guest(Guest),
}

impl Role {
    /// Returns, with the job's secret, once rank 0 listens or a guest has reached it.
    pub async fn take(
        rank: usize,
        meeting: Meeting,
        premises: &Premises<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Role, Credentials)> {
        let is_called_off = match &meeting {
            Meeting::Own(_, is_called_off) => is_called_off.clone(),
            _ => watch::Sender::default(),
        };
        let taking = Side::take(rank, meeting, premises, deadline);
        let (side, credentials) = unless(&is_called_off, taking).await?;
        Ok((Role { side, is_called_off }, credentials))
    }

    pub async fn exchange_cards(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        card: Result<Card>,
    ) -> Result<Roster> {
        unless(&self.is_called_off, self.side.exchange_cards(size, agreed, card)).await
    }

    /// `proving` gives this rank's findings, and the result is everybody's.
    pub async fn exchange_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        unless(&self.is_called_off, self.side.exchange_findings(size, proving)).await
    }
}

async fn unless<T>(
    is_called_off: &watch::Sender<bool>,
    meeting: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut is_called_off = is_called_off.subscribe();
    tokio::select! {
        biased;
        outcome = meeting => outcome,
        _ = is_called_off.wait_for(|&is_so| is_so) => {
            Err(Error::new(ErrorKind::Start, "start-up was called off"))
        }
    }
}

impl Side {
    async fn take(
        rank: usize,
        meeting: Meeting,
        premises: &Premises<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Side, Credentials)> {
        let (listeners, secret, whereabouts) = match meeting {
            Meeting::At { coordinator, secret } => {
                let mut listeners = Vec::new();
                if rank == 0 {
                    let fix = "; HALAY_COORDINATOR must name a free port, and only one process may be rank 0";
                    let bound = premises.listen_at(&coordinator).await;
                    listeners.push(bound.map_err(|error| {
                        cannot_listen(format!(" at {coordinator}"), error, fix)
                    })?);
                }
                (listeners, secret, Whereabouts::Given(coordinator))
            }
            Meeting::Through { launcher, courier, secret } => {
                let earlier = TICKET.lock().clone();
                let share: Share = Arc::new(move |text| courier.share(text));
                let listens_already = earlier.is_none();
                let (listeners, ticket) =
                    obtain_ticket(rank, (launcher, share), earlier, premises, deadline).await?;
                *TICKET.lock() = Some(ticket.clone());
                let secret = secret.unwrap_or_else(|| ticket.secret.to_vec());
                let card = Box::new(ticket.card);
                (listeners, secret, Whereabouts::Announced { card, listens_already })
            }
            Meeting::Own(share, _) => {
                let way = ("the program's rendezvous", share);
                let (listeners, Ticket { secret, card }) =
                    obtain_ticket(rank, way, None, premises, deadline).await?;
                let card = Box::new(card);
                (listeners, secret.into(), Whereabouts::Announced { card, listens_already: true })
            }
        };

        let (credentials, log) = (
            Credentials { secret: secret.into(), generation: 0, rank },
            Log(premises.settings.log),
        );
        let side = match rank {
            0 => Side::Host(Host::open(listeners, &credentials, deadline, log)),
            _ => {
                let dialler = Dialler::new(credentials.clone(), premises.network.clone());
                Side::Guest(Guest::arrive(&whereabouts, &dialler, deadline, log).await?)
            }
        };
        Ok((side, credentials))
    }

    async fn exchange_cards(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        card: Result<Card>,
    ) -> Result<Roster> {
        match self {
            Side::Host(host) => host.exchange_cards(size, agreed, card).await,
            Side::Guest(guest) => guest.exchange_cards(size, agreed, card).await,
        }
    }

    async fn exchange_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        match self {
            Side::Host(host) => host.exchange_findings(size, proving).await,
            Side::Guest(guest) => guest.exchange_findings(size, proving).await,
        }
    }
}

/// Rank 0 listens, and unless there is an `earlier` ticket, shares a new one.
async fn obtain_ticket(
    rank: usize,
    (launcher, way): (&str, Share),
    earlier: Option<Ticket>,
    premises: &Premises<'_>,
    deadline: Option<Instant>,
) -> Result<(Vec<Listener>, Ticket)> {
    let (mut listeners, mut own) = (Vec::new(), None);
    if rank == 0 {
        let bound = premises.listen(earlier.as_ref().map(|ticket| &ticket.card)).await;
        let (bound, card) = bound.map_err(|error| cannot_listen(String::new(), error, ""))?;
        (listeners, own) = (bound, Some(card));
    }
    let ticket = match earlier {
        Some(ticket) => ticket,
        None => share(way, own, deadline, Log(premises.settings.log)).await.map_err(|why| {
            let message = format!(
                "rank {rank} cannot learn from {launcher} where rank 0 is: {why}; \
                 HALAY_COORDINATOR can say so instead"
            );
            Error::new(ErrorKind::Start, message)
        })?,
    };
    Ok((listeners, ticket))
}

fn cannot_listen(at: String, error: impl Display, fix: &str) -> Error {
    Error::new(ErrorKind::Start, format!("rank 0 cannot listen{at}: {error}{fix}")).blaming(0)
}

/// Rank 0 gives its `own` card.
async fn share(
    way: Share,
    own: Option<Card>,
    deadline: Option<Instant>,
    log: Log,
) -> Result<Ticket, String> {
    let exchange = move || -> Result<Ticket, Box<dyn std::error::Error>> {
        let text = match own {
            Some(card) => {
                Some(hex::encode(postcard::to_stdvec(&Ticket { secret: random()?, card })?))
            }
            None => None,
        };
        Ok(postcard::from_bytes(&hex::decode(way(text.as_deref())?)?)?)
    };
    let patience = async {
        let warning = async {
            tokio::time::sleep(QUIET_WAIT).await;
            log.warn("still waiting for the other ranks to call init");
        };
        tokio::select! {
            () = warning => expiry(deadline).await,
            () = expiry(deadline) => {}
        }
    };
    tokio::select! {
        shared = tokio::task::spawn_blocking(move || exchange().map_err(|error| error.to_string())) => {
            shared.map_err(|error| error.to_string())?
        }
        () = patience => Err("not every rank called init within HALAY_START_TIMEOUT".into()),
    }
}
