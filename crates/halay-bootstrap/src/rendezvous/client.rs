//! The rendezvous as every rank but rank 0 sees it.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use halay_core::settings::Address;
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::Heartbeats;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::net::lookup_host;
use tokio::time::{Instant, sleep, timeout};

use super::{Application, Findings, QUIET_WAIT, Reply, Report, Roster, expiry};
use crate::dialler::{Dialler, Path};
use crate::frame;
use crate::handshake::Purpose;
use crate::rank_info::{RankInfo, host_name};
use crate::socket::{Socket, Stream};

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// Something other than rank 0 may hold its port, and say nothing.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
/// For rank 0 to say who is missing, once time is up.
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(2);
const ADVICE: &str = "; start rank 0, open its port, or correct HALAY_COORDINATOR; in containers, \
                      use host networking or publish the port";
const FILTER_ADVICE: &str = "; if the filter bars that address on rank 0's host, make the name \
                             resolve to it there too, or give HALAY_COORDINATOR an allowed one";

/// Where rank 0 is.
pub enum CoordinatorSource {
    Given(Address),
    /// If it `listens_already`, a failure to reach it is final.
    Announced {
        info: Box<RankInfo>,
        listens_already: bool,
    },
}

pub struct Client {
    rank: usize,
    reader: ReadHalf<Box<dyn Stream>>,
    writer: WriteHalf<Box<dyn Stream>>,
    deadline: Option<Instant>,
    pub heartbeats: Heartbeats,
}

/// Why one attempt at rank 0 failed.
struct Miss {
    why: String,
    is_final: bool,
}

impl Client {
    /// Dials rank 0 until it answers, refuses, or the deadline passes.
    pub async fn arrive(
        coordinator_source: &CoordinatorSource,
        dialler: &Dialler,
        deadline: Option<Instant>,
        log: Log,
    ) -> Result<Self> {
        let rank = dialler.credentials.rank;
        let target = match coordinator_source {
            CoordinatorSource::Given(coordinator) => format!("rank 0 at {coordinator}"),
            CoordinatorSource::Announced { info, .. } => info.label(0),
        };
        let unreached = |why: &str| {
            format!("rank {rank} ({}) cannot reach {target}: {why}", host_name().escape_debug())
        };
        let advice = match coordinator_source {
            CoordinatorSource::Given(_) if dialler.network.filter.is_some() => {
                [ADVICE, FILTER_ADVICE].concat()
            }
            CoordinatorSource::Given(_) => ADVICE.into(),
            // The dialler gives its own.
            CoordinatorSource::Announced { .. } => String::new(),
        };
        let mut warn_at = Some(Instant::now() + QUIET_WAIT);
        let (mut pause, mut last_miss) = (Duration::ZERO, Miss::passing("no answer").why);
        let socket = loop {
            let attempt = async {
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                let outcome = timeout(ATTEMPT_TIMEOUT, coordinator_source.dial(dialler)).await;
                outcome.unwrap_or_else(|_| Err(Miss::passing("no answer")))
            };
            tokio::select! {
                outcome = attempt => match outcome {
                    Ok(socket) => break socket,
                    Err(Miss { why, is_final: true }) => return Err(Error::new(ErrorKind::Start, unreached(&why))),
                    Err(Miss { why, .. }) => last_miss = why,
                },
                () = expiry(deadline) => {
                    let why = format!("{last_miss}, until HALAY_START_TIMEOUT passed{advice}");
                    return Err(Error::new(ErrorKind::Start, unreached(&why)).blaming(0));
                }
            }
            if warn_at.take_if(|at| *at < Instant::now()).is_some() {
                log.warn(unreached(&format!("{last_miss}; still trying{advice}")));
            }
            pause = (pause + pause / 4).clamp(FIRST_RETRY, LONGEST_RETRY);
        };
        let (reader, writer) = tokio::io::split(socket.into_stream());
        Ok(Client { rank, reader, writer, deadline, heartbeats: Heartbeats::default() })
    }

    pub async fn exchange_infos(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        info: Result<RankInfo>,
    ) -> Result<Roster> {
        // If rank 0 is gone, the reply says so.
        let _ = frame::write(&mut self.writer, &Application { size, agreed, info }).await;
        match self.reply(std::future::pending()).await? {
            Reply::Roster(roster) if roster.infos.len() == size => Ok(roster),
            _ => Err(self.lost_coordinator()),
        }
    }

    pub async fn exchange_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        let report = async { proving.await.map_or_else(Report::Failed, Report::Proven) };
        match self.reply(report).await? {
            Reply::Findings(findings) if findings.proofs.len() == size => Ok(findings),
            _ => Err(self.lost_coordinator()),
        }
    }

    /// Waits for rank 0's next word, and meanwhile sends `report` once it is ready.
    async fn reply(&mut self, report: impl Future<Output = Report>) -> Result<Reply> {
        let (lost, frozen) = (self.lost_coordinator(), self.silent_coordinator());
        let (deadline, heartbeats, silent_ticks) = (self.deadline, self.heartbeats, Cell::new(0));
        let speak = async {
            let (mut report, mut has_reported) = (pin!(report), false);
            while silent_ticks.get() <= heartbeats.ticks_allowed {
                let word = tokio::select! {
                    report = &mut report, if !has_reported => {
                        has_reported = true;
                        report
                    }
                    () = sleep(heartbeats.tick) => {
                        silent_ticks.set(silent_ticks.get() + 1);
                        Report::Ping
                    }
                    () = expiry(deadline) => Report::OutOfTime,
                };
                let _ = frame::write(&mut self.writer, &word).await;
                if matches!(word, Report::OutOfTime) {
                    sleep(LAST_WORD_TIMEOUT).await;
                    return lost.clone();
                }
            }
            frozen
        };
        let listen = async {
            loop {
                match frame::read(&mut self.reader).await {
                    Ok(Reply::Pong) => silent_ticks.set(0),
                    Ok(Reply::Failed(error)) => return Err(error),
                    reply => return reply.map_err(|_| lost.clone()),
                }
            }
        };
        tokio::select! {
            biased;
            reply = listen => reply,
            error = speak => Err(error),
        }
    }

    fn silent_coordinator(&self) -> Error {
        let message = format!(
            "rank {} heard nothing from rank 0 within HALAY_PEER_TIMEOUT during start-up; check that \
             process, and the network between them",
            self.rank
        );
        Error::new(ErrorKind::Start, message).blaming(0)
    }

    fn lost_coordinator(&self) -> Error {
        let message =
            format!("rank {} lost rank 0 during start-up; see rank 0's output", self.rank);
        Error::new(ErrorKind::Start, message).blaming(0)
    }
}

impl CoordinatorSource {
    async fn dial(&self, dialler: &Dialler) -> Result<Socket, Miss> {
        let outcome = match self {
            CoordinatorSource::Given(Address::Local(name)) => {
                dialler.race(0, vec![Path::Local(name.clone())], Purpose::Rendezvous).await
            }
            CoordinatorSource::Given(Address::Network(host, port)) => {
                let addresses = lookup_host((host.as_str(), *port)).await.map_err(Miss::passing)?;
                dialler.race(0, addresses.map(Path::given).collect(), Purpose::Rendezvous).await
            }
            CoordinatorSource::Announced { info, .. } => {
                dialler.dial(0, info, info.may_share_this_host(), Purpose::Rendezvous).await
            }
        };
        match (outcome, self) {
            (Ok(socket), _) => Ok(socket),
            (Err(unreached), CoordinatorSource::Announced { info, listens_already }) => Err(Miss {
                why: dialler.advise(info, &unreached).await,
                is_final: *listens_already || unreached.is_final(),
            }),
            (Err(unreached), _) => {
                Err(Miss { why: unreached.to_string(), is_final: unreached.is_final() })
            }
        }
    }
}

impl Miss {
    fn passing(why: impl ToString) -> Self {
        Miss { why: why.to_string(), is_final: false }
    }
}
