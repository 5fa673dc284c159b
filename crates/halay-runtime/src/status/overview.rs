//! All ranks' records side by side: who waits for what, and for whom.

use std::collections::BTreeMap;

use halay_bootstrap::status::Answer;
use halay_engine::blame::Response;
use serde::Serialize;

use super::bottleneck::{SlowLink, late_rank, slow_links, stuck_on};
use super::record::VERSION;
use super::registry::JOIN;
use super::{Operation, Record};

/// The state of a job.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    /// The calls that some rank is in, oldest first.
    pub pending: Vec<Wait>,
    /// The rank that holds the others up now, or has in the last few seconds.
    pub most_waited_for: Option<usize>,
    /// For what share of those seconds, unless it holds them up for good.
    pub late_share: Option<f64>,
    /// Slowest first. There are none if a rank is late, which distorts the comparison.
    pub slow_links: Vec<SlowLink>,
    /// Every rank, in order.
    pub ranks: Vec<RankStatus>,
}

/// A call that is not finished.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Wait {
    /// As messages name it.
    pub call: String,
    /// The longest that a rank has been in it.
    pub age_s: Option<f64>,
    /// The ranks that are in it.
    pub ranks: Vec<usize>,
    /// The members of its set that are not known to have made it.
    pub missing: Vec<usize>,
}

/// One rank, as it answered.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct RankStatus {
    pub rank: usize,
    pub host: String,
    pub state: State,
    #[serde(flatten)]
    pub record: Option<Record>,
}

/// What a rank is doing, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// It has no call pending.
    Computing,
    /// It has.
    InCall,
    /// It knows that the job has failed.
    Failed,
    /// Its host answers, and it does not.
    Frozen,
    /// It has shut down, or died.
    Ended,
    /// Its host does not answer.
    Unreachable,
    /// It is still starting, or its record is of another version.
    Unknown,
}

impl Overview {
    /// Of every rank's answer, in order.
    pub fn new(answers: Vec<Answer>) -> Self {
        Overview::of(answers.into_iter().map(RankStatus::new).collect())
    }

    /// Of every rank, in order.
    pub fn of(ranks: Vec<RankStatus>) -> Self {
        let mut calls = BTreeMap::<_, Vec<(usize, &Operation)>>::new();
        for (rank, record) in records(&ranks) {
            for operation in &record.pending {
                let key = (&operation.set, operation.sequence, &operation.call);
                calls.entry(key).or_default().push((rank, operation));
            }
        }
        let mut pending = Vec::from_iter(calls.values().map(|callers| Wait::new(callers, &ranks)));
        pending.sort_by(|a, b| b.age_s.unwrap_or(0.0).total_cmp(&a.age_s.unwrap_or(0.0)));
        let stuck_on = stuck_on(&pending, &ranks);
        let (late, late_share) = late_rank(&pending, &ranks).filter(|_| stuck_on.is_none()).unzip();
        let most_waited_for = stuck_on.or(late);
        let slow_links = if most_waited_for.is_none() { slow_links(&ranks) } else { Vec::new() };
        Overview { most_waited_for, late_share, slow_links, pending, ranks }
    }
}

impl RankStatus {
    /// Of what came of asking it.
    pub fn new(Answer { rank, host, status }: Answer) -> Self {
        let parse = |json: &Vec<u8>| serde_json::from_slice::<Record>(json).ok();
        let record =
            status.as_ref().ok().and_then(parse).filter(|record| record.version == VERSION);
        let state = match (&record, status) {
            (Some(Record { failure: Some(_), .. }), _) => State::Failed,
            (Some(Record { pending_count: 0, .. }), _) => State::Computing,
            (Some(_), _) => State::InCall,
            (None, Err(Response::Mute)) => State::Frozen,
            (None, Err(Response::Refused)) => State::Ended,
            (None, Err(Response::Silent)) => State::Unreachable,
            (None, _) => State::Unknown,
        };
        RankStatus { rank, host, state, record }
    }

    fn lacks(&self, operation: &Operation) -> bool {
        let Some(record) = &self.record else { return true };
        if let Some(sequence) = operation.sequence {
            let stream = record.streams.iter().find(|stream| stream.set == operation.set);
            return stream.is_none_or(|stream| stream.begun < sequence);
        }
        let stands_for_it = |own: &Operation| {
            own.set == operation.set && (own.call == operation.call || own.call == JOIN)
        };
        record.pending_count == record.pending.len() && !record.pending.iter().any(stands_for_it)
    }
}

impl Wait {
    /// There is at least one caller.
    fn new(callers: &[(usize, &Operation)], ranks: &[RankStatus]) -> Self {
        let (first, operation) = callers[0];
        let streams = ranks.get(first).and_then(|own| Some(&own.record.as_ref()?.streams));
        let stream = streams.and_then(|all| all.iter().find(|stream| stream.set == operation.set));
        let is_missing = |other: &&RankStatus| {
            stream.is_some_and(|stream| stream.ranks.contains(other.rank)) && other.lacks(operation)
        };
        Wait {
            call: operation.call.clone(),
            age_s: callers.iter().filter_map(|(_, operation)| operation.age_s).reduce(f64::max),
            ranks: callers.iter().map(|&(rank, _)| rank).collect(),
            missing: ranks.iter().filter(is_missing).map(|other| other.rank).collect(),
        }
    }
}

pub(super) fn records(ranks: &[RankStatus]) -> impl Iterator<Item = (usize, &Record)> {
    ranks.iter().filter_map(|status| Some((status.rank, status.record.as_ref()?)))
}
