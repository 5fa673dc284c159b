//! The process sets in which this rank is now. An operation looks its own up each time that it
//! runs, so a graph outlives a change of ranks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halay_runtime::Set;
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;

use crate::failure::refuse;
use crate::group::Group;

/// The ranks of a set, or `None` for the global one.
type Key = Option<Vec<usize>>;

static SETS: RwLock<BTreeMap<Key, Arc<Members>>> = RwLock::new(BTreeMap::new());
/// The rank that stands in for rank 0 of the global set, while an elastic state is synced.
static LEADER: AtomicUsize = AtomicUsize::new(0);

pub struct Members {
    pub set: Set,
    /// In Python's numbering.
    pub ranks: Vec<usize>,
    is_global: bool,
    /// For each name, how often it was refused since the ranks last agreed on that. A run holds the
    /// lock for as long as it uses the name.
    pub refusals: Mutex<HashMap<String, Arc<tokio::sync::Mutex<i64>>>>,
}

#[pyfunction]
pub fn publish_set(key: Key, group: Option<&Group>) {
    let members = group.map(|Group(set)| {
        let ranks = key.clone().unwrap_or_else(|| Vec::from_iter(0..set.context().size()));
        Members { set: set.clone(), ranks, is_global: key.is_none(), refusals: Mutex::default() }
    });
    // The old one may be the last hold on its world, which must not end under the lock.
    let _old = match members {
        Some(members) => SETS.write().insert(key, members.into()),
        None => SETS.write().remove(&key),
    };
}

#[pyfunction]
pub fn publish_leader(leader: usize) {
    LEADER.store(leader, Relaxed);
}

pub fn find(key: &Key) -> PyResult<Arc<Members>> {
    match (SETS.read().get(key), key) {
        (Some(members), _) => Ok(members.clone()),
        (None, None) => {
            refuse("Halay is not initialized, or has been shut down; call init() first")
        }
        (None, Some(ranks)) => refuse(format!(
            "this rank is not a member of a registered process set of the ranks {ranks:?}; give \
             that to init or add_process_set, and check included()"
        )),
    }
}

impl Members {
    /// The place in the set of a global rank.
    pub fn root(&self, root_rank: i64) -> PyResult<usize> {
        let (ranks, leader) = (&self.ranks, if self.is_global { LEADER.load(Relaxed) } else { 0 });
        match ranks.iter().position(|&rank| rank as i64 == root_rank) {
            Some(0) => Ok(leader),
            Some(place) => Ok(if place == leader { 0 } else { place }),
            None => refuse(format!(
                "root_rank is {root_rank}, but the process set has the ranks {ranks:?}"
            )),
        }
    }
}
