//! The rendezvous as rank 0 sees it.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use halay_core::settings::Address;
use halay_core::{Error, ErrorKind, Log, RankSet, Result};
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::{Application, QUIET_WAIT, Reply, Report, Roster, any_ip, expiry, listening_ip};
use crate::card::{Card, Proof};
use crate::door::{Door, Visitor};
use crate::frame;
use crate::handshake::{self, Credentials, Purpose};
use crate::socket::{Listener, Stream};

/// For a guest to take a reply.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

type Writer = WriteHalf<Box<dyn Stream>>;

pub struct Host {
    door: Door,
    own_ip: IpAddr,
    deadline: Option<Instant>,
    log: Log,
    guests: BTreeMap<usize, Writer>,
    /// One task reads from each visitor.
    readers: JoinSet<()>,
    sender: mpsc::UnboundedSender<Event>,
    events: mpsc::UnboundedReceiver<Event>,
}

enum Event {
    /// The reader goes on only if it is told that the guest has a seat.
    Applied(usize, Box<Application>, Writer, tokio::sync::oneshot::Sender<()>),
    Reported(usize, Report),
    Gone(usize),
}

impl Host {
    pub async fn open(
        coordinator: &Address,
        own: &Credentials,
        deadline: Option<Instant>,
        log: Log,
    ) -> Result<Self> {
        let listener = bind(coordinator).await.map_err(|error| {
            let message = format!(
                "rank 0 cannot listen at {coordinator}: {error}; HALAY_COORDINATOR must name rank 0's \
                 host and a free port, and only one process may be rank 0"
            );
            Error::new(ErrorKind::Start, message).blaming(0)
        })?;
        let own_ip =
            listener.network_address().map_or(Ipv4Addr::LOCALHOST.into(), |bound| bound.ip());
        let (sender, events) = mpsc::unbounded_channel();
        let door = Door::open(vec![listener], own, log);
        Ok(Host {
            door,
            own_ip,
            deadline,
            log,
            guests: BTreeMap::new(),
            readers: JoinSet::new(),
            sender,
            events,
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
        let roster = self.gather_cards(Application { size, agreed, card }).await;
        self.door.close().await;
        self.announce(roster, Reply::Roster).await
    }

    pub async fn exchange_proofs(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Proof>>,
    ) -> Result<Vec<Proof>> {
        let proofs = self.gather_proofs(size, proving).await;
        self.announce(proofs, Reply::Proofs).await
    }

    async fn gather_cards(&mut self, own: Application) -> Result<Roster> {
        let size = own.size;
        let mut applications = BTreeMap::from([(0, own)]);
        let mut warn_at = Some(Instant::now() + QUIET_WAIT);
        while applications.len() < size {
            let late = || missing(size, &applications);
            let never_came = || {
                out_of_time(
                    late(),
                    "did not arrive",
                    "check that every rank was started with the same HALAY_COORDINATOR",
                )
            };
            tokio::select! {
                visitor = self.door.next() => self.listen_to(visitor),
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
        let cards = applications.into_values().map(|application| application.card).collect();
        Ok(Roster { generation: u64::from_le_bytes(generation), cards })
    }

    async fn gather_proofs(
        &mut self,
        size: usize,
        proving: impl Future<Output = Result<Proof>>,
    ) -> Result<Vec<Proof>> {
        let mut proving = pin!(proving);
        let mut proofs = BTreeMap::new();
        while proofs.len() < size {
            let stuck = || {
                out_of_time(
                    missing(size, &proofs),
                    "did not connect to the others",
                    "check the firewalls between the hosts",
                )
            };
            let (rank, proof) = tokio::select! {
                proof = &mut proving, if !proofs.contains_key(&0) => (0, proof?),
                Some(event) = self.events.recv() => match event {
                    Event::Reported(rank, Report::Proven(proof)) => (rank, proof),
                    Event::Reported(_, Report::Failed(error)) => return Err(error),
                    Event::Reported(_, Report::OutOfTime) => return Err(stuck()),
                    Event::Gone(rank) => return Err(gone(rank)),
                    Event::Applied(..) => continue,
                },
                () = expiry(self.deadline) => return Err(stuck()),
            };
            proofs.insert(rank, proof);
        }
        Ok(proofs.into_values().collect())
    }

    fn listen_to(&mut self, Visitor { rank, purpose, socket }: Visitor) {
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

    /// The job goes on without it.
    fn turn_away(&mut self, mut writer: Writer, objection: String) {
        self.log.warn(format_args!("rank 0 turned a process away: {objection}"));
        let reply = Reply::Failed(Error::new(ErrorKind::Start, objection));
        self.readers.spawn(async move { _ = frame::write(&mut writer, &reply).await });
    }

    /// Tells all guests the outcome at once. One that cannot be told is noticed as gone.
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

async fn bind(coordinator: &Address) -> io::Result<Listener> {
    let (host, port) = match coordinator {
        Address::Local(name) => return Listener::bind_local(name),
        Address::Network(host, port) => (host.as_str(), *port),
    };
    let mut addresses: Vec<_> = tokio::net::lookup_host((host, port)).await?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let first = addresses.first().ok_or_else(|| io::Error::other("the name has no address"))?;
    match Listener::bind_network((listening_ip(coordinator, first.ip()), port).into()) {
        // The address may be one that is forwarded here.
        Err(error)
            if error.kind() == io::ErrorKind::AddrNotAvailable && !first.ip().is_loopback() =>
        {
            Listener::bind_network((any_ip(first.ip()), port).into())
        }
        outcome => outcome,
    }
}

fn objection(
    rank: usize,
    application: &Application,
    seated: &BTreeMap<usize, Application>,
) -> Option<String> {
    let (label, size) = (application.card.label(rank), seated[&0].size);
    if application.size != size || rank >= size {
        let theirs = application.size;
        return Some(format!(
            "{label} has HALAY_SIZE={theirs} but rank 0 has {size}; give all ranks the same"
        ));
    }
    let holder = seated.get(&rank)?.card.host_name.escape_debug();
    Some(format!("{label} is taken by a process on {holder}; give each process its own HALAY_RANK"))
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
