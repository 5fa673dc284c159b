//! `halay status --prometheus`. Each host reports its own ranks, so no series appears twice and no
//! rank dials another.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use halay_bootstrap::status::{Greeting, StatusSocket};
use halay_runtime::status::{RankStatus, Record, State};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::failure::Failure;

/// For all ranks together, so that no user's process can hold up root's metrics.
const PATIENCE: Duration = Duration::from_secs(3);
/// In each network namespace. Each takes a thread.
const MOST_RANKS_OF_A_USER: usize = 512;
const STATES: [(State, &str); 5] = [
    (State::Computing, "computing"),
    (State::InCall, "in-call"),
    (State::Failed, "failed"),
    (State::Frozen, "frozen"),
    (State::Unknown, "unknown"),
];

/// A name, which ends in `_total` for a counter, its help, and its value.
type Metric = (&'static str, &'static str, fn(&Record) -> f64);

const METRICS: [Metric; 7] = [
    ("halay_sent_bytes_total", "Bytes sent to other ranks.", |own| own.sent_bytes as f64),
    ("halay_received_bytes_total", "Bytes received from other ranks.", |own| {
        own.received_bytes as f64
    }),
    ("halay_calls_total", "Calls finished.", |own| own.calls as f64),
    ("halay_in_calls_seconds_total", "Time spent waiting or transferring in calls.", |own| {
        own.in_calls_s
    }),
    ("halay_reconnections_total", "Connections that moved to a new socket.", |own| {
        own.reconnections as f64
    }),
    ("halay_pending_calls", "Calls made and not finished.", |own| own.pending_count as f64),
    ("halay_oldest_pending_call_seconds", "The age of the oldest pending call.", |own| {
        own.pending.iter().filter_map(|call| call.age_s).fold(0.0, f64::max)
    }),
];

enum Reply {
    /// None yet.
    Awaited,
    Given(Greeting, Box<RankStatus>),
    /// It is of another release.
    Unreadable,
    /// It has ended, or is not what its name says.
    Refused,
}

pub fn gather() -> Result<String, Failure> {
    let (sender, replies) = mpsc::channel();
    ask_each(&sender).map_err(super::unlisted)?;
    for namespace in other_namespaces() {
        let sender = sender.clone();
        let _ = thread::Builder::new().spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            ask_each(&sender)
        });
    }
    drop(sender);
    let deadline = Instant::now() + PATIENCE;
    let next = || replies.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
    let mut ranks = BTreeMap::new();
    iter::from_fn(next).for_each(|(socket, reply)| _ = ranks.insert(socket, reply));
    ranks.retain(|_, reply| !matches!(reply, Reply::Refused));
    encode(&ranks).map_err(Failure::failed)
}

/// Those of the processes that the caller may inspect. Only root can enter them.
fn other_namespaces() -> impl Iterator<Item = File> {
    let number = |path: &_| Some(fs::metadata::<&std::path::Path>(path).ok()?.ino());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let paths = processes.map(|process| process.path().join("ns/net"));
    let mut all = BTreeMap::new();
    paths.for_each(|path| _ = all.entry(number(&path)).or_insert(path));
    all.remove(&number("/proc/self/ns/net".as_ref()));
    all.into_values().filter_map(|path| File::open(path).ok())
}

/// Asks the ranks of this thread's network namespace, which the threads that it starts inherit.
fn ask_each(sender: &Sender<(StatusSocket, Reply)>) -> io::Result<()> {
    let mut sockets = StatusSocket::all()?;
    sockets.sort_by_key(|socket| socket.user);
    let users = sockets.chunk_by(|a, b| a.user == b.user);
    for &socket in users.flat_map(|sockets| sockets.iter().take(MOST_RANKS_OF_A_USER)) {
        let sender = sender.clone();
        let _ = sender.send((socket, Reply::Awaited));
        let _ = thread::Builder::new().spawn(move || sender.send((socket, ask(socket))).ok());
    }
    Ok(())
}

fn ask(socket: StatusSocket) -> Reply {
    let given = socket.visit(PATIENCE).and_then(|visit| {
        Ok(Reply::Given(visit.greeting.clone(), RankStatus::new(visit.ask_one()?).into()))
    });
    given.unwrap_or_else(|error| match error.kind() {
        io::ErrorKind::WouldBlock => Reply::Awaited,
        io::ErrorKind::Unsupported => Reply::Unreadable,
        _ => Reply::Refused,
    })
}

fn encode(ranks: &BTreeMap<StatusSocket, Reply>) -> prometheus::Result<String> {
    // Prometheus has a label `job` of its own.
    const LABELS: [&str; 3] = ["halay_job", "uid", "rank"];
    let labels = |StatusSocket { job, user, rank }: &StatusSocket| {
        [format!("{job:08x}"), user.to_string(), rank.to_string()]
    };
    let registry = Registry::new();
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };

    let states = [&LABELS[..], &["state"]].concat();
    let states = gauge("halay_rank_state", "1 for the state that the rank is in.", &states)?;
    let sizes = [LABELS[0], LABELS[1], "program"];
    let sizes = gauge("halay_job_ranks", "The job's ranks, on all hosts.", &sizes)?;
    let mut records = Vec::new();
    for (socket, reply) in ranks {
        let [job, user, rank] = &labels(socket);
        let state = match reply {
            Reply::Given(greeting, status) => {
                sizes.with_label_values(&[job, user, &greeting.program]).set(greeting.size as f64);
                records.extend(status.record.as_ref().map(|record| (labels(socket), record)));
                status.state
            }
            Reply::Awaited => State::Frozen,
            Reply::Unreadable | Reply::Refused => State::Unknown,
        };
        for (other, name) in STATES {
            states.with_label_values(&[job, user, rank, name]).set(u8::from(other == state).into());
        }
    }

    for (name, help, read) in METRICS {
        let values = records.iter().map(|(labels, record)| (labels, read(record).max(0.0)));
        if name.ends_with("_total") {
            let counter = CounterVec::new(Opts::new(name, help), &LABELS)?;
            values.for_each(|(labels, value)| counter.with_label_values(labels).inc_by(value));
            registry.register(Box::new(counter))?;
        } else {
            let gauge = gauge(name, help, &LABELS)?;
            values.for_each(|(labels, value)| gauge.with_label_values(labels).set(value));
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
