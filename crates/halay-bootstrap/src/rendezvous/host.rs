//! The rendezvous as rank 0 sees it.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use halay_connection::frame;
use halay_connection::messages::converse;
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, RankSet, Result};
use halay_engine::Heartbeats;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::silence::Silence;
use super::{
    Admission, Application, Conclusions, Findings, QUIET_WAIT, Reply, Report, Roster, descriptors,
    expiry,
};
use crate::acceptor::{Accepted, Acceptor};
use crate::handshake::{self, Credentials, Purpose};
use crate::rank_info::RankInfo;
use crate::socket::Listener;
use crate::stream::Stream;
use crate::topology::leaders;

/// For the clients to take their last reply and close, before rank 0 goes on, and at all.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(250);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// After a failure, for ranks that are just starting to come and hear of it.
const LATECOMER_TIMEOUT: Duration = Duration::from_millis(750);

pub struct Host {
    acceptor: Acceptor,
    deadline: Option<Instant>,
    heartbeats: Heartbeats,
    log: Log,
    /// What to do about a rank that never comes.
    advice: &'static str,
    /// Every rank's, once all have come.
    infos: Vec<RankInfo>,
    clients: BTreeMap<usize, UnboundedSender<Reply>>,
    /// The tasks that read applications, and those that talk to the clients.
    readers: JoinSet<()>,
    conversations: JoinSet<()>,
    sender: UnboundedSender<Event>,
    events: UnboundedReceiver<Event>,
}

enum Event {
    Applied(usize, Box<Application>, Stream),
    /// With no report, it is a heartbeat.
    Heard(usize, Option<Report>),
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
        let (sender, events) = unbounded_channel();
        Host {
            acceptor: Acceptor::open(listeners, own, log),
            deadline,
            heartbeats: Heartbeats::new(settings.peer_timeout),
            log,
            advice,
            infos: Vec::new(),
            clients: BTreeMap::new(),
            readers: JoinSet::new(),
            conversations: JoinSet::new(),
            sender,
            events,
        }
    }

    pub async fn exchange_infos(
        &mut self,
        size: usize,
        agreed: Vec<(String, String)>,
        info: Result<RankInfo>,
    ) -> Result<Admission> {
        let gathered = self.gather_infos(Application { size, agreed, info }).await;
        if let Err(error) = &gathered {
            self.tell_each(|_| Reply::Failed(error.clone()));
            let _ = timeout(LATECOMER_TIMEOUT, self.warn_latecomers(size, error)).await;
            self.hand_over().await;
        }
        self.acceptor.close().await;
        let (generation, roster) = (gathered?, Roster::new(&self.infos));
        let admission =
            |rank| Admission { generation, source: roster.source_for(rank, &self.infos) };
        self.tell_each(|rank| Reply::Admitted(admission(rank)));
        Ok(admission(0))
    }

    pub async fn exchange_findings(
        &mut self,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Conclusions> {
        let own = match self.gather_findings(proving).await {
            Ok(all) => {
                let conclusions = Conclusions::for_each_rank(&self.infos, &all);
                self.tell_each(|rank| Reply::Concluded(conclusions(rank)));
                Ok(conclusions(0))
            }
            Err(error) => {
                self.tell_each(|_| Reply::Failed(error.clone()));
                Err(error)
            }
        };
        self.hand_over().await;
        own
    }

    /// The clients close first, since closing with a heartbeat unread could discard their last reply.
    async fn hand_over(&mut self) {
        let (conversations, clients) =
            (std::mem::take(&mut self.conversations), std::mem::take(&mut self.clients));
        let closing =
            async move { drop((timeout(CLOSE_TIMEOUT, conversations.join_all()).await, clients)) };
        let _ = timeout(HANDOVER_TIMEOUT, tokio::spawn(closing)).await;
    }

    /// They would otherwise find nobody here, and blame rank 0.
    async fn warn_latecomers(&mut self, size: usize, error: &Error) {
        while self.clients.len() + 1 < size {
            tokio::select! {
                visitor = self.acceptor.next() => self.listen_to(visitor),
                Some(event) = self.events.recv() => if let Event::Applied(rank, _, stream) = event {
                    let _ = self.seat(rank, stream).send(Reply::Failed(error.clone()));
                }
            }
        }
    }

    /// Returns the job's generation.
    async fn gather_infos(&mut self, own: Application) -> Result<u64> {
        let (size, advice) = (own.size, self.advice);
        descriptors::check_rank_0(size)?;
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
                    Event::Applied(rank, application, stream) => {
                        match objection(rank, &application, &applications) {
                            Some(objection) => self.turn_away(stream, objection),
                            None => {
                                applications.insert(rank, *application);
                                self.seat(rank, stream);
                            }
                        }
                    }
                    Event::Heard(_, None) => {}
                    Event::Heard(..) => return Err(never_came()),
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
        let infos = applications.into_values().map(|application| application.info);
        self.infos = infos.collect::<Result<_>>()?;
        Ok(u64::from_le_bytes(generation))
    }

    async fn gather_findings(
        &mut self,
        proving: impl Future<Output = Result<Findings>>,
    ) -> Result<Vec<Findings>> {
        let (size, mut proving) = (self.infos.len(), pin!(proving));
        let (mut silence, mut roster) = (Silence::new(leaders(&self.infos)), None);
        let mut reports = BTreeMap::new();
        // Only now is every client known to beat at this pace.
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
                    Event::Heard(rank, Some(Report::Proven(found))) => (rank, found),
                    Event::Heard(_, Some(Report::Failed(error))) => return Err(error),
                    Event::Heard(_, Some(Report::OutOfTime)) => return Err(stuck()),
                    Event::Heard(rank, Some(Report::RosterWanted)) => {
                        let roster = roster.get_or_insert_with(|| Roster::new(&self.infos));
                        let _ = self.clients[&rank].send(Reply::Roster(roster.clone()));
                        continue;
                    }
                    Event::Heard(rank, None) => {
                        silence.handle_heartbeat(rank);
                        continue;
                    }
                    Event::Gone(rank) => return Err(gone(rank)),
                    Event::Applied(..) => continue,
                },
                () = sleep_until(next_tick) => {
                    next_tick = Instant::now() + self.heartbeats.tick;
                    silence.handle_tick(self.heartbeats)?;
                    continue;
                }
                () = expiry(self.deadline) => return Err(stuck()),
            };
            reports.insert(rank, found);
        }
        Ok(reports.into_values().collect())
    }

    fn listen_to(&mut self, Accepted { rank, purpose, socket }: Accepted) {
        if purpose == Purpose::Rendezvous
            && let Ok(mut stream) = socket.into_stream()
        {
            let events = self.sender.clone();
            self.readers.spawn(async move {
                if let Ok(application) = frame::read(&mut stream.io()).await {
                    let _ = events.send(Event::Applied(rank, application, stream));
                }
            });
        }
    }

    /// Returns where its replies go.
    fn seat(&mut self, rank: usize, stream: Stream) -> &UnboundedSender<Reply> {
        let ((replies, outbox), events) = (unbounded_channel(), self.sender.clone());
        let talking = self.talk(stream, outbox, move |event| _ = events.send(event), rank);
        self.conversations.spawn(talking);
        self.clients.entry(rank).insert_entry(replies).into_mut()
    }

    /// The job goes on without it.
    fn turn_away(&mut self, stream: Stream, objection: String) {
        self.log.warn(format_args!("rank 0 turned a process away: {objection}"));
        let (replies, outbox) = unbounded_channel();
        let _ = replies.send(Reply::Failed(Error::new(ErrorKind::Start, objection)));
        let talking = self.talk(stream, outbox, drop, 0);
        self.readers.spawn(async move { drop((talking.await, replies)) });
    }

    /// Ends when the client closes. Its silence is judged beside that of the others.
    fn talk<F: Fn(Event)>(
        &self,
        mut stream: Stream,
        outbox: UnboundedReceiver<Reply>,
        report: F,
        rank: usize,
    ) -> impl Future<Output = ()> + use<F> {
        let heartbeats = self.heartbeats;
        async move {
            let deliver = |message, _| report(Event::Heard(rank, message));
            let _ =
                converse(tokio::io::split(stream.io()), heartbeats, outbox, deliver, || true).await;
            report(Event::Gone(rank));
        }
    }

    fn tell_each(&self, reply: impl Fn(usize) -> Reply) {
        self.clients.iter().for_each(|(&rank, replies)| _ = replies.send(reply(rank)));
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
