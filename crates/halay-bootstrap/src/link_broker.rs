//! Connecting two ranks when perhaps only one of them can dial the other.
//!
//! The higher rank dials. If that is slow, the lower one dials back, and several connections may
//! then be proven at once. The higher rank chooses one by sending a byte on it.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use halay_core::{Error, ErrorKind, Loss, Result};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use crate::acceptor::Accepted;
use crate::connections::Connections;
use crate::control::Event;
use crate::dialler::{CONNECT_TIMEOUT, Dialler, Unreached};
use crate::handshake::Purpose;
use crate::insisting::SLOW_HANDSHAKE;
use crate::lanes::Lanes;
use crate::rank_info::RankInfo;
use crate::stream::{Ends, Proven};
use crate::verbs::Verbs;

const CALL_BACK_AFTER: Duration = Duration::from_millis(300);
const CALL_BACK_TIMEOUT: Duration = CONNECT_TIMEOUT.saturating_add(Duration::from_millis(600));

pub struct LinkBroker {
    pub dialler: Dialler,
    pub infos: Arc<[RankInfo]>,
    pub lanes: Lanes,
    pub connections: Arc<Connections>,
    pub events: UnboundedSender<Event>,
    /// Set once the job has formed.
    pub verbs: OnceLock<Arc<Verbs>>,
    awaited: Mutex<HashMap<(usize, Purpose), oneshot::Sender<Proven>>>,
    /// The ranks that have had to call back before.
    calling_back: Mutex<HashSet<usize>>,
}

/// Where a connection from `peer` will be handed over.
pub struct Line {
    peer: usize,
    purpose: Purpose,
    incoming: oneshot::Receiver<Proven>,
}

impl Line {
    /// Never returns if nobody calls.
    pub async fn answered(self) -> Proven {
        let Ok(socket) = self.incoming.await else { return pending().await };
        socket
    }
}

impl LinkBroker {
    pub fn new(
        dialler: Dialler,
        infos: Arc<[RankInfo]>,
        lanes: Lanes,
        connections: Arc<Connections>,
        events: UnboundedSender<Event>,
    ) -> Self {
        LinkBroker {
            dialler,
            infos,
            lanes,
            connections,
            events,
            verbs: OnceLock::new(),
            awaited: Mutex::default(),
            calling_back: Mutex::default(),
        }
    }

    pub fn rank(&self) -> usize {
        self.dialler.credentials.rank
    }

    /// Tells this job from others in `halay status` and in the names of files.
    pub fn job(&self) -> u32 {
        self.dialler.credentials.generation as u32
    }

    pub fn reserve(&self, peer: usize, purpose: Purpose) -> Line {
        let (sender, incoming) = oneshot::channel();
        let mut awaited = self.awaited.lock();
        awaited.retain(|_, line| !line.is_closed());
        awaited.insert((peer, purpose), sender);
        Line { peer, purpose, incoming }
    }

    /// Gives `visitor` to the line reserved for it. Returns it if there is none and it is of use.
    pub fn hand_over(&self, visitor: Accepted) -> Option<Accepted> {
        let Some(line) = self.awaited.lock().remove(&(visitor.rank, visitor.purpose)) else {
            return (self.rank() + 1..self.infos.len()).contains(&visitor.rank).then_some(visitor);
        };
        let _ = line.send(visitor.socket);
        None
    }

    /// Connects to a lower rank, which `ask_for_call_back` can make dial this one. With a `patience`
    /// it outlasts an outage, and gives up only then.
    pub async fn connect(
        &self,
        Line { peer, purpose, mut incoming }: Line,
        local: bool,
        patience: Option<Duration>,
        ask_for_call_back: impl Fn(),
    ) -> Result<Proven> {
        let (info, start) = (&self.infos[peer], Instant::now());
        let (remote, mut failure) = (!info.may_share_this_host(), None::<Unreached>);
        let persists = remote && patience.is_some();
        let direct = async {
            let unreached = match self.dialler.dial(peer, info, local, purpose).await {
                Ok(socket) => return Some(socket),
                Err(unreached) => failure.insert(unreached),
            };
            if persists && !unreached.is_refused() {
                pending().await
            } else if remote {
                sleep_until(start + CALL_BACK_TIMEOUT).await;
            }
            None
        };
        let again = async {
            sleep(SLOW_HANDSHAKE).await;
            self.dialler
                .insist(peer, self.dialler.paths_to(info, local), purpose.into(), |_, _| false)
                .await
        };
        let called_back = async {
            if !self.calling_back.lock().contains(&peer) {
                sleep(CALL_BACK_AFTER).await;
            }
            loop {
                ask_for_call_back();
                tokio::select! {
                    Ok(socket) = &mut incoming, if !incoming.is_terminated() => break socket,
                    () = sleep(CALL_BACK_TIMEOUT) => {}
                }
            }
        };
        let is_late = tokio::select! {
            socket = direct => match socket {
                Some(socket) => return Ok(socket),
                None => false,
            },
            Some(socket) = again, if persists => return Ok(socket),
            socket = called_back, if remote => {
                self.calling_back.lock().insert(peer);
                return Ok(socket);
            }
            () = sleep(patience.unwrap_or(Duration::MAX)) => true,
        };
        let error = match failure {
            Some(unreached) => self.unconnected(
                peer,
                self.dialler.advise(info, &unreached).await,
                unreached.errors(),
            ),
            None => self.unconnected(peer, "no answer within HALAY_PEER_TIMEOUT", [].into_iter()),
        };
        Err(if is_late && error.rank() == Some(peer) {
            error.losing(peer, Loss::Unreachable)
        } else {
            error
        })
    }

    /// Waits for a higher rank to connect, and dials it if it is slow to. That rank reports a
    /// failure, so this never does.
    pub async fn expect(&self, Line { peer, purpose, incoming }: Line) -> Proven {
        let calling = async {
            sleep(CALL_BACK_AFTER).await;
            self.call_back(peer, purpose).await
        };
        tokio::select! {
            Ok(socket) = incoming => socket,
            Some(socket) = calling, if !self.infos[peer].may_share_this_host() => socket,
            else => pending().await,
        }
    }

    /// Dials a higher rank, and returns the connection if that rank chose it.
    pub async fn call_back(&self, peer: usize, purpose: Purpose) -> Option<Proven> {
        self.dialler.dial(peer, self.infos.get(peer)?, false, purpose).await.ok()
    }

    /// An accepted socket has the listener's port, which no dialled one can.
    pub fn has_dialled(&self, [near, _]: Ends) -> bool {
        Some(near.port()) != self.infos[self.rank()].port
    }

    /// The error for a connection that failed for the reason `why`. It blames `peer`, unless one of
    /// the `errors` behind it shows that this rank ran out of something.
    pub fn unconnected<'a>(
        &self,
        peer: usize,
        why: impl std::fmt::Display,
        mut errors: impl Iterator<Item = &'a std::io::Error>,
    ) -> Error {
        let label = |rank: usize| self.infos[rank].label(rank);
        let what = format!("{} cannot reach {}", label(self.rank()), label(peer));
        match errors.find(|error| {
            matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
        }) {
            Some(error) => Error::new(
                ErrorKind::System,
                format!("{what}: {error}; check `ulimit -n` and free memory"),
            )
            .blaming(self.rank()),
            None => Error::new(ErrorKind::PeerLost, format!("{what}: {why}")).blaming(peer),
        }
    }
}
