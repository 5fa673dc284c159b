//! Getting rank 0 and the others in touch, however the job was launched.

use std::fmt::Display;

use halay_core::{Error, ErrorKind, Log, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::client::CoordinatorSource;
use super::roster::Source;
use super::ticket::Ticket;
use super::{Admission, Client, Conclusions, Findings, Host, Roster, descriptors, expiry};
use crate::dialler::Dialler;
use crate::handshake::Credentials;
use crate::identity::{Cancellation, Meeting};
use crate::launchers::{Kind, TicketChannel};
use crate::listen::ListenScope;
use crate::rank_info::RankInfo;
use crate::socket::Listener;

/// Where a launcher's channel serves a process once, a later `init` meets where the first did. This is
/// as process-wide as the launcher's variables are.
static TICKET: Mutex<Option<Ticket>> = Mutex::new(None);

pub enum Role {
    Host(Cancellable<Host>),
    Client(Cancellable<Client>),
}

/// One side of a meeting that may be called off.
pub struct Cancellable<T>(T, Cancellation);

impl Role {
    /// Returns, with the job's secret, once rank 0 listens or a client has reached it.
    pub async fn take(
        rank: usize,
        meeting: Meeting,
        listen_scope: &ListenScope<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Role, Credentials)> {
        match meeting {
            Meeting::At { coordinator, secret } => {
                let arrival =
                    Arrival { rank, listen_scope, deadline, off: Cancellation::default() };
                if rank > 0 {
                    return arrival.dial(CoordinatorSource::Given(coordinator), secret).await;
                }
                let fix =
                    "; HALAY_COORDINATOR must name a free port, and only one process may be rank 0";
                let listeners = listen_scope.listen_at(&coordinator).await;
                let listeners = listeners
                    .map_err(|error| cannot_listen(format!(" at {coordinator}"), error, fix))?;
                Ok(arrival.host(listeners, secret))
            }
            Meeting::Through { channel, key, off } => {
                let arrival = Arrival { rank, listen_scope, deadline, off: off.clone() };
                off.unless(arrival.by_ticket(&channel, &key)).await
            }
        }
    }

    pub async fn exchange_infos(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        info: Result<RankInfo>,
    ) -> Result<Admission> {
        descriptors::reserve(size);
        match self {
            Role::Host(Cancellable(host, off)) => {
                off.unless(host.exchange_infos(size, agreed, info)).await
            }
            Role::Client(Cancellable(client, off)) => {
                off.unless(client.exchange_infos(size, agreed, info)).await
            }
        }
    }

    /// The roster, and the infos in it.
    pub async fn get_roster(
        &mut self,
        size: usize,
        source: Source,
        dialler: &Dialler,
    ) -> Result<(Roster, Vec<RankInfo>)> {
        let roster = match (source, self) {
            (Source::Enclosed(roster), _) => Some(roster),
            (Source::Parent(info), Role::Client(Cancellable(client, off))) => {
                Some(off.unless(client.await_roster(Roster::fetch(dialler, &info, size))).await?)
            }
            (Source::Parent(_), Role::Host(_)) => None,
        };
        let expand = |roster: Roster| roster.infos(size).map(|infos| (roster, infos));
        roster.and_then(expand).ok_or_else(|| {
            Error::new(ErrorKind::Start, "rank 0 sent a roster that makes no sense").blaming(0)
        })
    }

    /// `proving` gives this rank's findings, and the result follows from everybody's.
    pub async fn exchange_findings(
        &mut self,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Conclusions> {
        match self {
            Role::Host(Cancellable(host, off)) => off.unless(host.exchange_findings(proving)).await,
            Role::Client(Cancellable(client, off)) => {
                off.unless(client.exchange_findings(proving)).await
            }
        }
    }
}

/// One rank on its way to a meeting.
struct Arrival<'a> {
    rank: usize,
    listen_scope: &'a ListenScope<'a>,
    deadline: Option<Instant>,
    off: Cancellation,
}

impl Arrival<'_> {
    async fn by_ticket(&self, channel: &TicketChannel, key: &[u8]) -> Result<(Role, Credentials)> {
        let is_kept = channel.kind == Kind::Mpi;
        let earlier = TICKET.lock().clone().filter(|_| is_kept);
        let listens_already = earlier.is_none() && channel.kind != Kind::Store;
        let (mut listeners, mut own) = (Vec::new(), None);
        if self.rank == 0 {
            let bound = self.listen_scope.listen(earlier.as_ref().map(|ticket| &ticket.info)).await;
            let (bound, info) = bound.map_err(|error| cannot_listen(String::new(), error, ""))?;
            (listeners, own) = (bound, Some(info));
            listeners
                .retain(|listener| !self.listen_scope.on_one_host || listener.port().is_none());
        }
        let mut ticket = match earlier {
            Some(ticket) => ticket,
            None => Ticket::share(self.rank, channel, own, self.deadline, self.log()).await?,
        };
        if is_kept {
            *TICKET.lock() = Some(ticket.clone());
        }
        if self.rank == 0 {
            return Ok(self.host(listeners, ticket.secret_with(key)));
        }
        loop {
            let info = Box::new(ticket.info.clone());
            let dial = self.dial(
                CoordinatorSource::Announced { info, listens_already },
                ticket.secret_with(key),
            );
            if channel.kind != Kind::Store {
                return dial.await;
            }
            // Rank 0 answers nobody until its ticket is in the store, so a refusal is final unless
            // the store then holds another.
            ticket = tokio::select! {
                newer = ticket.await_replacement(channel) => newer,
                outcome = dial => match outcome {
                    Ok(arrived) => return Ok(arrived),
                    Err(error) => tokio::select! {
                        newer = ticket.replacement(channel) => newer.ok_or(error)?,
                        () = expiry(self.deadline) => return Err(error),
                    },
                },
            };
        }
    }

    fn host(&self, listeners: Vec<Listener>, secret: Vec<u8>) -> (Role, Credentials) {
        let credentials = self.credentials(secret);
        let host = Host::open(listeners, &credentials, self.deadline, self.listen_scope.settings);
        (Role::Host(Cancellable(host, self.off.clone())), credentials)
    }

    async fn dial(
        &self,
        coordinator_source: CoordinatorSource,
        secret: Vec<u8>,
    ) -> Result<(Role, Credentials)> {
        let dialler = Dialler::new(self.credentials(secret), self.listen_scope.network.clone());
        let client = Client::arrive(
            &coordinator_source,
            &dialler,
            self.deadline,
            self.listen_scope.settings,
        )
        .await?;
        Ok((Role::Client(Cancellable(client, self.off.clone())), dialler.credentials))
    }

    fn credentials(&self, secret: Vec<u8>) -> Credentials {
        Credentials { secret: secret.into(), generation: 0, rank: self.rank }
    }

    fn log(&self) -> Log {
        Log(self.listen_scope.settings.log)
    }
}

fn cannot_listen(at: String, error: impl Display, fix: &str) -> Error {
    Error::new(ErrorKind::Start, format!("rank 0 cannot listen{at}: {error}{fix}")).blaming(0)
}
