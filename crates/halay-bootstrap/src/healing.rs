//! Finding a new socket for a connection whose own has failed.
//!
//! Both ends dial, over every path, and the higher rank chooses. There is no timeout here: the
//! heartbeats of the control tree and the progress clock decide when a peer is lost. A connection
//! that has had to leave its first path, its *home*, goes back once that works again.

use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use halay_connection::{Cause, Driver, Event};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use crate::connections::Key;
use crate::control;
use crate::dialler::Path;
use crate::handshake::{Refusal, Request, Stage};
use crate::incidents::Incident;
use crate::insisting::{HANDSHAKE_TIMEOUT, RETRY};
use crate::link_broker::LinkBroker;
use crate::network::Source;
use crate::rank_info::Endpoint;
use crate::stream::{Ends, Proven, Stream};

/// A peer that has closed its socket, or refuses new ones, has this long to dial in. Only both
/// together prove its death at once, since a firewall can do either.
const DEATH_TIMEOUT: Duration = Duration::from_millis(500);
const HOME_RETRY: Duration = Duration::from_secs(1);

/// What is needed to dial for one connection.
#[derive(Clone)]
struct Healer {
    link_broker: Arc<LinkBroker>,
    key: Key,
    is_encrypted: bool,
    /// Whether this end dialled the first socket. It then leads the way home, and reports.
    is_dialler: bool,
    home: Ends,
    current: Ends,
}

impl LinkBroker {
    /// The stream over `socket`, which heals if it leaves the host. Its `home` is that socket's path,
    /// unless another is given.
    pub fn keep(
        self: &Arc<Self>,
        key: Key,
        socket: Proven,
        is_encrypted: bool,
        home: Option<Ends>,
    ) -> std::io::Result<Stream> {
        let (stream, driver) = socket.open(is_encrypted)?;
        if let (Some(driver), Some(current)) = (driver, stream.ends()) {
            let offers = self.connections.insert(key, driver.monitor());
            let (link_broker, is_dialler) = (self.clone(), self.has_dialled(current));
            let home = home.unwrap_or(current);
            let healer = Healer { link_broker, key, is_encrypted, is_dialler, home, current };
            tokio::spawn(healer.run(driver, offers));
        }
        Ok(stream)
    }
}

impl Healer {
    async fn run(mut self, mut driver: Driver, mut offers: UnboundedReceiver<Proven>) {
        let mut dialling = self.clone().dial_home(driver.has_heard()).boxed();
        // The path of the last socket that worked, and whether that is the current one.
        let (mut worked, mut is_working) = (self.current, true);
        loop {
            let socket = tokio::select! {
                event = driver.next() => {
                    let healer = self.clone();
                    match event {
                        Event::Failed(cause) => {
                            let pause = if is_working { Duration::ZERO } else { RETRY };
                            dialling = healer.redial(cause, driver.has_heard(), pause).boxed();
                        }
                        Event::Recovered => dialling = healer.dial_home(driver.has_heard()).boxed(),
                        Event::Resumed(cause) => {
                            self.report(cause, worked);
                            (worked, is_working) = (self.current, true);
                        }
                        Event::Ended => break,
                    }
                    continue;
                }
                socket = &mut dialling => match socket {
                    Some(socket) => socket,
                    None => break driver.give_up(),
                },
                Some(socket) = offers.recv() => match socket.awaits_choice && driver.has_new_socket() {
                    true => continue,
                    false => socket,
                },
            };
            let ends = socket.ends;
            dialling = match (ends, socket.into_remote(self.is_encrypted)) {
                (Some(ends), Ok((socket, keys))) => {
                    driver.attach(socket, keys);
                    (self.current, is_working) = (ends, false);
                    self.clone().dial_home(driver.has_heard()).boxed()
                }
                _ => self.clone().redial(Cause::Reset, driver.has_heard(), RETRY).boxed(),
            };
        }
        self.link_broker.connections.remove(self.key);
    }

    /// Returns a new socket, or none if the peer is gone.
    async fn redial(self, cause: Cause, has_heard: bool, pause: Duration) -> Option<Proven> {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let LinkBroker { dialler, infos, .. } = &*self.link_broker;
        let known = Vec::from_iter([self.home, self.current].map(|ends| ends[1].ip()));
        let mut paths = dialler.paths_to(&infos[self.key.0], false);
        paths.retain(|path| path.address().is_some_and(|far| far.ip() != known[0]));
        let refused_since = Mutex::new(None);
        // Another address may belong to some other host here.
        let is_gone = |path: &Path, refusal: &Refusal| {
            path.address().is_some_and(|far| known.contains(&far.ip()))
                && refusal.shows_absence()
                && {
                    let (mut since, now) = (refused_since.lock(), Instant::now());
                    // Refusals count only while they keep coming.
                    let (first, _) =
                        since.filter(|&(_, last)| now - last < DEATH_TIMEOUT).unwrap_or((now, now));
                    *since = Some((first, now));
                    cause == Cause::Closed || now - first >= DEATH_TIMEOUT
                }
        };
        let paths = self.path_home().into_iter().chain(paths).collect();
        tokio::select! {
            socket = dialler.insist(self.key.0, paths, self.request(has_heard), is_gone) => socket,
            () = sleep(DEATH_TIMEOUT), if cause == Cause::Closed => None,
        }
    }

    /// Returns only with a socket on the home path, and never if the connection is there already.
    async fn dial_home(self, has_heard: bool) -> Option<Proven> {
        let is_away = self.is_dialler && addresses(self.current) != addresses(self.home);
        let Some(path) = self.path_home().filter(|_| is_away) else { return pending().await };
        loop {
            sleep(HOME_RETRY).await;
            let attempt = self.link_broker.dialler.persist(
                self.key.0,
                &path,
                self.request(has_heard),
                HOME_RETRY,
            );
            if let Ok(Ok(socket)) = timeout(HANDSHAKE_TIMEOUT, attempt).await {
                return Some(socket);
            }
        }
    }

    fn request(&self, has_heard: bool) -> Request {
        Request { purpose: self.key.1, stage: Stage::Resuming { has_heard } }
    }

    /// The end that was dialled must find the port, and may not know the address.
    fn path_home(&self) -> Option<Path> {
        let [near, far] = self.home;
        let far =
            if self.is_dialler { Endpoint::at("", far) } else { self.endpoint(far.ip())?.clone() };
        Some(Path::Tcp(far, Ok(Source::From(near.ip()))))
    }

    fn endpoint(&self, address: IpAddr) -> Option<&Endpoint> {
        let endpoints = &self.link_broker.infos[self.key.0].endpoints;
        endpoints.iter().rfind(|endpoint| endpoint.address.ip() == address)
    }

    fn report(&self, cause: Cause, before: Ends) {
        let LinkBroker { dialler, events, .. } = &*self.link_broker;
        let cards = |[near, far]: [IpAddr; 2]| {
            let names =
                [dialler.network.name_of(near), self.endpoint(far).map(|far| &far.interface[..])];
            [0, 1].map(|end| names[end].map_or_else(|| [near, far][end].to_string(), str::to_owned))
        };
        let [before, now, home] = [before, self.current, self.home].map(addresses);
        let ranks = [self.link_broker.rank(), self.key.0];
        let incident = match before != home && now == home {
            true => Incident::of_return(ranks, cards(home)),
            // Nothing was wrong with the network.
            false if matches!(cause, Cause::Moved | Cause::Paused) => return,
            false => Incident::of_failure(ranks, cause, cards(before), cards(now)),
        };
        let _ = events.send(control::Event::Resumed(self.is_dialler.then_some(incident)));
    }
}

fn addresses(ends: Ends) -> [IpAddr; 2] {
    ends.map(|end| end.ip())
}
