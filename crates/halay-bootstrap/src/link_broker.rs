//! Connecting two ranks when perhaps only one of them can dial the other.
//!
//! The higher rank dials. If that is slow, the lower one dials back, and several connections may
//! then be proven at once. The higher rank chooses one by sending a byte on it.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use halay_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use crate::acceptor::Accepted;
use crate::dialler::{CONNECT_TIMEOUT, Dialler};
use crate::handshake::Purpose;
use crate::lanes::Lanes;
use crate::rank_info::RankInfo;
use crate::socket::Socket;
use crate::verbs::Verbs;

const CALL_BACK_AFTER: Duration = Duration::from_millis(300);

pub struct LinkBroker {
    pub dialler: Dialler,
    pub infos: Arc<[RankInfo]>,
    pub lanes: Lanes,
    /// Set once the job has formed.
    pub verbs: Option<Arc<Verbs>>,
    awaited: Mutex<HashMap<(usize, Purpose), oneshot::Sender<Socket>>>,
    /// The ranks that have had to call back before.
    calling_back: Mutex<HashSet<usize>>,
}

/// Where a connection from `peer` will be handed over.
pub struct Line {
    peer: usize,
    purpose: Purpose,
    incoming: oneshot::Receiver<Socket>,
}

impl Line {
    /// Never returns if nobody calls.
    pub async fn answered(self) -> Socket {
        let Ok(socket) = self.incoming.await else { return pending().await };
        socket
    }
}

impl LinkBroker {
    pub fn new(dialler: Dialler, infos: Arc<[RankInfo]>, lanes: Lanes) -> Self {
        LinkBroker {
            dialler,
            infos,
            lanes,
            verbs: None,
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
        self.awaited.lock().insert((peer, purpose), sender);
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

    /// Connects to a lower rank, which `ask_for_call_back` can make dial this one.
    pub async fn connect(
        &self,
        line: Line,
        local: bool,
        ask_for_call_back: impl FnOnce(),
    ) -> Result<Socket> {
        let Line { peer, purpose, incoming } = line;
        let (info, start) = (&self.infos[peer], Instant::now());
        let remote = !info.may_share_this_host();
        let direct = async {
            let outcome = self.dialler.dial(peer, info, local, purpose).await;
            if outcome.is_err() && remote {
                sleep_until(start + CONNECT_TIMEOUT + 2 * CALL_BACK_AFTER).await;
            }
            outcome
        };
        let called_back = async {
            if !self.calling_back.lock().contains(&peer) {
                sleep(CALL_BACK_AFTER).await;
            }
            ask_for_call_back();
            let Ok(socket) = incoming.await else { return pending().await };
            self.calling_back.lock().insert(peer);
            socket
        };
        let outcome = tokio::select! {
            outcome = direct => outcome,
            socket = called_back, if remote => Ok(socket),
        };
        match outcome {
            Ok(mut socket) => match socket.stream().write_u8(0).await {
                Ok(()) => Ok(socket),
                Err(error) => Err(self.unconnected(peer, &error, [&error].into_iter())),
            },
            Err(unreached) => {
                let advice = self.dialler.advise(info, &unreached).await;
                Err(self.unconnected(peer, advice, unreached.errors()))
            }
        }
    }

    /// Waits for a higher rank to connect, and dials it if it is slow to. That rank reports a
    /// failure, so this never does.
    pub async fn expect(&self, Line { peer, purpose, incoming }: Line) -> Socket {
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
    pub async fn call_back(&self, peer: usize, purpose: Purpose) -> Option<Socket> {
        self.dialler.dial(peer, self.infos.get(peer)?, false, purpose).await.ok()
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
