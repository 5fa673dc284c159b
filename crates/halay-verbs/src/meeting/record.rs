//! What a rank has learnt about pairs of ports, so that each is proven once.
//!
//! Neighbours in the control tree prove their pairs at start-up, and other ranks when a link first
//! opens. A host whose ports reached nobody at start-up is not tried again.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use parking_lot::Mutex;

use crate::choice::{Endpoint, Gid};

const FAILURES_SHOWN: usize = 4;

type Ends<'a> = [(&'a Endpoint, &'a Gid); 2];
/// This end's port and the index of its GID, and the other end's GID.
type Key = (String, u8, Ipv6Addr);

#[derive(Default)]
pub struct Record(Mutex<HashMap<Key, Result<(), String>>>);

impl Record {
    pub fn outcome(&self, ends: Ends) -> Option<Result<(), String>> {
        self.0.lock().get(&key(ends)).cloned()
    }

    pub fn note(&self, ends: Ends, outcome: Result<(), String>) {
        self.0.lock().insert(key(ends), outcome);
    }

    /// Whether `port` was tried and has never worked, so that it should not hold up another link.
    pub fn reaches_nobody(&self, port: &Endpoint) -> bool {
        let tried = self.0.lock();
        let outcomes = tried.iter().filter(|((name, ..), _)| *name == port.name);
        outcomes.map(|(_, outcome)| outcome.is_ok()).max() == Some(false)
    }

    /// What went wrong with the first few of `pairs`, if any was tried.
    pub fn account<'a>(&self, pairs: impl Iterator<Item = Ends<'a>>) -> Option<String> {
        let failure = |ends: Ends| {
            let [near, far] = ends.map(|(port, gid)| format!("{} ({})", port.name, gid.ip()));
            Some(format!("{near} to {far}: {}", self.outcome(ends)?.err()?))
        };
        let failures: Vec<_> = pairs.filter_map(failure).take(FAILURES_SHOWN).collect();
        (!failures.is_empty())
            .then(|| failures.join("; ") + "; run `halay doctor` on the two hosts")
    }
}

fn key([(port, own), (_, theirs)]: Ends) -> Key {
    (port.name.clone(), own.index, theirs.address)
}
