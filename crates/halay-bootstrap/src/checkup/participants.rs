//! Who is in the job and on which host, and what that alone shows.

use std::collections::{BTreeMap, HashMap};
use std::io;

use halay_core::RankSet;
use halay_core::settings::Settings;
use serde::{Deserialize, Serialize};

use super::Finding;
use crate::cores::CorePool;
use crate::handshake::random;
use crate::rank_info::RankInfo;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    info: RankInfo,
    agreed: Vec<(String, String)>,
    /// Rank 0's is the secret for the probes.
    nonce: [u8; 32],
}

pub struct Participants {
    rank: usize,
    entries: Vec<Entry>,
    /// The ranks of each host. Both are in order of rank.
    hosts: Vec<Vec<usize>>,
    host_of: Vec<usize>,
}

impl Entry {
    pub fn of_this_rank(settings: &Settings) -> io::Result<Self> {
        Ok(Entry {
            info: RankInfo::of_this_process(String::new()),
            agreed: settings.agreed(),
            nonce: random()?,
        })
    }
}

impl Participants {
    pub fn new(rank: usize, entries: Vec<Entry>) -> Self {
        let (mut hosts, mut host_of, mut known) =
            (Vec::<Vec<usize>>::new(), Vec::new(), HashMap::new());
        for (rank, entry) in entries.iter().enumerate() {
            let host = *known.entry(entry.info.host_hint()).or_insert(hosts.len());
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            hosts[host].push(rank);
            host_of.push(host);
        }
        Participants { rank, entries, hosts, host_of }
    }

    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    pub fn neighbours_of(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of[rank]]
    }

    pub fn leader_of(&self, rank: usize) -> usize {
        self.neighbours_of(rank)[0]
    }

    pub fn secret(&self) -> &[u8] {
        &self.entries[0].nonce
    }

    /// The name of `rank`'s host, made unique if containers share it.
    pub fn label(&self, rank: usize) -> String {
        let name = |rank: usize| &self.entries[rank].info.host_name;
        match self.hosts.iter().filter(|host| name(host[0]) == name(rank)).count() {
            ..=1 => name(rank).escape_debug().to_string(),
            _ => format!("{} (rank {})", name(rank).escape_debug(), self.leader_of(rank)),
        }
    }

    /// Whether this host's ranks fit its processors.
    pub fn findings(&self) -> Option<Finding> {
        let ranks = self.neighbours_of(self.rank);
        let cores = Vec::from_iter(ranks.iter().map(|&rank| &self.entries[rank].info.cores));
        let CorePool { ranks: count, cores: usable, quota } = CorePool::tightest(&cores, |_| true);
        let (limit, fix) = match quota {
            Some(_) => ("a CPU quota", "raise the quota (docker's --cpus, or the pod's CPU limit)"),
            None => (
                "their affinity",
                "if they are pinned, allow more cores (--bind-to none, --cpus-per-task)",
            ),
        };
        let what = format!("ranks: {count}; cores allowed by {limit}: {usable}");
        (ranks[0] == self.rank).then(|| match count > usable {
            true => Finding::warning(
                "cpu",
                what,
                format!("they will take turns; start fewer, or {fix}"),
            ),
            false => Finding::ok("cpu", what),
        })
    }

    pub fn disagreements(&self) -> Vec<Finding> {
        let mut settings = BTreeMap::<&str, BTreeMap<&str, Vec<usize>>>::new();
        for (rank, entry) in self.entries.iter().enumerate() {
            for (name, value) in &entry.agreed {
                settings.entry(name).or_default().entry(value).or_default().push(rank);
            }
        }
        let claim = |(value, ranks)| format!("{value} on {}", RankSet::from_iter(ranks));
        let disputed = settings.into_iter().filter(|(_, values)| values.len() > 1);
        let finding = |(name, values): (_, BTreeMap<_, _>)| {
            let claims: Vec<_> = values.into_iter().map(claim).collect();
            let fix = "give all ranks the same; a host's login scripts may set it";
            Finding::problem("settings", format!("{name} is {}", claims.join("; ")), fix)
        };
        disputed.map(finding).collect()
    }
}
