//! Who is in the job, and how that list reaches everyone.
//!
//! What the ranks of a host share is said once. The list goes down a tree in which no rank has more
//! than eight children, so that nobody sends more than eight copies.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use halay_connection::frame;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::cores::Cores;
use crate::dialler::Dialler;
use crate::handshake::Purpose;
use crate::rank_info::RankInfo;

const FAN_OUT: usize = 8;
/// After this, and a little more for each rank, a rank asks rank 0 instead.
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const FETCH_TIMEOUT_A_RANK: Duration = Duration::from_millis(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Roster {
    /// Infos with nothing in them that belongs to one rank. Port 0 stands for the rank's own.
    hosts: Vec<RankInfo>,
    ranks: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    host: usize,
    local_name: String,
    port: Option<u16>,
    cores: Cores,
}

/// What rank 0 tells a rank once all have come.
#[derive(Clone, Serialize, Deserialize)]
pub struct Admission {
    pub generation: u64,
    pub source: Source,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Enclosed(Roster),
    /// The rank's parent in the roster's tree has it.
    Parent(Box<RankInfo>),
}

impl Roster {
    pub fn new(infos: &[RankInfo]) -> Self {
        let (mut hosts, mut places) = (Vec::new(), HashMap::new());
        let entry = |info: &RankInfo| {
            let RankInfo { local_name, port, cores, .. } = info.clone();
            let (no_name, no_cores) = Default::default();
            let host =
                RankInfo { local_name: no_name, port: None, cores: no_cores, ..info.clone() };
            let host =
                *places.entry(with_port(host, port.unwrap_or(0), 0)).or_insert_with_key(|host| {
                    hosts.push(host.clone());
                    hosts.len() - 1
                });
            Entry { host, local_name, port, cores }
        };
        let ranks = infos.iter().map(entry).collect();
        Roster { hosts, ranks }
    }

    /// Every rank's info, unless this makes no sense for a job of `size`.
    pub fn infos(&self, size: usize) -> Option<Vec<RankInfo>> {
        let info = |Entry { host, local_name, port, cores }| {
            let info = RankInfo { local_name, port, cores, ..self.hosts.get(host).cloned()? };
            Some(with_port(info, 0, port.unwrap_or(0)))
        };
        (self.ranks.len() == size).then(|| self.ranks.iter().cloned().map(info).collect())?
    }

    /// Where `rank` is to get this, given the `infos` that it holds.
    pub fn source_for(&self, rank: usize, infos: &[RankInfo]) -> Source {
        match parent(rank) {
            0 => Source::Enclosed(self.clone()),
            parent => Source::Parent(infos[parent].clone().into()),
        }
    }

    /// Gets it from this rank's parent, whose info this is.
    pub async fn fetch(dialler: &Dialler, info: &RankInfo, size: usize) -> io::Result<Self> {
        let (parent, is_local) = (parent(dialler.credentials.rank), info.may_share_this_host());
        let fetch = async {
            let socket = dialler.dial(parent, info, is_local, Purpose::Roster).await;
            let mut stream = socket.map_err(|_| io::ErrorKind::NotConnected)?.into_stream()?;
            frame::read(&mut stream.io()).await
        };
        timeout(FETCH_TIMEOUT + FETCH_TIMEOUT_A_RANK * size as u32, fetch).await?
    }
}

fn parent(rank: usize) -> usize {
    rank.saturating_sub(1) / FAN_OUT
}

fn with_port(mut info: RankInfo, old: u16, new: u16) -> RankInfo {
    let addresses = info.endpoints.iter_mut().chain(&mut info.barred).map(|end| &mut end.address);
    addresses.filter(|address| address.port() == old).for_each(|address| address.set_port(new));
    info
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::super::Reply;
    use super::super::findings::{Conclusions, Findings};
    use super::*;
    use crate::rank_info::{Endpoint, Proof};

    /// Eight ranks on each host, which has two cards and a forwarded port.
    fn infos(size: usize) -> Vec<RankInfo> {
        let own = RankInfo::of_this_process(String::new());
        let info = |rank: usize| {
            let (host, port) = (rank / 8, 40_000 + rank as u16 % 1000);
            let at = |name, card: u32, port| {
                Endpoint::at(name, (Ipv4Addr::from_bits(card << 24 | host as u32), port).into())
            };
            RankInfo {
                host_name: format!("node{host}"),
                kernel: format!("{host:036}"),
                local_name: format!("halay-{rank:032}"),
                port: Some(port),
                endpoints: vec![
                    at("HALAY_ADVERTISE", 9, 80),
                    at("eno1", 10, port),
                    at("eno2", 11, port),
                ],
                cores: Cores { mask: vec![0xff << (rank % 8 * 8)], quota: None },
                ..own.clone()
            }
        };
        (0..size).map(info).collect()
    }

    #[test]
    fn each_host_is_said_once_and_nothing_is_lost() {
        let (infos, roster) = (infos(20), Roster::new(&infos(20)));
        assert_eq!(
            (roster.hosts.len(), roster.infos(20), roster.infos(21)),
            (3, Some(infos), None)
        );
    }

    /// What each rank sends of the messages that grow with the job.
    fn busiest_bytes(size: usize) -> usize {
        let (infos, mut sent) = (infos(size), vec![0; size]);
        let roster = Roster::new(&infos);
        let roster_bytes = frame::encode(&roster).unwrap().len();
        let interfaces = ["eno1", "eno2"].map(String::from).into();
        let found = Findings { proof: Proof::SharedMemory, interfaces, rdma: Default::default() };
        let (all, bytes) = (vec![found; size], |reply| frame::encode(&reply).unwrap().len());
        let conclusions = Conclusions::for_each_rank(&infos, &all);
        for rank in 1..size {
            let source = roster.source_for(rank, &infos);
            sent[parent(rank)] +=
                if matches!(source, Source::Parent(_)) { roster_bytes } else { 0 };
            sent[0] += bytes(Reply::Admitted(Admission { generation: u64::MAX, source }));
            sent[0] += bytes(Reply::Concluded(conclusions(rank)));
        }
        sent.into_iter().max().unwrap()
    }

    #[test]
    fn the_busiest_rank_sends_in_proportion_to_the_job() {
        let bytes_a_rank = [64, 256, 16_384].map(|size| busiest_bytes(size) / size);
        println!("bytes for each rank of 64, 256 and 16,384: {bytes_a_rank:?}");
        assert!(bytes_a_rank[2] < 1000 && bytes_a_rank[2] < bytes_a_rank[0] * 11 / 10);
    }
}
