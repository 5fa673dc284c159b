//! Getting rank 0 and the others in touch, however the job was launched.

use std::fmt::Display;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use halay_core::{Error, ErrorKind, Log, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::guest::Whereabouts;
use super::{Findings, Guest, Host, QUIET_WAIT, Roster, expiry};
use crate::card::Card;
use crate::dialler::Dialler;
use crate::handshake::{Credentials, random};
use crate::identity::{CallOff, Meeting};
use crate::launchers::Share;
use crate::listen::Premises;
use crate::socket::Listener;

/// Where a launcher's channel serves a process once, a later `init` meets where the first did. This is
/// as process-wide as the launcher's variables are.
static TICKET: Mutex<Option<Ticket>> = Mutex::new(None);

/// What rank 0 tells the others through a launcher.
#[derive(Clone, Serialize, Deserialize)]
struct Ticket {
    secret: [u8; 32],
    card: Card,
}

pub enum Role {
    Host(Cancellable<Host>),
    Guest(Cancellable<Guest>),
}

/// One side of a meeting that may be called off.
pub struct Cancellable<T>(T, CallOff);

impl Role {
    /// Returns, with the job's secret, once rank 0 listens or a guest has reached it.
    pub async fn take(
        rank: usize,
        meeting: Meeting,
        premises: &Premises<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Role, Credentials)> {
        let off = match &meeting {
            Meeting::Own(_, off) => off.clone(),
            _ => CallOff::default(),
        };
        off.unless(Role::arrive(rank, meeting, premises, deadline, off.clone())).await
    }

    async fn arrive(
        rank: usize,
        meeting: Meeting,
        premises: &Premises<'_>,
        deadline: Option<Instant>,
        off: CallOff,
    ) -> Result<(Role, Credentials)> {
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
                let is_kept = courier.serves_once();
                let earlier = TICKET.lock().clone().filter(|_| is_kept);
                let share: Share = Arc::new(move |text| courier.share(text));
                let listens_already = earlier.is_none();
                let (listeners, ticket) =
                    obtain_ticket(rank, (launcher, share), earlier, premises, deadline).await?;
                if is_kept {
                    *TICKET.lock() = Some(ticket.clone());
                }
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
        let role = match rank {
            0 => Role::Host(Cancellable(Host::open(listeners, &credentials, deadline, log), off)),
            _ => {
                let dialler = Dialler::new(credentials.clone(), premises.network.clone());
                Role::Guest(Cancellable(
                    Guest::arrive(&whereabouts, &dialler, deadline, log).await?,
                    off,
                ))
            }
        };
        Ok((role, credentials))
    }

    pub async fn exchange_cards(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        card: Result<Card>,
    ) -> Result<Roster> {
        match self {
            Role::Host(Cancellable(host, off)) => {
                off.unless(host.exchange_cards(size, agreed, card)).await
            }
            Role::Guest(Cancellable(guest, off)) => {
                off.unless(guest.exchange_cards(size, agreed, card)).await
            }
        }
    }

    /// `proving` gives this rank's findings, and the result is everybody's.
    pub async fn exchange_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        match self {
            Role::Host(Cancellable(host, off)) => {
                off.unless(host.exchange_findings(size, proving)).await
            }
            Role::Guest(Cancellable(guest, off)) => {
                off.unless(guest.exchange_findings(size, proving)).await
            }
        }
    }
}

impl<T> Deref for Cancellable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Cancellable<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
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
