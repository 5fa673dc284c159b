//! Dialling a rank outside the control tree, which may be what is broken: to learn whether it lives,
//! to have it dial a third, to get its status, or to make it this rank's parent.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use halay_connection::frame;
use halay_core::RankSet;
use halay_engine::blame::{Evidence, Response, WitnessReport};
use halay_engine::tree;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Topology;
use crate::control::Event;
use crate::handshake::Purpose;
use crate::link_broker::LinkBroker;
use crate::stream::{Proven, Stream};

const WITNESSES: usize = 3;
/// For a visitor to ask its question and take the answer.
const VISIT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// What comes of dialling this rank, within this time?
    Reach(usize, Duration),
    Status,
}

#[derive(Clone)]
pub struct Inquirer {
    pub link_broker: Arc<LinkBroker>,
    pub topology: Arc<Topology>,
    pub events: UnboundedSender<Event>,
}

impl Inquirer {
    /// Takes no longer than `limit`. No witness is among the ranks that are `gone`.
    pub async fn investigate(&self, suspect: usize, gone: &RankSet, limit: Duration) -> Evidence {
        let testify = async |witness| match self
            .ask(witness, Question::Reach(suspect, limit / 2), limit)
            .await
        {
            Ok(response) => WitnessReport::Saw(response),
            Err(Response::Silent) => WitnessReport::Unreached,
            Err(_) => WitnessReport::Reached,
        };
        let witnesses = join_all(self.witnesses(suspect, gone).into_iter().map(testify));
        let (suspect, witnesses) = tokio::join!(self.reach(suspect, limit), witnesses);
        Evidence { suspect, witnesses }
    }

    /// The status that `rank` gives within `limit`.
    pub async fn status(&self, rank: usize, limit: Duration) -> Result<Vec<u8>, Response> {
        if rank != self.topology.rank() {
            return self.ask(rank, Question::Status, limit).await;
        }
        let (sender, status) = oneshot::channel();
        let _ = self.events.send(Event::Status(sender));
        status.await.map_err(|_| Response::Refused)
    }

    /// Answers a rank that has dialled this one for an inquiry.
    pub async fn answer(self, socket: Proven) {
        let visit = async {
            let mut stream = socket.into_stream()?;
            match frame::read(&mut stream.io()).await? {
                Question::Reach(rank, limit) if rank < self.topology.size() => {
                    let response = self.reach(rank, limit.min(VISIT_TIMEOUT)).await;
                    frame::write(&mut stream.io(), &response).await
                }
                Question::Reach(..) => Ok(()),
                Question::Status => {
                    let status = self.status(self.topology.rank(), VISIT_TIMEOUT).await;
                    frame::write(&mut stream.io(), &status.unwrap_or_default()).await
                }
            }
        };
        let _ = timeout(VISIT_TIMEOUT, visit).await;
    }

    /// Connects to a new parent, unless every lower rank is gone. One that does not answer within
    /// `limit` may only be paused, so it is tried again after the rest.
    pub async fn find_parent(&self, gone: &RankSet, limit: Duration) -> Option<(usize, Stream)> {
        let guardians = tree::guardians(self.topology.rank()).filter(|&rank| !gone.contains(rank));
        let mut candidates = Vec::from_iter(guardians);
        while !candidates.is_empty() {
            for rank in std::mem::take(&mut candidates) {
                match self.try_reach(rank, Purpose::Adoption, limit).await {
                    Ok(socket) => {
                        let key = (rank, Purpose::Adoption);
                        if let Ok(stream) = self.link_broker.keep(key, socket, true, None) {
                            return Some((rank, stream));
                        }
                    }
                    Err(Response::Refused) => {}
                    Err(_) => candidates.push(rank),
                }
            }
            sleep(limit).await;
        }
        None
    }

    /// Ranks on hosts of their own, starting after the suspect so that the asking is spread.
    fn witnesses(&self, suspect: usize, gone: &RankSet) -> Vec<usize> {
        let hosts = self.topology.hosts();
        if self.topology.shares_host(suspect) {
            return Vec::new();
        }
        let mut seen = HashSet::from([hosts[suspect], hosts[self.topology.rank()]]);
        let others: Vec<_> = ((suspect..hosts.len()).chain(0..suspect))
            .filter(|&rank| !gone.contains(rank) && seen.insert(hosts[rank]))
            .collect();
        // Hosts that are far apart in rank are less likely to share a switch.
        others.iter().copied().step_by(others.len().div_ceil(WITNESSES).max(1)).collect()
    }

    async fn reach(&self, rank: usize, limit: Duration) -> Response {
        self.try_reach(rank, Purpose::Inquiry, limit).await.err().unwrap_or(Response::Answered)
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        rank: usize,
        question: Question,
        limit: Duration,
    ) -> Result<T, Response> {
        let deadline = Instant::now() + limit;
        let socket = self.try_reach(rank, Purpose::Inquiry, limit).await?;
        let exchange = async {
            let mut stream = socket.into_stream()?;
            frame::write(&mut stream.io(), &question).await?;
            frame::read(&mut stream.io()).await
        };
        timeout_at(deadline, exchange).await.map_err(|_| Response::Mute)?.or(Err(Response::Refused))
    }

    async fn try_reach(
        &self,
        rank: usize,
        purpose: Purpose,
        limit: Duration,
    ) -> Result<Proven, Response> {
        let (info, local) = (&self.link_broker.infos[rank], self.topology.shares_host(rank));
        self.link_broker.dialler.try_reach(rank, info, local, purpose, limit).await
    }
}
