//! Trying every way between hosts, and shared memory within one.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use halay_core::settings::Settings;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::participants::Participants;
use super::{Finding, Level};
use crate::acceptor::Acceptor;
use crate::dialler::{Dialler, Unreached};
use crate::handshake::{Purpose, Refusal};
use crate::rank_info::RankInfo;
use crate::shared_memory::{accept_memory, offer_memory};
use crate::socket::Socket;
use crate::stream::Stream;

/// Many packets, and yet few enough that a slow card is left for the check of the cards to name.
const TRANSFER_BYTES: usize = 256 << 10;
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const DIALS_AT_ONCE: usize = 16;
/// For one host. The rest are only counted, since they are nearly always the same fault.
const MAX_FAULTS_SHOWN: usize = 4;
const MTU_FIX: &str =
    "the MTU is the suspect: give both hosts and every switch between them the same";

/// What one host found when it dialled the others.
#[derive(Default)]
pub struct Attempts {
    rank: usize,
    reached: usize,
    interfaces: BTreeSet<String>,
    faults: Vec<(usize, Finding)>,
}

pub async fn answer(mut acceptor: Acceptor) -> Infallible {
    loop {
        let socket = acceptor.next().await.socket;
        // The end that dialled reports any failure.
        tokio::spawn(async move {
            match socket.into_stream()? {
                Stream::Local(mut stream) => accept_memory(&mut stream).await.map(drop),
                mut stream => {
                    let mut block = vec![0; TRANSFER_BYTES];
                    stream.io().read_exact(&mut block).await?;
                    stream.io().write_all(&block).await?;
                    stream.io().flush().await
                }
            }
        });
    }
}

/// The lowest rank of a host that could listen speaks for it.
fn speaker<'a>(host: &[usize], infos: &'a [Option<RankInfo>]) -> Option<(usize, &'a RankInfo)> {
    host.iter().find_map(|&rank| Some((rank, infos[rank].as_ref()?)))
}

/// Maps memory with this host's speaker, which does so with itself.
pub async fn share_memory(
    dialler: &Dialler,
    participants: &Participants,
    infos: &[Option<RankInfo>],
    settings: &Settings,
) -> Option<Finding> {
    let rank = dialler.credentials.rank;
    let (peer, info) =
        speaker(participants.neighbours_of(rank), infos).filter(|_| settings.transports.shm)?;
    let attempt = async {
        if peer == rank {
            let (mut near, mut far) = UnixStream::pair()?;
            return tokio::try_join!(offer_memory(&mut near), accept_memory(&mut far)).map(drop);
        }
        match dialler.dial(peer, info, true, Purpose::Probe).await.map(|proven| proven.socket) {
            Ok(Socket::Local(mut stream)) => offer_memory(&mut stream).await.map(drop),
            Ok(Socket::Network(_)) => Err(io::ErrorKind::Unsupported.into()),
            Err(unreached) => Err(io::Error::other(unreached.to_string())),
        }
    };
    Some(match timeout(PROBE_TIMEOUT, attempt).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(()) => Finding::ok("shared memory", "it can be made, passed and mapped"),
        Err(error) => Finding::warning(
            "shared memory",
            format!("the ranks cannot share any, so they will use TCP: {error}"),
            "allow memfd_create and Unix sockets in the sandbox's profile, and check `ulimit -v` and `-f`",
        ),
    })
}

pub async fn dial_other_hosts(
    dialler: &Dialler,
    participants: &Participants,
    infos: &[Option<RankInfo>],
) -> Attempts {
    let rank = dialler.credentials.rank;
    let mut attempts = Attempts { rank, ..Attempts::default() };
    let mut speakers: Vec<_> =
        participants.hosts().iter().filter_map(|host| speaker(host, infos)).collect();
    let Some(own) = speakers.iter().position(|&(speaker, _)| speaker == rank) else {
        return attempts;
    };
    // Each host starts with the next, so that they do not all crowd the first.
    speakers.rotate_left(own);
    let probe = async |&(peer, info): &(usize, &RankInfo)| {
        (peer, probe(dialler, peer, info, &participants.label(peer)).await)
    };
    let mut outcomes = stream::iter(&speakers[1..]).map(probe).buffered(DIALS_AT_ONCE);
    while let Some((peer, outcome)) = outcomes.next().await {
        match outcome {
            Ok(interface) => {
                attempts.reached += 1;
                attempts.interfaces.insert(interface);
            }
            Err(fault) => attempts.faults.push((peer, fault)),
        }
    }
    attempts
}

/// Returns the interface by which a large block went to `peer` and came back.
async fn probe(
    dialler: &Dialler,
    peer: usize,
    info: &RankInfo,
    label: &str,
) -> Result<String, Finding> {
    let socket = match dialler.dial(peer, info, false, Purpose::Probe).await {
        Ok(socket) => socket,
        Err(unreached) => return Err(explain(dialler, info, label, &unreached).await),
    };
    let sent: Vec<u8> = (0..TRANSFER_BYTES).map(|index| (index % 251) as u8).collect();
    let ends = socket.ends;
    let round_trip = async {
        let (mut stream, mut returned) = (socket.into_stream()?, vec![0; TRANSFER_BYTES]);
        stream.io().write_all(&sent).await?;
        stream.io().read_exact(&mut returned).await?;
        if returned == sent { Ok(()) } else { Err(io::Error::other("the bytes were changed")) }
    };
    let (why, fix) = match timeout(PROBE_TIMEOUT, round_trip).await {
        Ok(Ok(())) => {
            let interface = ends.and_then(|[near, _]| dialler.network.name_of(near.ip()));
            return Ok(interface.unwrap_or("an unlisted interface").into());
        }
        Ok(Err(error)) => {
            (error.to_string(), "look for a proxy or a faulty card between the hosts")
        }
        Err(_) => (
            format!("it took over {PROBE_TIMEOUT:?}"),
            "check the link's rate and errors with `ip -s link`",
        ),
    };
    Err(Finding::problem(
        "transfer",
        format!("256 KiB did not get to {label} and back: {why}"),
        fix,
    ))
}

async fn explain(
    dialler: &Dialler,
    info: &RankInfo,
    label: &str,
    unreached: &Unreached,
) -> Finding {
    if unreached.0.iter().any(|(_, refusal)| matches!(refusal, Refusal::Mtu)) {
        let what = format!("small packets get to {label} and back, but large ones do not");
        return Finding::problem("transfer", what, MTU_FIX);
    }
    // Start-up's own advice, which repeats what happened before it gives the fix.
    let (happened, advice) = (unreached.to_string(), dialler.advise(info, unreached).await);
    let (context, fix) = advice.split_once(&happened).unwrap_or(("", &advice));
    let fix = fix.trim_start_matches("; ").trim_start_matches("check that it runs; ");
    let fix = match fix {
        _ if unreached.errors().all(|error| error.to_string().contains("family"))
            && context.is_empty() =>
        {
            "give both hosts an address of one family, IPv4 or IPv6"
        }
        "" => "see what else listens there",
        fix => fix,
    };
    Finding::problem("reach", format!("it cannot dial {label}: {context}{happened}"), fix)
}

impl Attempts {
    pub fn unreached(&self) -> Vec<usize> {
        self.faults.iter().map(|&(peer, _)| peer).collect()
    }

    /// `unreached` has each rank's failures. A host that no other reaches, or that reaches no other,
    /// gets one finding in place of one for each peer.
    pub fn judge(self, participants: &Participants, unreached: &[Vec<usize>]) -> Vec<Finding> {
        let others = participants.hosts().len() - 1;
        let mut failed_dials = HashMap::<usize, Vec<usize>>::new();
        for (rank, peers) in unreached.iter().enumerate() {
            peers.iter().for_each(|&peer| failed_dials.entry(peer).or_default().push(rank));
        }
        let witnesses = |rank| failed_dials.get(&rank).map_or(&[][..], Vec::as_slice);
        let is_closed = |rank| others > 1 && witnesses(rank).len() == others;
        let reaches_none = others > 1 && self.faults.len() == others;
        // One direction is enough, except that all must dial rank 0.
        let weigh = |fault: Finding, fails_both_ways: bool, is_to_first: bool| match () {
            () if fault.check != "reach" || fails_both_ways => fault,
            () if is_to_first => {
                let advise = |fix| {
                    format!("every host must dial rank 0's, so list another host first, or: {fix}")
                };
                Finding { fix: fault.fix.map(advise), ..fault }
            }
            () => Finding {
                level: Level::Warning,
                what: fault.what + "; the other direction works, which is enough",
                ..fault
            },
        };
        let (own, mut found, mut is_named) = (self.rank, Vec::new(), is_closed(self.rank));
        for (peer, fault) in self.faults {
            let is_to_first = participants.leader_of(peer) == 0;
            if is_closed(peer) {
                if witnesses(peer)[0] == own {
                    let (witness, example) = (participants.label(own), &fault.what);
                    let what =
                        format!("no other host gets through to it; {witness} finds: {example}");
                    let fails_both_ways = !unreached[peer].is_empty();
                    let fault = Finding { what, ..fault }.on(&participants.label(peer));
                    found.push(weigh(fault, fails_both_ways, is_to_first));
                }
            } else if !reaches_none {
                found.push(weigh(fault, unreached[peer].contains(&own), is_to_first));
            } else if !std::mem::replace(&mut is_named, true) {
                let what = format!("it gets through to no other host; for one, {}", fault.what);
                let (is_dialled_by_all, is_first) =
                    (witnesses(own).is_empty(), participants.leader_of(own) == 0);
                found.push(weigh(Finding { what, ..fault }, !is_dialled_by_all, !is_first));
            }
        }
        found.sort_by_key(|fault| std::cmp::Reverse(fault.level));
        if let Some(next) = found.get(MAX_FAULTS_SHOWN).cloned() {
            let what =
                format!("the paths to {} more hosts have faults", found.len() - MAX_FAULTS_SHOWN);
            found.truncate(MAX_FAULTS_SHOWN);
            found.push(Finding {
                what,
                fix: Some("mend those above, and look again".into()),
                ..next
            });
        }
        if self.reached > 0 {
            let through = Vec::from_iter(self.interfaces).join(", ");
            let what = format!(
                "256 KiB went to {} of {others} other hosts and back, through {through}",
                self.reached
            );
            found.push(Finding::ok("reach", what));
        }
        found
    }
}
