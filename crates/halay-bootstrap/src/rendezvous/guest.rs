//! The rendezvous as every rank but rank 0 sees it.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::time::Duration;

use halay_core::settings::Address;
use halay_core::{Error, ErrorKind, Log, Result};
use tokio::io::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, timeout};

use super::{Application, QUIET_WAIT, Reply, Report, Roster, expiry, listening_ip};
use crate::card::{Card, Proof};
use crate::frame;
use crate::handshake::{self, Credentials, Purpose, Refusal};
use crate::socket::{Socket, Stream};

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// For one address to answer, before the next gets its turn.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// For rank 0 to say who is missing, once time is up.
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Guest {
    rank: usize,
    reader: ReadHalf<Box<dyn Stream>>,
    writer: WriteHalf<Box<dyn Stream>>,
    deadline: Option<Instant>,
    own_ip: IpAddr,
    coordinator_ip: IpAddr,
}

impl Guest {
    /// Dials the coordinator until it answers, refuses, or the deadline passes.
    pub async fn arrive(
        coordinator: &Address,
        own: &Credentials,
        deadline: Option<Instant>,
        log: Log,
    ) -> Result<Self> {
        let rank = own.rank;
        let unreached = |why: &dyn std::fmt::Display| {
            format!("rank {rank} cannot reach rank 0 at {coordinator}: {why}")
        };
        let mut warn_at = Some(Instant::now() + QUIET_WAIT);
        let (mut pause, mut cause) = (FIRST_RETRY, io::Error::from(io::ErrorKind::TimedOut));
        let socket = loop {
            let attempt = async {
                let outcome = dial(coordinator, own).await;
                if matches!(outcome, Err(Refusal::Io(_))) {
                    sleep(pause).await;
                }
                outcome
            };
            tokio::select! {
                outcome = attempt => match outcome {
                    Ok(socket) => break socket,
                    Err(Refusal::Io(error)) => cause = error,
                    Err(refusal) => return Err(Error::new(ErrorKind::Start, unreached(&refusal))),
                },
                () = expiry(deadline) => {
                    let why = format!("{cause}, until HALAY_START_TIMEOUT passed; start rank 0, or correct HALAY_COORDINATOR");
                    return Err(Error::new(ErrorKind::Start, unreached(&why)).blaming(0));
                }
            }
            if warn_at.take_if(|at| *at < Instant::now()).is_some() {
                log.warn(unreached(&format_args!("{cause}; still trying")));
            }
            pause = LONGEST_RETRY.min(pause + pause / 4);
        };

        let ends = match &socket {
            Socket::Network(stream) => stream.local_addr().ok().zip(stream.peer_addr().ok()),
            Socket::Local(_) => None,
        };
        let loopback = Ipv4Addr::LOCALHOST.into();
        let (own_ip, coordinator_ip) =
            ends.map_or((loopback, loopback), |(own, far)| (own.ip(), far.ip()));
        let (reader, writer) = tokio::io::split(socket.into_stream());
        Ok(Guest {
            rank,
            reader,
            writer,
            deadline,
            own_ip: listening_ip(coordinator, own_ip),
            coordinator_ip,
        })
    }

    pub fn listening_ip(&self) -> IpAddr {
        self.own_ip
    }

    pub async fn exchange_cards(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        card: Card,
    ) -> Result<Roster> {
        // If rank 0 is gone, the reply says so.
        let _ = frame::write(&mut self.writer, &Application { size, agreed, card }).await;
        let mut roster = match self.reply(std::future::pending()).await? {
            Reply::Roster(roster) if roster.cards.len() == size => roster,
            _ => return Err(self.lost_coordinator()),
        };
        for address in roster.cards.iter_mut().filter_map(|card| card.address.as_mut()) {
            if address.ip().is_unspecified() {
                address.set_ip(self.coordinator_ip);
            }
        }
        Ok(roster)
    }

    pub async fn exchange_proofs(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Proof>>,
    ) -> Result<Vec<Proof>> {
        let report = async { proving.await.map_or_else(Report::Failed, Report::Proven) };
        match self.reply(report).await? {
            Reply::Proofs(proofs) if proofs.len() == size => Ok(proofs),
            _ => Err(self.lost_coordinator()),
        }
    }

    /// Waits for rank 0's next word, and meanwhile sends `report` once it is ready.
    async fn reply(&mut self, report: impl Future<Output = Report>) -> Result<Reply> {
        let (lost, deadline) = (self.lost_coordinator(), self.deadline);
        let speak = async {
            let mut expired = pin!(expiry(deadline));
            tokio::select! {
                report = report => {
                    let _ = frame::write(&mut self.writer, &report).await;
                    expired.await;
                }
                () = &mut expired => {}
            }
            let _ = frame::write(&mut self.writer, &Report::OutOfTime).await;
            sleep(LAST_WORD_TIMEOUT).await;
        };
        tokio::select! {
            reply = frame::read(&mut self.reader) => match reply {
                Ok(Reply::Failed(error)) => Err(error),
                reply => reply.map_err(|_| lost),
            },
            () = speak => Err(lost),
        }
    }

    fn lost_coordinator(&self) -> Error {
        let message =
            format!("rank {} lost rank 0 during start-up; see rank 0's output", self.rank);
        Error::new(ErrorKind::Start, message).blaming(0)
    }
}

/// Tries each address of the coordinator once.
async fn dial(coordinator: &Address, own: &Credentials) -> Result<Socket, Refusal> {
    let mut socket = match coordinator {
        Address::Local(name) => Socket::connect_local(name).await?,
        Address::Network(host, port) => {
            let mut outcome = Err(io::Error::other("the name has no address"));
            for address in tokio::net::lookup_host((host.as_str(), *port)).await? {
                let attempt = timeout(ATTEMPT_TIMEOUT, Socket::connect_network(address)).await;
                outcome = attempt.unwrap_or_else(|elapsed| Err(elapsed.into()));
                if outcome.is_ok() {
                    break;
                }
            }
            outcome?
        }
    };
    handshake::dial(socket.stream(), own, 0, Purpose::Rendezvous).await?;
    Ok(socket)
}
