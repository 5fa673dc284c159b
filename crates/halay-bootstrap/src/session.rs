//! The handle through which the rest of a rank uses its control thread.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Result};
use halay_engine::{Departure, News};
use halay_transport::{Channel, Connector, Doorbell, Gauge, Link};
use halay_verbs::{ByteCounts, Memory};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::control::{Control, Event};
use crate::exit::settle_at_exit;
use crate::link_load::keep_sampling;
use crate::shared_state::SharedState;
use crate::startup::{Started, start};
use crate::verbs::Verbs;
use crate::{ControlHandler, ControlSender, ForkGuard, Identity, Meters, Topology, Upgrade};

/// In a channel's number, this bit makes its links between hosts encrypted TCP, whatever the others
/// are. It is for bytes that will be deserialised.
pub const ENCRYPTED: u64 = 1 << 63;
/// A rank that fails the others' start-up ends this long before them, so that a launcher blames it.
const CULPRITS_LEAD: Duration = Duration::from_millis(250);

/// A rank's membership of a job. It lasts until [`leave`](Self::leave), or until it is dropped.
pub struct Session {
    job: u32,
    fork_guard: ForkGuard,
    topology: Arc<Topology>,
    verbs: Option<Arc<Verbs>>,
    shared_state: Arc<SharedState>,
    events: UnboundedSender<Event>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Session {
    /// Returns when every rank has started. With no identity, there is no thread and no socket.
    pub fn join(
        identity: Option<Identity>,
        settings: &Settings,
        upgrade: Option<Upgrade>,
    ) -> Result<Self> {
        let (shared_state, (events, inbox)) =
            (Arc::new(SharedState::new(upgrade)), unbounded_channel());
        let fork_guard = ForkGuard::here();
        let Some(identity) = identity else {
            return Ok(Session {
                job: 0,
                fork_guard,
                topology: Topology::alone().into(),
                verbs: None,
                shared_state,
                events,
                thread: None.into(),
            });
        };

        let rank = identity.rank;
        let no_thread = move |why: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::System,
                format!("rank {rank} cannot run its control thread: {why}"),
            )
            .blaming(rank)
        };
        let (report, outcome) = mpsc::channel();
        let (settings, posted, own_events) =
            (settings.clone(), shared_state.clone(), events.clone());
        let live = async move |report: mpsc::Sender<_>| match start(identity, &settings, own_events)
            .await
        {
            Err(error) => _ = report.send(Err(error)),
            Ok(Started { link_broker, topology, acceptor, edges, visitors }) => {
                let (job, topology) = (link_broker.job(), Arc::new(topology));
                let verbs = link_broker.verbs.get().cloned();
                if topology.hosts().iter().any(|&host| host != 0) {
                    settle_at_exit(&link_broker.connections);
                    let connections = link_broker.connections.clone();
                    tokio::spawn(keep_sampling(connections, posted.meters.clone()));
                }
                let control = Control::new(link_broker, topology.clone(), &settings, posted);
                control.open_to_status();
                let _ = report.send(Ok((job, topology, verbs)));
                control.run(acceptor, edges, visitors, inbox).await;
            }
        };
        let run = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => _ = report.send(Err(no_thread(&error))),
            Ok(runtime) => {
                runtime.block_on(live(report));
                // A name lookup cannot be interrupted, and may take long.
                runtime.shutdown_background();
            }
        };
        let thread = thread::Builder::new()
            .name("halay-control".into())
            .spawn(run)
            .map_err(|error| no_thread(&error))?;

        match outcome.recv().unwrap_or_else(|error| Err(no_thread(&error))) {
            Ok((job, topology, verbs)) => Ok(Session {
                job,
                fork_guard,
                topology,
                verbs,
                shared_state,
                events,
                thread: Some(thread).into(),
            }),
            Err(error) => {
                let _ = thread.join();
                if error.rank().is_some_and(|culprit| culprit != rank) {
                    thread::sleep(CULPRITS_LEAD);
                }
                Err(error)
            }
        }
    }

    /// The layout of the job.
    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Tells this job from others, and is the same on all its ranks.
    pub fn job(&self) -> u32 {
        self.job
    }

    /// Whether this is a forked child of the rank, which must touch nothing of the session.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.fork_guard.is_here()
    }

    /// The gauges of this rank's links.
    pub fn meters(&self) -> Arc<Meters> {
        self.shared_state.meters.clone()
    }

    /// Lets this rank's RDMA links, if it has any, send `memory` with no copy.
    pub fn register(&self, memory: &mut Memory) {
        self.verbs.iter().filter(|_| !self.is_inherited()).for_each(|verbs| verbs.register(memory));
    }

    /// What this rank's RDMA links have carried.
    pub fn rdma_traffic(&self) -> ByteCounts {
        self.verbs.as_ref().map(|verbs| verbs.traffic()).unwrap_or_default()
    }

    /// A doorbell that rings whenever there is news or a link has opened.
    pub fn doorbell(&self) -> Result<Arc<Doorbell>> {
        let doorbell = Arc::new(Doorbell::new().map_err(|error| {
            let own = self.topology.label(self.topology.rank());
            Error::new(
                ErrorKind::System,
                format!("{own} cannot make an eventfd: {error}; check `ulimit -n`"),
            )
        })?);
        self.shared_state.subscribe(&doorbell);
        Ok(doorbell)
    }

    /// Rings every doorbell.
    pub fn wake_sleepers(&self) {
        self.shared_state.ring();
    }

    /// The channel that has this number on each of `members`, which have this rank at place
    /// `rank`. Its peers are places too. Ask once for each number.
    pub fn channel(&self, number: u64, members: Arc<[usize]>, rank: usize) -> Channel {
        let size = members.len();
        let (shared_state, events) = (self.shared_state.clone(), self.events.clone());
        let (dialled, fork_guard) = (HashSet::new(), self.fork_guard);
        let connector =
            OnDemand { rank, members, channel: number, dialled, fork_guard, shared_state, events };
        Channel::new(rank, size, Box::new(connector))
    }

    /// For messages to this rank's neighbours.
    pub fn control_sender(&self) -> ControlSender {
        ControlSender(self.events.clone())
    }

    /// Gives `handler` the messages that have come, and all that will.
    pub fn set_handler(&self, handler: Arc<dyn ControlHandler>) {
        let _ = self.events.send(Event::SetHandler(handler));
    }

    /// What is known to have gone wrong.
    pub fn news(&self) -> News {
        self.shared_state.news()
    }

    /// Fails the job on every rank, unless it has failed already.
    pub fn fail(&self, error: Error) {
        let _ = self.events.send(Event::Fail(error));
    }

    /// Fails the job over a link whose other end `error` blames, once an inquiry has shown whether
    /// that end is at fault, or this one, or the path.
    pub fn doubt(&self, error: Error) {
        let _ = self.events.send(Event::Doubt(error));
    }

    /// Tells the other ranks how far this one got on each channel, and ends the control thread.
    pub fn leave(&self, finished: Vec<(u64, u64)>) {
        let (rank, panicked) = (self.topology.rank(), thread::panicking());
        // The lock is held throughout, so that a second caller also waits.
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            let _ = self.events.send(Event::Leave(Departure { rank, finished, panicked }));
            let _ = thread.join();
            self.shared_state.discard_links(|_| true);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.leave(Vec::new());
    }
}

struct OnDemand {
    rank: usize,
    members: Arc<[usize]>,
    channel: u64,
    dialled: HashSet<usize>,
    fork_guard: ForkGuard,
    shared_state: Arc<SharedState>,
    events: UnboundedSender<Event>,
}

impl Connector for OnDemand {
    fn poll_link(&mut self, place: usize) -> Result<Option<Box<dyn Link>>> {
        let peer = self.members[place];
        if peer < self.members[self.rank] && self.dialled.insert(peer) {
            let _ = self.events.send(Event::Dial { channel: self.channel, peer });
        }
        self.shared_state.take_link((self.channel, peer)).transpose()
    }

    fn gauge(&mut self, place: usize) -> Arc<Gauge> {
        self.shared_state.meters.gauge((self.channel, self.members[place]))
    }
}

impl Drop for OnDemand {
    fn drop(&mut self) {
        if self.fork_guard.is_here() {
            self.shared_state.discard_links(|channel| channel == self.channel);
            self.shared_state.meters.forget(self.channel);
        }
    }
}
