//! Telling the user of connections that have healed: once for each event, however many it struck.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use halay_connection::Cause;
use halay_core::Log;
use serde::{Deserialize, Serialize};

use crate::Topology;

/// The connections that one event strikes all resume within this time.
const SAME_EVENT: Duration = Duration::from_secs(2);

/// What became of one connection. It goes up the control tree, whose root reports it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Incident {
    ranks: [usize; 2],
    /// The cards at those ends that it concerns.
    cards: [String; 2],
    what: What,
}

#[derive(Clone, Serialize, Deserialize)]
enum What {
    /// The connection has resumed, through these cards.
    Failed(Cause, [String; 2]),
    Returned,
}

/// When each path last failed, and last returned.
pub struct Incidents {
    log: Log,
    reported: HashMap<([(usize, String); 2], bool), Instant>,
}

impl Incident {
    pub fn of_failure(
        ranks: [usize; 2],
        cause: Cause,
        cards: [String; 2],
        now: [String; 2],
    ) -> Self {
        Incident { ranks, cards, what: What::Failed(cause, now) }
    }

    pub fn of_return(ranks: [usize; 2], cards: [String; 2]) -> Self {
        Incident { ranks, cards, what: What::Returned }
    }
}

impl Incidents {
    pub fn new(log: Log) -> Self {
        Incidents { log, reported: HashMap::new() }
    }

    pub fn report(&mut self, Incident { ranks, cards, what }: Incident, topology: &Topology) {
        let host = |end: usize| topology.hosts().get(ranks[end]).copied().unwrap_or_default();
        let mut path = [0, 1].map(|end| (host(end), cards[end].clone()));
        path.sort();
        self.reported.retain(|_, when| when.elapsed() < SAME_EVENT);
        let key = (path, matches!(what, What::Returned));
        if self.reported.contains_key(&key) {
            return;
        }
        self.reported.insert(key, Instant::now());

        let between = |cards: &[String; 2]| {
            let mut ends = [0, 1].map(|end| {
                let name = topology.host_name(ranks[end]).unwrap_or_default();
                (ranks[end], format!("{} ({})", name.escape_debug(), cards[end].escape_debug()))
            });
            ends.sort();
            format!("between {} and {}", ends[0].1, ends[1].1)
        };
        let path = between(&cards);
        let What::Failed(cause, now) = what else {
            return self.log.info(format_args!("the path {path} works again, and is back in use"));
        };
        let happened = match cause {
            Cause::Damaged => "carried damaged bytes, which were sent again",
            Cause::Silent | Cause::Moved | Cause::Paused => "went silent",
            Cause::Reset | Cause::Closed => "was reset",
        };
        let moved = if now == cards { String::new() } else { format!(" {}", between(&now)) };
        self.log.warn(format_args!(
            "a connection {path} {happened}; it has resumed{moved}, and nothing was lost; if this \
             recurs, check those cards and the network"
        ));
    }
}
