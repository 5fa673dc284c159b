//! The control thread's life once the job has formed: it opens links, keeps the tree whole, and
//! runs the clocks of liveness and progress.

use std::sync::Arc;
use std::time::Duration;

use halay_core::settings::Settings;
use halay_core::{Error, Log, RankSet};
use halay_engine::blame::{Evidence, Labels, Response, WitnessReport};
use halay_engine::progress::{self, Alarm, ProgressClock};
use halay_engine::{Change, Departure, Heartbeats, Liveness, News, tree};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::acceptor::{Accepted, Acceptor};
use crate::edges::{EdgeMessage, Edges, Relay, RelayRequest};
use crate::exit::SETTLE_POLL;
use crate::handler::{ControlHandler, Delivery, HandlerSlot};
use crate::handshake::Purpose;
use crate::incidents::{Incident, Incidents};
use crate::inquiry::Inquirer;
use crate::link_broker::LinkBroker;
use crate::linker::Linker;
use crate::rendezvous::expiry;
use crate::shared_state::SharedState;
use crate::stream::Stream;
use crate::{Topology, status};

/// For neighbours to take this rank's last notices.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
/// An orphan waits this long to find a new parent, since the whole job is usually ending.
const MOURNING: Duration = Duration::from_millis(20);
/// After a neighbour has gone, a rank with something to tell stays this long for the tree to mend.
const MENDING: Duration = Duration::from_millis(100);

/// What the control thread reacts to.
pub enum Event {
    Dial {
        channel: u64,
        peer: usize,
    },
    Fail(Error),
    /// A link has failed, and the error blames its other end.
    Doubt(Error),
    Leave(Departure),
    Heard(usize, EdgeMessage),
    Disconnected(usize),
    Adopted(usize, Stream),
    /// A connection has a new socket. One of its ends tells how that came about.
    Resumed(Option<Incident>),
    Inquired(usize, InquiryCause, Evidence),
    SetHandler(Arc<dyn ControlHandler>),
    Post(usize, Vec<u8>),
    Status(oneshot::Sender<Vec<u8>>),
}

/// Why a rank is inquired into.
pub enum InquiryCause {
    NoHeartbeat,
    /// It is no neighbour, and what was relayed to it brought no answer.
    NoAnswer,
    Symptom(Error),
}

pub struct Control {
    rank: usize,
    heartbeats: Heartbeats,
    label: Labels,
    inquirer: Inquirer,
    linker: Linker,
    shared_state: Arc<SharedState>,
    edges: Edges,
    liveness: Liveness,
    progress: ProgressClock,
    handler_slot: HandlerSlot,
    incidents: Incidents,
    /// Former neighbours.
    parted: RankSet,
    mended_at: Instant,
    departure: Option<Departure>,
}

impl Control {
    pub fn new(
        link_broker: Arc<LinkBroker>,
        topology: Arc<Topology>,
        settings: &Settings,
        shared_state: Arc<SharedState>,
    ) -> Self {
        let (rank, size, heartbeats) =
            (topology.rank(), topology.size(), Heartbeats::new(settings.peer_timeout));
        let labelled = topology.clone();
        let label: Labels = Arc::new(move |rank| labelled.label(rank));
        let inquirer = Inquirer { events: link_broker.events.clone(), link_broker, topology };
        Control {
            rank,
            heartbeats,
            linker: Linker {
                means: inquirer.clone(),
                shared_state: shared_state.clone(),
                patience: heartbeats.outage_limit(),
                encryption: settings.encryption,
            },
            incidents: Incidents::new(Log(settings.log)),
            shared_state,
            edges: Edges::new(rank, inquirer.events.clone()),
            liveness: Liveness::new(rank, size, heartbeats, label.clone()),
            progress: ProgressClock::new(heartbeats),
            handler_slot: HandlerSlot::default(),
            parted: RankSet::default(),
            mended_at: Instant::now(),
            departure: None,
            label,
            inquirer,
        }
    }

    /// Lets `halay status` find this rank.
    pub fn open_to_status(&self) {
        status::serve(self.inquirer.clone());
    }

    /// Returns when this rank has left.
    pub async fn run(
        mut self,
        mut acceptor: Acceptor,
        edges: Vec<(usize, Stream)>,
        visitors: Vec<Accepted>,
        mut events: UnboundedReceiver<Event>,
    ) {
        edges.into_iter().for_each(|(rank, stream)| self.edges.add(rank, stream));
        visitors.into_iter().for_each(|visitor| self.welcome(visitor));
        let mut next_tick = Instant::now() + self.heartbeats.tick;
        let (connections, limit) = (acceptor.connections.clone(), self.heartbeats.outage_limit());
        let is_settled = |news: &News| news.failure.is_some() || connections.settle(limit);
        let mut has_failed = false;
        let departure = loop {
            tokio::select! {
                // Heartbeats that have come count before a tick does.
                biased;
                Some(event) = events.recv() => self.handle(event),
                () = sleep_until(next_tick) => {
                    self.tick();
                    next_tick = Instant::now() + self.heartbeats.tick;
                }
                visitor = acceptor.next() => self.welcome(visitor),
                () = expiry(self.departure.as_ref().map(|_| Instant::now() + SETTLE_POLL)) => {}
            }
            self.follow_progress();
            self.follow_liveness();
            let (news, mended_at) = (self.liveness.news(), self.mended_at);
            if let Some(failure) = &news.failure {
                self.inquirer.link_broker.verbs.get().into_iter().for_each(|verbs| verbs.abandon());
                if !std::mem::replace(&mut has_failed, true) {
                    self.handler_slot.deliver(Delivery::Failure(failure.clone()));
                }
            }
            self.shared_state.post_news(news);
            // Peers that hear of the departure stop waiting for a connection to heal.
            let may_go =
                |own: &mut _| (!news.lacks(own) || mended_at <= Instant::now()) && is_settled(news);
            if let Some(departure) = self.departure.take_if(may_go) {
                break departure;
            }
        };

        // An orphan must not be taken in by a rank that has said its farewell.
        acceptor.refuse_visitors();
        self.liveness.handle_shutdown(departure);
        self.follow_liveness();
        let _ = timeout(FAREWELL_TIMEOUT, self.edges.close()).await;
        while !is_settled(self.liveness.news()) {
            sleep(SETTLE_POLL).await;
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Dial { channel, peer } => self.linker.dial(channel, peer),
            Event::Fail(error) => self.liveness.handle_failure(error),
            Event::Doubt(error) => match error.rank() {
                Some(peer) if peer != self.rank && peer < self.inquirer.topology.size() => {
                    self.inquire(peer, InquiryCause::Symptom(error));
                }
                _ => self.liveness.handle_failure(error),
            },
            Event::Leave(departure) => self.departure = Some(departure),
            Event::Heard(from, EdgeMessage::Notice(notice)) => {
                self.liveness.handle_notice(from, notice)
            }
            Event::Heard(from, EdgeMessage::Message(message)) => {
                self.handler_slot.deliver(Delivery::Message(from, message));
            }
            Event::Heard(from, EdgeMessage::Relay(relay)) => self.relay(from, relay),
            Event::Heard(_, EdgeMessage::Incident(incident)) => self.report(incident),
            Event::Resumed(incident) => {
                self.shared_state.meters.count_reconnection();
                incident.into_iter().for_each(|incident| self.report(incident));
            }
            Event::Disconnected(rank) => self.liveness.handle_disconnect(rank),
            Event::Adopted(parent, stream) => self.attach(parent, stream),
            Event::Inquired(suspect, inquiry_cause, evidence) => {
                self.judge(suspect, inquiry_cause, evidence)
            }
            Event::SetHandler(handler) => self.handler_slot.set_handler(handler),
            Event::Post(to, message) => self.edges.send(to, EdgeMessage::Message(message)),
            Event::Status(asker) => _ = asker.send(self.handler_slot.status(self.liveness.news())),
        }
    }

    fn tick(&mut self) {
        self.liveness.handle_tick();
        let (meters, news) = (&self.shared_state.meters, self.liveness.news());
        meters.take_sample();
        if news.failure.is_none() {
            self.progress.handle_tick(&meters.readings(), &news.left);
        }
        self.handler_slot.deliver(Delivery::Tick);
    }

    fn welcome(&mut self, visitor: Accepted) {
        let is_above = (self.rank + 1..self.inquirer.topology.size()).contains(&visitor.rank);
        match visitor.purpose {
            Purpose::Inquiry => _ = tokio::spawn(self.inquirer.clone().answer(visitor.socket)),
            Purpose::Adoption if is_above && !self.edges.has(visitor.rank) => {
                let key = (visitor.rank, visitor.purpose);
                if let Ok(stream) = self.inquirer.link_broker.keep(key, visitor.socket, true, None)
                {
                    self.attach(visitor.rank, stream);
                }
            }
            _ => self.linker.welcome(visitor),
        }
    }

    fn report(&mut self, incident: Incident) {
        match self.edges.parent() {
            Some(parent) => self.edges.send(parent, EdgeMessage::Incident(incident)),
            None => self.incidents.report(incident, &self.inquirer.topology),
        }
    }

    fn attach(&mut self, neighbour: usize, stream: Stream) {
        if !self.edges.has(neighbour) {
            self.edges.add(neighbour, stream);
            self.liveness.handle_attachment(neighbour);
            self.handler_slot.deliver(Delivery::Attachment(neighbour));
        }
    }

    fn relay(&mut self, neighbour: usize, relay: Relay) {
        let Relay { from, to, channel, relay_request, .. } = relay;
        let own = || self.shared_state.meters.reading((channel, from));
        match relay_request {
            _ if from.max(to) >= self.inquirer.topology.size() => {}
            _ if to != self.rank => self.edges.forward(relay, neighbour),
            RelayRequest::CallBack => self.linker.call_back(channel, from),
            RelayRequest::ReadingWanted => {
                self.send_relay_request(channel, from, RelayRequest::Reading(own()))
            }
            RelayRequest::Reading(theirs) => {
                self.progress.handle_answer((channel, from), own(), theirs)
            }
        }
    }

    fn send_relay_request(&self, channel: u64, to: usize, relay_request: RelayRequest) {
        let relay = Relay { from: self.rank, to, channel, relay_request, is_astray: false };
        self.edges.forward(relay, self.rank);
    }

    fn follow_progress(&mut self) {
        while let Some(alarm) = self.progress.poll_alarm() {
            match alarm {
                Alarm::Ask((channel, peer)) => {
                    self.send_relay_request(channel, peer, RelayRequest::ReadingWanted)
                }
                Alarm::Stopped(peer) => {
                    self.liveness.handle_symptom(progress::stopped(peer, self.rank, &self.label));
                }
                Alarm::Unheard(peer) => self.inquire(peer, InquiryCause::NoAnswer),
            }
        }
    }

    fn follow_liveness(&mut self) {
        while let Some((to, notice)) = self.liveness.poll_notice() {
            self.edges.send(to, EdgeMessage::Notice(notice));
        }
        while let Some(change) = self.liveness.poll_change() {
            match change {
                Change::Suspected(neighbour) => self.inquire(neighbour, InquiryCause::NoHeartbeat),
                Change::Parted(neighbour) => self.part(neighbour),
            }
        }
    }

    fn part(&mut self, neighbour: usize) {
        self.edges.remove(neighbour);
        self.handler_slot.deliver(Delivery::Loss(neighbour));
        self.parted.merge(&RankSet::from_iter([neighbour]));
        let mut orphans = tree::children(neighbour, self.inquirer.topology.size());
        if neighbour < self.rank || orphans.next().is_some() {
            self.mended_at = Instant::now() + MENDING;
        }
        if neighbour < self.rank {
            let (inquirer, gone, limit) = self.dialling_kit();
            tokio::spawn(async move {
                sleep(MOURNING).await;
                if let Some((parent, stream)) = inquirer.find_parent(&gone, limit).await {
                    let _ = inquirer.events.send(Event::Adopted(parent, stream));
                }
            });
        }
    }

    fn inquire(&self, suspect: usize, inquiry_cause: InquiryCause) {
        let (inquirer, gone, limit) = self.dialling_kit();
        tokio::spawn(async move {
            let evidence = inquirer.investigate(suspect, &gone, limit).await;
            let _ = inquirer.events.send(Event::Inquired(suspect, inquiry_cause, evidence));
        });
    }

    fn judge(&mut self, suspect: usize, inquiry_cause: InquiryCause, mut evidence: Evidence) {
        // The witnesses may be behind firewalls, and still be heard.
        let topology = &self.inquirer.topology;
        let is_elsewhere = |rank| {
            !topology.shares_host(rank) && topology.hosts()[rank] != topology.hosts()[suspect]
        };
        if self.liveness.lively().any(is_elsewhere) {
            evidence.witnesses.push(WitnessReport::Reached);
        }
        let (verdict, own, label) = (evidence.verdict(), self.rank, &self.label);
        match inquiry_cause {
            InquiryCause::NoHeartbeat => self.liveness.handle_verdict(suspect, verdict),
            InquiryCause::NoAnswer if evidence.suspect == Response::Answered => {}
            InquiryCause::NoAnswer => {
                self.liveness.handle_symptom(verdict.on_silence(own, suspect, label))
            }
            InquiryCause::Symptom(error) => {
                self.liveness.handle_symptom(verdict.on_symptom(error, own, suspect, label));
            }
        }
    }

    /// What a task needs to dial other ranks: the means, the ranks that are gone, and a limit.
    fn dialling_kit(&self) -> (Inquirer, RankSet, Duration) {
        let mut gone = self.parted.clone();
        gone.merge(&self.liveness.news().left);
        (self.inquirer.clone(), gone, self.heartbeats.inquiry_limit())
    }
}
