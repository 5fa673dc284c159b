//! Which checkpoints a job descends from, so that it can tell its own from another run's.
//!
//! A *job* here is one world, with the random number that it drew at its start. A run is a chain of
//! jobs, each of which loaded what an earlier one saved, or took over in an elastic job.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::process;
use std::sync::{Arc, Weak};

use halay_core::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::ProcessSet;
use halay_runtime::context::Job;

/// It is kept by job, since a program may use any number of `Checkpoints` values and directories.
static JOBS: Mutex<Vec<(Weak<Job>, Shared)>> = Mutex::new(Vec::new());

type Shared = Arc<Mutex<JobHistory>>;

/// A vector clock: for each job, how many of its saves came before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(pub BTreeMap<u64, u64>);

/// Where a checkpoint comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// The job that wrote it.
    pub job: u64,
    /// The job that wrote the first checkpoint of its directory.
    pub first_job: u64,
    /// Up to and including this save.
    pub history: History,
}

/// What one rank knows of its run's checkpoints.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JobHistory {
    /// Of the present job.
    pub job: u64,
    pub history: History,
    /// For each directory that it has used, the highest number on any host's disk.
    pub numbers: BTreeMap<String, u64>,
}

impl History {
    pub fn includes(&self, origin: &Origin) -> bool {
        let save = origin.history.0.get(&origin.job);
        self.0.get(&origin.job).is_some_and(|saves| Some(saves) >= save)
    }

    pub fn overlaps(&self, other: &History) -> bool {
        self.0.keys().any(|job| other.0.contains_key(job))
    }

    pub fn merge(&mut self, other: &History) {
        raise(&mut self.0, &other.0);
    }
}

impl JobHistory {
    pub fn of(ranks: &ProcessSet) -> Shared {
        let (job, mut jobs) = (Arc::downgrade(&ranks.context().job), JOBS.lock());
        jobs.retain(|(job, _)| job.strong_count() > 0);
        let found = jobs.iter().find(|(other, _)| other.ptr_eq(&job));
        found.map(|(_, known)| known.clone()).unwrap_or_else(|| {
            let known =
                Arc::new(Mutex::new(JobHistory { job: number_of(ranks), ..JobHistory::default() }));
            jobs.push((job, known.clone()));
            known
        })
    }

    fn merge(&mut self, other: &JobHistory) {
        self.history.merge(&other.history);
        raise(&mut self.numbers, &other.numbers);
    }
}

/// Makes an elastic job's `next` group the successor of its `last`, on this rank.
pub fn carry_over(last: &ProcessSet, next: &ProcessSet) {
    let mut known = JobHistory::of(last).lock().clone();
    // All its saves count, since rank 0 may have finished one that nobody heard of.
    known.history.0.entry(known.job).and_modify(|saves| *saves = u64::MAX);
    JobHistory::of(next).lock().merge(&known);
}

/// Gives every rank what any knows. It is an ordered call.
pub fn share(ranks: &ProcessSet) -> Result<()> {
    let known = JobHistory::of(ranks);
    let mut all = known.lock().clone();
    ranks.gather_values(&all, 0)?.iter().flatten().for_each(|other| all.merge(other));
    ranks.broadcast_value(&mut all, 0)?;
    known.lock().merge(&all);
    Ok(())
}

fn number_of(ranks: &ProcessSet) -> u64 {
    let session = &ranks.context().job.session;
    match session.topology().hosts().len() {
        // A rank that is alone has met nobody, and so has drawn none.
        1 => RandomState::new().hash_one(process::id()),
        _ => session.job().into(),
    }
}

fn raise<K: Ord + Clone>(own: &mut BTreeMap<K, u64>, other: &BTreeMap<K, u64>) {
    for (key, &count) in other {
        own.entry(key.clone()).and_modify(|own| *own = count.max(*own)).or_insert(count);
    }
}
