//! `halay explain`: one account of a failure, from the records in `HALAY_FAILURE_DIR`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use halay_core::settings::MAX_RANKS;
use halay_core::text::plain;
use halay_runtime::status::{
    FailureDetails, Overview, RankStatus, Record, State, VERSION, Wait, parse_file_name,
};
use serde::Serialize;

use super::words::{UNKNOWN, duration, label, pending_calls, ranks, table};
use super::{json_lines, print};
use crate::failure::Failure;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// Of the ranks at fault, and of the hosts in a row.
const SHOWN: usize = 4;
/// The year 5138.
const LAST_TIME_S: f64 = 1e11;

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's HALAY_FAILURE_DIR, with the files of all its hosts. Several jobs are told oldest first
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Print one JSON object for each job
    #[arg(long)]
    json: bool,
}

/// One job's failure.
#[derive(Serialize)]
struct FailureSummary {
    job: String,
    /// The rank that heard of it first, and when. Old records hold no time.
    first_rank: usize,
    time_s: Option<f64>,
    failure: String,
    at_fault: Vec<usize>,
    pending: Vec<Wait>,
    ranks: Vec<RankStatus>,
}

pub fn run(Arguments { directory, json }: &Arguments) -> Result<(), Failure> {
    let jobs = read_all(directory)
        .map_err(|error| Failure::failed(format!("cannot read {directory:?}: {error}")))?;
    let mut summaries = Vec::from_iter(jobs.into_iter().filter_map(FailureSummary::new));
    if summaries.is_empty() {
        return Err(Failure::failed(format!(
            "{directory:?} holds no record that can be read; a job writes halay-JOB-rank-N.json \
             when it fails, if HALAY_FAILURE_DIR is set"
        )));
    }
    summaries.sort_by(|a, b| a.time_s.unwrap_or(0.0).total_cmp(&b.time_s.unwrap_or(0.0)));
    match json {
        true => print(&json_lines(&summaries)?),
        false => print(&Vec::from_iter(summaries.iter().map(FailureSummary::text)).join("\n")),
    }
}

/// By job and rank. One bad file does not hide what the others say.
fn read_all(directory: &Path) -> io::Result<BTreeMap<u32, BTreeMap<usize, Record>>> {
    let mut jobs = BTreeMap::<_, BTreeMap<_, _>>::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let Some((job, rank)) = entry.file_name().to_str().and_then(parse_file_name) else {
            continue;
        };
        match read(&entry.path(), rank) {
            Ok(record) => _ = jobs.entry(job).or_default().insert(rank, record),
            Err(why) => {
                let why = plain(&why.to_string());
                Failure::failed(format!("{:?} is left out: {why}", entry.path())).report();
            }
        }
    }
    Ok(jobs)
}

fn read(path: &Path, rank: usize) -> io::Result<Record> {
    let (metadata, mut bytes) = (fs::metadata(path)?, Vec::new());
    if rank >= MAX_RANKS || !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        let limits = format!("of at most {MAX_FILE_BYTES} bytes, from a rank below {MAX_RANKS}");
        return Err(io::Error::other(format!("a record is a plain file {limits}")));
    }
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    match serde_json::from_slice(&bytes)? {
        record @ Record { version: VERSION, .. } => Ok(record),
        Record { version, .. } => Err(io::Error::other(format!(
            "its version is {version}, and this release reads {VERSION}"
        ))),
    }
}

impl FailureSummary {
    fn new((job, mut records): (u32, BTreeMap<usize, Record>)) -> Option<Self> {
        let time_s = |record: &Record| Some(record.postmortem.as_ref()?.time_s);
        let order = |record| time_s(record).unwrap_or(f64::MAX);
        let (&first_rank, first) =
            records.iter().min_by(|a, b| order(a.1).total_cmp(&order(b.1)))?;
        let (failure, time_s) = (first.failure.clone().unwrap_or_default(), time_s(first));
        let FailureDetails { is_stall, blamed, .. } = first.postmortem.clone().unwrap_or_default();
        let world = first.streams.first().map(|world| world.ranks.iter().take(MAX_RANKS).count());
        let size = world.unwrap_or(0).max(records.last_key_value()?.0 + 1);

        let status = |rank| {
            let record = records.remove(&rank);
            let host = record.as_ref().and_then(|own| Some(own.postmortem.as_ref()?.host.clone()));
            let state = match &record {
                Some(Record { pending_count: 0, .. }) => State::Computing,
                Some(_) => State::InCall,
                None => State::Unknown,
            };
            RankStatus { rank, host: host.unwrap_or_default(), state, record }
        };
        let Overview { pending, ranks, .. } = Overview::of((0..size).map(status).collect());
        let at_fault = match is_stall && blamed.is_empty() {
            true => absentees(&pending, &ranks),
            false => blamed.into_iter().filter(|&rank| rank < size).collect(),
        };
        let job = format!("{job:08x}");
        Some(FailureSummary { job, first_rank, time_s, failure, at_fault, pending, ranks })
    }

    fn text(&self) -> String {
        let FailureSummary { job, first_rank, failure, pending, ranks: all, .. } = self;
        let program = self.details(*first_rank).map_or(UNKNOWN, |first| &first.program);
        let mut text = format!(
            "job {job} ({}, {} ranks) failed{}\n\n{}first error, on {}: {}\n\n",
            plain(program),
            all.len(),
            date(self.time_s).map(|date| format!(" at {date}")).unwrap_or_default(),
            self.verdict(),
            label(all, *first_rank),
            plain(failure),
        );
        if !pending.is_empty() {
            text += &(pending_calls(pending) + "\n");
        }
        text + &self.doings() + &self.stacks()
    }

    fn verdict(&self) -> String {
        let is_stall = self.details(self.first_rank).is_some_and(|first| first.is_stall);
        let line = |&rank: &usize| {
            let what = match self.ranks[rank].state {
                State::Computing if is_stall => ", in its own code while the others waited",
                State::Unknown => ", which left no record",
                _ => "",
            };
            format!("at fault: {}{what}\n", label(&self.ranks, rank))
        };
        let lines = String::from_iter(self.at_fault.iter().take(SHOWN).map(line));
        match &self.at_fault[..] {
            [] if is_stall => {
                "at fault: the program, whose ranks waited in different calls\n".into()
            }
            all if all.len() > SHOWN => format!("{lines}and {}\n", ranks(&all[SHOWN..])),
            _ => lines,
        }
    }

    /// What the ranks were doing. Those that did the same share a row.
    fn doings(&self) -> String {
        let mut groups = BTreeMap::<String, (Vec<usize>, BTreeSet<&str>, Option<f64>)>::new();
        for RankStatus { rank, host, record, .. } in &self.ranks {
            let calls = record.as_ref().map(|own| (own.pending.first(), own.recent.first()));
            let (doing, call) = match calls {
                None => ("no record: it was killed, or its file is on its host".into(), None),
                Some((Some(call), _)) => (format!("in {}", call.call), Some(call)),
                Some((None, Some(call))) => {
                    (format!("in its own code, after {}", call.call), Some(call))
                }
                Some((None, None)) => ("in its own code, before any call".into(), None),
            };
            let group = groups.entry(doing).or_default();
            group.0.push(*rank);
            group.1.extend(Some(&host[..]).filter(|host| !host.is_empty()));
            group.2 = call.and_then(|call| call.age_s).into_iter().chain(group.2).reduce(f64::max);
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, (members, ..))| members[0]);
        let rows = groups.into_iter().map(|(doing, (members, hosts, age_s))| {
            let more = (hosts.len() > SHOWN).then_some("and more");
            let hosts = Vec::from_iter(hosts.into_iter().take(SHOWN).chain(more)).join(", ");
            let made = date(self.time_s.zip(age_s).map(|(time_s, age_s)| time_s - age_s));
            let made = made.or(age_s.map(|_| format!("{} before", duration(age_s))));
            [ranks(&members), hosts, doing, made.unwrap_or_default()]
        });
        table(["who", "hosts", "was", "call made"], rows)
    }

    /// Those of the ranks at fault, and of one rank in each of the oldest calls.
    fn stacks(&self) -> String {
        let waiting = self.pending.iter().take(2).filter_map(|wait| wait.ranks.first());
        let mut shown = BTreeSet::new();
        let ranks =
            self.at_fault.iter().take(SHOWN).chain(waiting).filter(|&rank| shown.insert(rank));
        let stack = |&rank: &usize| {
            let lines = self.details(rank)?.stack.as_ref()?.lines();
            let lines = String::from_iter(lines.map(|line| format!("  {}\n", plain(line))));
            Some(format!("\nstack of {}:\n{lines}", label(&self.ranks, rank)))
        };
        ranks.filter_map(stack).collect()
    }

    fn details(&self, rank: usize) -> Option<&FailureDetails> {
        self.ranks.get(rank)?.record.as_ref()?.postmortem.as_ref()
    }
}

/// The ranks that calls lacked and that were in no call. One with no record may only have written
/// it on another host, so it counts if no rank is known to have been in its own code.
fn absentees(pending: &[Wait], all: &[RankStatus]) -> Vec<usize> {
    let missing = BTreeSet::from_iter(pending.iter().flat_map(|wait| wait.missing.clone()));
    let in_state =
        |state| Vec::from_iter(missing.iter().copied().filter(|&rank| all[rank].state == state));
    let known = in_state(State::Computing);
    if known.is_empty() { in_state(State::Unknown) } else { known }
}

fn date(time_s: Option<f64>) -> Option<String> {
    let since_1970 = Duration::from_secs_f64(time_s.filter(|s| (0.0..LAST_TIME_S).contains(s))?);
    Some(humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since_1970).to_string())
}
