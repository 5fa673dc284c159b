//! The rendezvous as rank 0 sees it.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, RankSet, Result};
use halay_engine::Heartbeats;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Application, Findings, QUIET_WAIT, Reply, Report, Roster, descriptors, expiry};
use crate::acceptor::{Accepted, Acceptor};
use crate::frame;
use crate::handshake::{self, Credentials, Purpose};
use crate::rank_info::RankInfo;
use crate::silence::Silence;
use crate::socket::{Listener, Stream};
use crate::topology::leaders;

/// For a client to take a reply.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
/// After a failure, for ranks that are just starting to come and hear of it.
const LATECOMER_TIMEOUT: Duration = Duration::from_millis(750);

type Writer = WriteHalf<Box<dyn Stream>>;

pub struct Host {
    acceptor: Acceptor,
    deadline: Option<Instant>,
    pub heartbeats: Heartbeats,
    silence: Silence,
    log: Log,
    /// What to do about a rank that never comes.
    advice: &'static str,
    guests: BTreeMap<usize, Writer>,
    /// One task reads from each visitor.
    readers: JoinSet<()>,
    sender: mpsc::UnboundedSender<Event>,
    events: mpsc::UnboundedReceiver<Event>,
}

enum Event {
    /// The reader goes on only if it is told that the client has a seat.
    Applied(usize, Box<Application>, Writer, tokio::sync::oneshot::Sender<()>),
    Reported(usize, Report),
    Gone(usize),
}

impl Host {
    pub fn open(
        listeners: Vec<Listener>,
        own: &Credentials,
        deadline: Option<Instant>,
        settings: &Settings,
    ) -> Self {
        let log = Log(settings.log);
        let advice = match settings.coordinator {
            Some(_) => "check that every rank was started with the same HALAY_COORDINATOR",
            None => "check that every rank runs and calls init",
        };
        let (sender, events) = mpsc::unbounded_channel();
        let acceptor = Acceptor::open(listeners, own, log);
        Host {
            acceptor,
            deadline,
            heartbeats: Heartbeats::default(),
            silence: Silence::default(),
            log,
            advice,
            guests: BTreeMap::new(),
            readers: JoinSet::new(),
            sender,
            events,
        }
    }

    pub async fn exchange_infos(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        info: Result<RankInfo>,
    ) -> Result<Roster> {
        let roster = self.gather_infos(Application { size, agreed, info }).await;
        if let Ok(Roster { infos, .. }) = &roster {
            self.silence = Silence::new(leaders(infos));
            self.acceptor.close().await;
        }
        let roster = self.announce(roster, Reply::Roster).await;
        if let Err(error) = &roster {
            let _ = timeout(LATECOMER_TIMEOUT, self.warn_latecomers(size, error)).await;
            self.acceptor.close().await;
        }
        roster
    }

    pub async fn exchange_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        let findings = self.gather_findings(size, proving).await;
        let findings = self.announce(findings, Reply::Findings).await;
        // The clients close first, since closing with a ping unread could discard the findings.
        let (readers, writers) =
            (std::mem::take(&mut self.readers), std::mem::take(&mut self.guests));
        tokio::spawn(
            async move { drop((timeout(SEND_TIMEOUT, readers.join_all()).await, writers)) },
        );
        findings
    }

    /// They would otherwise find nobody here, and blame rank 0.
    async fn warn_latecomers(&mut self, size: usize, error: &Error) {
        while self.guests.len() + 1 < size {
            tokio::select! {
                visitor = self.acceptor.next() => self.listen_to(visitor),
                Some(event) = self.events.recv() => if let Event::Applied(rank, _, mut writer, _) = event {
                    let _ = frame::write(&mut writer, &Reply::Failed(error.clone())).await;
                    self.guests.insert(rank, writer);
                }
            }
        }
    }

    async fn gather_infos(&mut self, own: Application) -> Result<Roster> {
        let (size, advice) = (own.size, self.advice);
        descriptors::reserve(size)?;
        self.acceptor.expect(size);
        let mut applications = BTreeMap::from([(0, own)]);
        let mut warn_at = Some(Instant::now() + QUIET_WAIT);
        while applications.len() < size {
            let late = || missing(size, &applications);
            // Each is at fault by itself, unlike ranks that cannot reach each other.
            let never_came = || {
                let error = out_of_time(late(), "did not arrive", advice);
                late().first().into_iter().fold(error, Error::blaming)
            };
            tokio::select! {
                visitor = self.acceptor.next() => self.listen_to(visitor),
                Some(event) = self.events.recv() => match event {
                    Event::Applied(rank, application, writer, seated) => {
                        match objection(rank, &application, &applications) {
                            Some(objection) => self.turn_away(writer, objection),
                            None => {
                                applications.insert(rank, *application);
                                self.guests.insert(rank, writer);
                                let _ = seated.send(());
                            }
                        }
                    }
                    Event::Reported(rank, Report::Ping) => self.answer_ping(rank).await,
                    Event::Reported(..) => return Err(never_came()),
                    Event::Gone(rank) => return Err(gone(rank)),
                },
                () = expiry(self.deadline) => return Err(never_came()),
                () = expiry(warn_at) => {
                    self.log.warn(format_args!("rank 0 is still waiting for {} to start", late()));
                    warn_at = None;
                }
            }
        }
        check_agreement(&applications)?;
        let generation =
            handshake::random().map_err(|error| Error::new(ErrorKind::System, error))?;
        let infos = applications
            .into_values()
            .map(|application| application.info)
            .collect::<Result<_>>()?;
        Ok(Roster { generation: u64::from_le_bytes(generation), infos })
    }

    async fn gather_findings(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Findings> {
        let mut proving = pin!(proving);
        let mut reports = BTreeMap::new();
        // Only now is every client known to ping at this pace.
        let mut next_tick = Instant::now() + self.heartbeats.tick;
        while reports.len() < size {
            let stuck = || {
                out_of_time(
                    missing(size, &reports),
                    "did not connect to the others",
                    "check the firewalls between the hosts",
                )
            };
            let (rank, found) = tokio::select! {
                biased;
                found = &mut proving, if !reports.contains_key(&0) => (0, found?),
                Some(event) = self.events.recv() => match event {
                    Event::Reported(rank, Report::Proven(found)) => (rank, found),
                    Event::Reported(_, Report::Failed(error)) => return Err(error),
                    Event::Reported(_, Report::OutOfTime) => return Err(stuck()),
                    Event::Reported(rank, Report::Ping) => {
                        self.silence.handle_ping(rank);
                        self.answer_ping(rank).await;
                        continue;
                    }
                    Event::Gone(rank) => return Err(gone(rank)),
                    Event::Applied(..) => continue,
                },
                () = sleep_until(next_tick) => {
                    next_tick = Instant::now() + self.heartbeats.tick;
                    self.silence.handle_tick(self.heartbeats)?;
                    continue;
                }
                () = expiry(self.deadline) => return Err(stuck()),
            };
            reports.insert(rank, found);
        }
        let mut all = Findings::default();
        for found in reports.into_values() {
            all.proofs.extend(found.proofs);
            all.rdma.extend(found.rdma);
            all.interfaces.extend(found.interfaces);
        }
        Ok(all)
    }

    fn listen_to(&mut self, Accepted { rank, purpose, socket }: Accepted) {
        if purpose != Purpose::Rendezvous {
            return;
        }
        let events = self.sender.clone();
        self.readers.spawn(async move {
            let (mut reader, writer) = tokio::io::split(socket.into_stream());
            let Ok(application) = frame::read(&mut reader).await else { return };
            let (seated, seat) = tokio::sync::oneshot::channel();
            let _ = events.send(Event::Applied(rank, application, writer, seated));
            if seat.await.is_ok() {
                while let Ok(report) = frame::read(&mut reader).await {
                    let _ = events.send(Event::Reported(rank, report));
                }
                let _ = events.send(Event::Gone(rank));
            }
        });
    }

    async fn answer_ping(&mut self, rank: usize) {
        if let Some(writer) = self.guests.get_mut(&rank) {
            let _ = timeout(SEND_TIMEOUT, frame::write(writer, &Reply::Pong)).await;
        }
    }

    /// The job goes on without it.
    fn turn_away(&mut self, mut writer: Writer, objection: String) {
        self.log.warn(format_args!("rank 0 turned a process away: {objection}"));
        let reply = Reply::Failed(Error::new(ErrorKind::Start, objection));
        self.readers.spawn(async move { _ = frame::write(&mut writer, &reply).await });
    }

    /// Tells all clients the outcome at once. One that cannot be told is noticed as gone.
    async fn announce<T: Clone>(&mut self, outcome: Result<T>, reply: fn(T) -> Reply) -> Result<T> {
        let reply = outcome.clone().map_or_else(Reply::Failed, reply);
        let bytes: Arc<[u8]> =
            frame::encode(&reply).map_err(|error| Error::new(ErrorKind::System, error))?.into();
        let sends = std::mem::take(&mut self.guests).into_iter().map(|(rank, mut writer)| {
            let bytes = bytes.clone();
            async move {
                let _ = timeout(SEND_TIMEOUT, writer.write_all(&bytes)).await;
                (rank, writer)
            }
        });
        self.guests = sends.collect::<JoinSet<_>>().join_all().await.into_iter().collect();
        outcome
    }
}

fn objection(
    rank: usize,
    application: &Application,
    seated: &BTreeMap<usize, Application>,
) -> Option<String> {
    let label = |application: &Application| {
        application.info.as_ref().map_or_else(|_| format!("rank {rank}"), |info| info.label(rank))
    };
    let (holder, label, size) = (seated.get(&rank).map(label), label(application), seated[&0].size);
    if application.size != size || rank >= size {
        let theirs = application.size;
        return Some(format!(
            "{label} has HALAY_SIZE={theirs} but rank 0 has {size}; give all ranks the same"
        ));
    }
    Some(format!("{label} is taken, by {}; give each process its own HALAY_RANK", holder?))
}

fn check_agreement(applications: &BTreeMap<usize, Application>) -> Result<()> {
    let mut settings = BTreeMap::<&str, BTreeMap<&str, Vec<usize>>>::new();
    for (&rank, application) in applications {
        for (name, value) in &application.agreed {
            settings.entry(name).or_default().entry(value).or_default().push(rank);
        }
    }
    let Some((name, values)) = settings.into_iter().find(|(_, values)| values.len() > 1) else {
        return Ok(());
    };
    let claim = |(value, ranks)| format!("{value} on {}", RankSet::from_iter(ranks));
    let claims: Vec<_> = values.into_iter().map(claim).collect();
    let message =
        format!("ranks disagree on {name}: {}; give all ranks the same", claims.join("; "));
    Err(Error::new(ErrorKind::Setting, message))
}

fn missing<T>(size: usize, present: &BTreeMap<usize, T>) -> RankSet {
    (0..size).filter(|rank| !present.contains_key(rank)).collect()
}

fn out_of_time(late: RankSet, what: &str, fix: &str) -> Error {
    let error =
        Error::new(ErrorKind::Start, format!("{late} {what} within HALAY_START_TIMEOUT; {fix}"));
    late.only().into_iter().fold(error, Error::blaming)
}

fn gone(rank: usize) -> Error {
    Error::new(ErrorKind::Start, format!("rank {rank} ended during start-up; see its output"))
        .blaming(rank)
}
