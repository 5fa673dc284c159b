//! A rank's one thread, which moves its worker's data and runs its server.
//!
//! It stays awake only while the rank's own worker waits for it, and so has no use for its core. At
//! all other times, and on a rank that only serves, it sleeps as soon as nothing moves.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halay::{Error, ErrorKind, Result, World};
use halay_bootstrap::Topology;
use halay_engine::Heartbeats;
use halay_runtime::context::Job;
use halay_schedule::Fabric;
use halay_transport::{Doorbell, Pacer, WaitMode, sleep};

use crate::Report;
use crate::connection::Connection;
use crate::request::Request;
use crate::server::Service;
use crate::start::label;
use crate::worker::{Client, Loan};

/// For peers to read the cause of a failure. Closing a socket sooner could discard it.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// What the program tells the thread.
pub enum Order {
    Begin(Request),
    Lend(Loan),
    /// The program has nothing to do until the answer comes.
    Wait,
    Fail(Error),
}

/// The program's hold on the thread. Dropping it while that runs is a failure of this rank.
pub struct Handle {
    pub world: World,
    orders: Sender<Order>,
    doorbell: Arc<Doorbell>,
    thread: Option<JoinHandle<Result<Report>>>,
    outcome: Result<Report>,
}

pub struct Node {
    world: World,
    orders: Receiver<Order>,
    doorbell: Arc<Doorbell>,
    service: Option<Service>,
    client: Option<Client>,
    heartbeats: Heartbeats,
}

impl Handle {
    pub fn order(&self, order: Order) {
        // A thread that has ended gives its reason when it is joined.
        let _ = self.orders.send(order);
        self.doorbell.ring();
    }

    /// Refuses in a forked child, which has no thread.
    pub fn check_process(&self) -> Result<()> {
        if !self.world.as_ref().job().session.is_inherited() {
            return Ok(());
        }
        let message = format!(
            "this process is a fork of rank {}, and cannot use its parameter server; make all \
             calls in the process that started it",
            self.world.rank()
        );
        Err(Error::new(ErrorKind::InvalidCall, message))
    }

    /// Waits for the thread to end.
    pub fn join(&mut self) -> Result<Report> {
        if let Some(Ok(outcome)) = self.thread.take().map(JoinHandle::join) {
            self.outcome = outcome;
        }
        self.outcome.clone()
    }

    /// Ends the thread, which tells its peers that this rank did `what`.
    pub fn abandon(&mut self, what: &str) -> Result<Report> {
        let what = if thread::panicking() { "panicked; see its output" } else { what };
        self.order(Order::Fail(own_fault(&self.world, ErrorKind::PeerLeft, what)));
        self.join()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            std::mem::forget(self.thread.take());
        } else if self.thread.is_some() {
            let _ = self.abandon(
                "left the parameter server early; see its output, and check that each worker calls \
                 finish and each server wait",
            );
        }
    }
}

impl Node {
    pub fn spawn(
        world: &World,
        service: Option<Service>,
        client: Option<Client>,
    ) -> Result<Handle> {
        let Job { session, settings, .. } = world.as_ref().job();
        let (doorbell, (sender, orders)) = (session.doorbell()?, mpsc::channel());
        let heartbeats = Heartbeats::new(settings.peer_timeout);
        let node = Node {
            world: world.clone(),
            orders,
            doorbell: doorbell.clone(),
            service,
            client,
            heartbeats,
        };
        let thread = thread::Builder::new().name("halay-ps".into()).spawn(move || node.live());
        let unstarted = |why| format!("cannot start a thread: {why}");
        let thread = thread.map_err(|why| own_fault(world, ErrorKind::System, &unstarted(why)))?;
        let outcome = Err(own_fault(world, ErrorKind::System, "lost its thread; see its output"));
        Ok(Handle { world: world.clone(), orders: sender, doorbell, thread: Some(thread), outcome })
    }

    fn live(mut self) -> Result<Report> {
        self.run().inspect_err(|error| self.bid_farewell(error))?;
        Ok(self.service.map(Service::into_report).unwrap_or_default())
    }

    fn run(&mut self) -> Result<()> {
        let mut pacer = pacer(self.world.as_ref().job().session.topology());
        let mut next_tick = Instant::now();
        loop {
            if next_tick <= Instant::now() {
                self.tick()?;
                next_tick = Instant::now() + self.heartbeats.tick;
            }
            self.take_orders()?;
            let has_moved = self.pass()?;
            if self.client.iter().all(Client::is_done) && self.service.iter().all(Service::is_done)
            {
                return Ok(());
            }
            if has_moved {
                pacer.reset();
            } else if !self.client.iter().any(Client::is_awaited) || pacer.pause().is_some() {
                let (doorbell, limit) = (self.doorbell.clone(), next_tick - Instant::now());
                let mut channels = Vec::from_iter(self.connections().flat_map(Connection::watched));
                sleep(&mut channels, &doorbell, limit);
                self.connections().for_each(Connection::listen);
            }
        }
    }

    fn take_orders(&mut self) -> Result<()> {
        if self.world.as_ref().context().is_closing() {
            let what = "shut its world down before it had finished with the parameter server";
            // If the program aborted its world first, that has the cause.
            let failure = self.world.as_ref().job().session.news().failure;
            let own = failure.filter(|failure| failure.rank() == Some(self.world.rank()));
            return Err(own.unwrap_or_else(|| own_fault(&self.world, ErrorKind::PeerLeft, what)));
        }
        for order in self.orders.try_iter() {
            match (order, &mut self.client) {
                (Order::Fail(error), _) => return Err(error),
                (Order::Begin(request), Some(client)) => client.begin(request),
                (Order::Lend(loan), Some(client)) => client.borrow(loan),
                (Order::Wait, Some(client)) => client.note_waiter(),
                (_, None) => {}
            }
        }
        Ok(())
    }

    /// Returns whether anything moved.
    fn pass(&mut self) -> Result<bool> {
        let mut has_moved = false;
        if let Some(service) = &mut self.service {
            has_moved |= service.pass(self.client.as_mut())?;
        }
        if let Some(client) = &mut self.client {
            has_moved |= client.pass()?;
        }
        Ok(has_moved)
    }

    fn tick(&mut self) -> Result<()> {
        // Shared memory shows the end of its peer only in a sleep, and a busy thread has none.
        self.sleep_on_signals(Duration::ZERO);
        let heartbeats = self.heartbeats;
        self.connections().for_each(|connection| connection.tick(heartbeats));
        self.service.iter_mut().try_for_each(|service| service.tick(heartbeats.tick))
    }

    /// Tells the launcher and every peer, and waits for the peers to close.
    fn bid_farewell(&mut self, error: &Error) {
        self.world.as_ref().job().report_failure(error);
        self.connections().for_each(|connection| connection.give_cause(error));
        let deadline = Instant::now() + FAREWELL_TIMEOUT;
        while Instant::now() < deadline && self.connections().any(|peer| peer.trouble().is_none()) {
            self.sleep_on_signals(deadline - Instant::now());
        }
    }

    fn sleep_on_signals(&mut self, limit: Duration) {
        let doorbell = self.doorbell.clone();
        let mut channels = Vec::from_iter(self.connections().map(Connection::watched_signals));
        sleep(&mut channels, &doorbell, limit);
        self.connections().for_each(Connection::listen);
    }

    fn connections(&mut self) -> impl Iterator<Item = &mut Connection> {
        let to_workers = self.service.iter_mut().flat_map(|service| &mut service.connections);
        let to_servers = self.client.iter_mut().flat_map(|client| &mut client.connections);
        to_workers.chain(to_servers).flatten()
    }
}

/// A socket holds enough to cover a wake-up, and polling one takes the core from a server beside it.
fn pacer(topology: &Topology) -> Pacer {
    match topology.fabric() {
        Fabric::Loopback | Fabric::Network { .. } => Pacer::new(WaitMode::Sleep, None),
        _ => topology.pacer(),
    }
}

/// The error that this rank did `what`.
fn own_fault(world: &World, kind: ErrorKind, what: &str) -> Error {
    Error::new(kind, format!("{} {what}", label(world, world.rank()))).blaming(world.rank())
}
