//! The rendezvous as every rank but rank 0 sees it.

use std::future::pending;
use std::io;
use std::pin::pin;
use std::time::Duration;

use halay_connection::frame;
use halay_connection::messages::converse;
use halay_core::settings::{Address, Settings};
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::Heartbeats;
use tokio::net::lookup_host;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Admission, Application, Conclusions, Findings, QUIET_WAIT, Reply, Report, Roster, expiry,
};
use crate::dialler::{Dialler, Path};
use crate::handshake::Purpose;
use crate::rank_info::{RankInfo, host_name};
use crate::stream::Proven;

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
    application: Option<oneshot::Sender<Application>>,
    /// Dropping this closes the connection.
    reports: UnboundedSender<Report>,
    /// An error ends them.
    replies: UnboundedReceiver<io::Result<Reply>>,
    deadline: Option<Instant>,
}

/// Why one attempt at rank 0 failed.
struct Miss {
    why: String,
    is_final: bool,
    /// Whether rank 0 listened on this host, and no longer does.
    has_ended: bool,
}

impl Client {
    /// Dials rank 0 until it answers, refuses, or the deadline passes.
    pub async fn arrive(
        coordinator_source: &CoordinatorSource,
        dialler: &Dialler,
        deadline: Option<Instant>,
        settings: &Settings,
    ) -> Result<Self> {
        let (rank, log) = (dialler.credentials.rank, Log(settings.log));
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
                    Err(Miss { why, is_final: true, has_ended }) => {
                        let error = Error::new(ErrorKind::Start, unreached(&why));
                        return Err(if has_ended { error.blaming(0) } else { error });
                    }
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
        let ((reports, outbox), (inbox, replies)) = (unbounded_channel(), unbounded_channel());
        let ((application, applied), heartbeats) =
            (oneshot::channel(), Heartbeats::new(settings.peer_timeout));
        tokio::spawn(async move {
            let conversation = async {
                let mut stream = socket.into_stream()?;
                let application: Application = applied.await.map_err(io::Error::other)?;
                frame::write(&mut stream.io(), &application).await?;
                let deliver = |reply: Option<_>, _| {
                    reply.into_iter().for_each(|reply| _ = inbox.send(Ok(reply)))
                };
                converse(tokio::io::split(stream.io()), heartbeats, outbox, deliver, || false).await
            };
            if let Err(error) = conversation.await {
                let _ = inbox.send(Err(error));
            }
        });
        Ok(Client { rank, application: Some(application), reports, replies, deadline })
    }

    pub async fn exchange_infos(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        info: Result<RankInfo>,
    ) -> Result<Admission> {
        // If rank 0 is gone, the reply says so.
        let _ =
            self.application.take().map(|to| to.send(Application { size, agreed, info }).is_ok());
        match self.reply(pending()).await? {
            Reply::Admitted(admission) => Ok(admission),
            _ => Err(self.lost_coordinator()),
        }
    }

    /// The roster from `fetching`, or else from rank 0.
    pub async fn await_roster(
        &mut self,
        fetching: impl Future<Output = io::Result<Roster>>,
    ) -> Result<Roster> {
        let reports = self.reports.clone();
        let fetching = async {
            let Ok(roster) = fetching.await else {
                let _ = reports.send(Report::RosterWanted);
                return pending().await;
            };
            Ok(Reply::Roster(roster))
        };
        let reply = tokio::select! {
            reply = fetching => reply,
            reply = self.reply(pending()) => reply,
        };
        let Reply::Roster(roster) = reply? else { return Err(self.lost_coordinator()) };
        Ok(roster)
    }

    pub async fn exchange_findings(
        &mut self,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Conclusions> {
        let report = async { proving.await.map_or_else(Report::Failed, Report::Proven) };
        match self.reply(report).await? {
            Reply::Concluded(conclusions) => Ok(conclusions),
            _ => Err(self.lost_coordinator()),
        }
    }

    /// Waits for rank 0's next word, and meanwhile sends `report` once it is ready.
    async fn reply(&mut self, report: impl Future<Output = Report>) -> Result<Reply> {
        let speak = async {
            let (mut report, mut has_reported) = (pin!(report), false);
            loop {
                tokio::select! {
                    report = &mut report, if !has_reported => drop(self.reports.send(report)),
                    () = expiry(self.deadline) => break,
                }
                has_reported = true;
            }
            let _ = self.reports.send(Report::OutOfTime);
            sleep(LAST_WORD_TIMEOUT).await;
        };
        let reply = tokio::select! {
            biased;
            reply = self.replies.recv() => reply,
            () = speak => None,
        };
        match reply {
            Some(Ok(Reply::Failed(error))) => Err(error),
            Some(Ok(reply)) => Ok(reply),
            Some(Err(error)) if error.kind() == io::ErrorKind::TimedOut => {
                Err(self.silent_coordinator())
            }
            _ => Err(self.lost_coordinator()),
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
    async fn dial(&self, dialler: &Dialler) -> Result<Proven, Miss> {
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
                has_ended: *listens_already && info.may_share_this_host() && unreached.is_refused(),
            }),
            (Err(unreached), _) => {
                Err(Miss { is_final: unreached.is_final(), ..Miss::passing(unreached) })
            }
        }
    }
}

impl Miss {
    fn passing(why: impl ToString) -> Self {
        Miss { why: why.to_string(), is_final: false, has_ended: false }
    }
}
