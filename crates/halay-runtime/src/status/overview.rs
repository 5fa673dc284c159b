//! All ranks' records side by side: who waits for what, and for whom.

use std::collections::BTreeMap;

use halay_bootstrap::status::Answer;
use halay_engine::blame::Response;
use serde::Serialize;

use super::record::VERSION;
use super::registry::JOIN;
use super::{Operation, Record};

/// A younger call may simply be in progress.
const NOTABLE_AGE_S: f64 = 1.0;

/// The state of a job.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    /// The calls that some rank is in, oldest first.
    pub pending: Vec<Wait>,
    /// The rank that holds the others up now, or else the one that has done so for longest.
    pub most_waited_for: Option<usize>,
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
        let ranks = Vec::from_iter(answers.into_iter().map(RankStatus::new));
        let mut calls = BTreeMap::<_, Vec<(usize, &Operation)>>::new();
        for (rank, record) in records(&ranks) {
            for operation in &record.pending {
                let key = (&operation.set, operation.sequence, &operation.call);
                calls.entry(key).or_default().push((rank, operation));
            }
        }
        let mut pending = Vec::from_iter(calls.values().map(|callers| Wait::new(callers, &ranks)));
        pending.sort_by(|a, b| b.age_s.unwrap_or(0.0).total_cmp(&a.age_s.unwrap_or(0.0)));
        Overview { most_waited_for: most_waited_for(&pending, &ranks), pending, ranks }
    }
}

impl RankStatus {
    fn new(Answer { rank, host, status }: Answer) -> Self {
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

fn most_waited_for(pending: &[Wait], ranks: &[RankStatus]) -> Option<usize> {
    let (mut now, mut ever) = (BTreeMap::<usize, f64>::new(), BTreeMap::<usize, f64>::new());
    for wait in pending {
        let age_s = wait.age_s.unwrap_or(NOTABLE_AGE_S);
        let is_late = |&&rank: &&usize| {
            age_s >= NOTABLE_AGE_S || ranks.get(rank).is_some_and(|own| own.record.is_none())
        };
        for &rank in wait.missing.iter().filter(is_late) {
            *now.entry(rank).or_default() += age_s * wait.ranks.len() as f64;
        }
    }
    for (&rank, waited_s) in records(ranks).flat_map(|(_, record)| &record.waited_for_s) {
        *ever.entry(rank).or_default() += waited_s;
    }
    // A rank that is itself in a call may only be passing on another's delay.
    let is_source = |rank: usize| ranks.get(rank).is_some_and(|own| own.state != State::InCall);
    let worst_now = now
        .iter()
        .rev()
        .max_by(|(a, a_s), (b, b_s)| is_source(**a).cmp(&is_source(**b)).then(a_s.total_cmp(b_s)));
    worst_now.or_else(|| ever.iter().max_by(|a, b| a.1.total_cmp(b.1))).map(|(&rank, _)| rank)
}

fn records(ranks: &[RankStatus]) -> impl Iterator<Item = (usize, &Record)> {
    ranks.iter().filter_map(|status| Some((status.rank, status.record.as_ref()?)))
}
