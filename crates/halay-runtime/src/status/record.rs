//! One rank's state, as JSON. It goes to `halay status`, and into `HALAY_FAILURE_DIR`.

use std::collections::BTreeMap;

use halay_bootstrap::LinkLoad;
use halay_core::RankSet;
use serde::{Deserialize, Serialize};

/// Raise it when a field changes its meaning or goes.
pub const VERSION: u32 = 1;

/// What one rank is doing, and did last. Older records lack some of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// Of this format.
    pub version: u32,
    /// Its process number, in its own PID namespace.
    pub pid: u32,
    /// Why the job has failed.
    pub failure: Option<String>,
    /// Over its links, in the last five seconds or so.
    pub sent_bytes_s: f64,
    /// Likewise.
    pub received_bytes_s: f64,
    /// The share of that time that it spent in calls.
    pub in_calls_share: f64,
    /// Its busiest TCP links to other hosts, over that time.
    pub links: Vec<LinkLoad>,
    /// Over its links, since the start.
    pub sent_bytes: u64,
    /// Likewise.
    pub received_bytes: u64,
    /// The calls that it has finished.
    pub calls: u64,
    /// The time that it has spent in calls.
    pub in_calls_s: f64,
    /// How often one of its connections has moved to a new socket.
    pub reconnections: u64,
    /// Its streams of ordered calls.
    pub streams: Vec<Stream>,
    /// Its oldest unfinished calls, oldest first.
    pub pending: Vec<Operation>,
    /// How many it has in all.
    pub pending_count: usize,
    /// Its last finished calls, newest first.
    pub recent: Vec<Operation>,
    /// For each rank that was ever the last to submit a named call, how long this one waited for it.
    pub waited_for_s: BTreeMap<usize, f64>,
    /// Only in a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub postmortem: Option<FailureDetails>,
}

/// What `halay explain` needs beside a rank's calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureDetails {
    /// When the rank heard of the failure, in seconds since 1970 on rank 0's clock.
    pub time_s: f64,
    /// The rank's.
    pub host: String,
    /// Likewise.
    pub program: String,
    /// Whether a call had passed its timeout.
    pub is_stall: bool,
    /// The rank that the failure blames, or the two ends of a path, or none.
    pub blamed: Vec<usize>,
    /// Those of the program's threads, if its language can tell.
    pub stack: Option<String>,
}

/// A process set, or the messages from one rank to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    /// The same on all members. The world's is `0`.
    pub set: String,
    /// Its members.
    pub ranks: RankSet,
    /// How many ordered calls this rank has begun in it.
    pub begun: u64,
}

/// A call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// As messages name it.
    pub call: String,
    /// See [`Stream::set`].
    pub set: String,
    /// Its place in the stream, if it is an ordered call.
    pub sequence: Option<u64>,
    /// The time since it was made: to within a second for an ordered call, and unknown for a join.
    pub age_s: Option<f64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_still_read_and_written() {
        let stored: serde_json::Value =
            serde_json::from_str(include_str!("../../tests/fixtures/record-1.json")).unwrap();
        let record: Record = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!((record.version, record.pending[0].sequence), (VERSION, Some(3)));
        assert_eq!(record.streams[0].ranks.to_string(), "ranks 0-3");
        let written = serde_json::to_value(&record).unwrap();
        for (key, value) in stored.as_object().unwrap() {
            assert_eq!(&written[key], value, "{key}");
        }
    }
}
