//! Events in Chrome's trace format. A rank is a process, and each tensor is one of its threads.

use std::collections::HashMap;
use std::io;

use halay_engine::Name;
use serde_json::{Value, json};

use super::{Event, Negotiation};
use crate::signature::WORLD;

pub struct Trace {
    /// Each rank's, until it has been written.
    labels: Vec<Option<String>>,
    origin_ns: u64,
    /// The thread of each rank, process set and name.
    threads: HashMap<(usize, u64, Option<Name>), usize>,
    is_empty: bool,
}

impl Trace {
    pub fn new(labels: impl Iterator<Item = String>, origin_ns: u64) -> Self {
        Trace {
            labels: labels.map(Some).collect(),
            origin_ns,
            threads: HashMap::new(),
            is_empty: true,
        }
    }

    /// Appends elements of a JSON array to `text`.
    pub fn render(&mut self, text: &mut Vec<u8>, rank: usize, event: Event) -> io::Result<()> {
        // Readers keep process 0 for themselves.
        let pid = rank + 1;
        let mut records = Vec::new();
        if let Some(label) = self.labels.get_mut(rank).and_then(Option::take) {
            records.push(
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": label}}),
            );
        }
        let name = event.named.as_ref().map(|named| named.name.clone());
        // They also take a thread that has its process's number for the main one.
        let fresh = self.labels.len() + 1 + self.threads.len();
        let tid = *self.threads.entry((rank, event.set, name.clone())).or_insert(fresh);
        if tid == fresh {
            let args = json!({"name": thread_name(event.set, name.as_deref())});
            records.push(
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
            );
        }
        for (title, (start_ns, end_ns), args) in slices(rank, event) {
            let [start, end] = [start_ns, end_ns].map(|time| time.saturating_sub(self.origin_ns));
            // Readers add these two in floating point, and drop a slice if the one before it then
            // seems to end inside it. Ending a nanosecond early outweighs the rounding.
            let (ts, dur) = (start as f64 / 1e3, end.saturating_sub(start + 1) as f64 / 1e3);
            records.push(json!({
                "ph": "X", "cat": "halay", "name": title, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args,
            }));
        }
        for record in records {
            text.extend(if std::mem::take(&mut self.is_empty) { &b"\n"[..] } else { b",\n" });
            serde_json::to_writer(&mut *text, &record)?;
        }
        Ok(())
    }
}

fn thread_name(set: u64, name: Option<&str>) -> String {
    let name = name.unwrap_or("ordered calls");
    if set == WORLD { name.to_owned() } else { format!("{name} (set {:04x})", set & 0xffff) }
}

/// The title, span and details of each phase of a call.
fn slices(rank: usize, event: Event) -> Vec<(String, (u64, u64), Value)> {
    let (title, transfer) = (event.kind.to_string(), (event.start_ns, event.end_ns));
    let Some(Negotiation { name, submitted_ns, latest: (last, ready_ns), batch }) = event.named
    else {
        return vec![(title, transfer, json!({"bytes": event.bytes}))];
    };
    // Clocks on two hosts can be a little apart.
    let ready_ns = ready_ns.min(event.start_ns).max(submitted_ns);
    let waiting = (last != rank).then(|| {
        (format!("waiting for rank {last}"), (submitted_ns, ready_ns), json!({"rank": last}))
    });
    let rest = [
        ("negotiation".into(), (ready_ns, event.start_ns), json!({})),
        (title, transfer, json!({"tensor": name, "bytes": event.bytes, "batch": batch})),
    ];
    waiting.into_iter().chain(rest).collect()
}
