//! The timeline: ranks record events, and a thread on rank 0 writes them as one Chrome trace.

mod trace;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use halay_bootstrap::Topology;
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, Result};
use halay_engine::{Kind, Name};
use serde::{Deserialize, Serialize};

use self::trace::Trace;

const ENDING: &[u8] = b"\n]\n";
/// No event takes less in the file.
const LEAST_EVENT_BYTES: u64 = 64;

/// A finished call on one rank.
#[derive(Serialize, Deserialize)]
pub struct Event {
    pub set: u64,
    pub kind: Kind,
    pub bytes: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    pub named: Option<Negotiation>,
}

/// What came before a named call's transfer.
#[derive(Serialize, Deserialize)]
pub struct Negotiation {
    pub name: Name,
    pub submitted_ns: u64,
    /// The last rank to submit it, and when.
    pub latest: (usize, u64),
    pub batch: u64,
}

type RankEvents = (usize, Vec<Event>);

pub struct Writer {
    path: PathBuf,
    sender: Sender<RankEvents>,
    thread: JoinHandle<io::Result<()>>,
    /// More events than this cannot fit, which bounds the queue if the disk is slow.
    events_left: u64,
}

impl Event {
    /// The same event on another clock.
    pub fn retimed(mut self, convert: impl Fn(u64) -> u64) -> Self {
        let named =
            self.named.iter_mut().flat_map(|named| [&mut named.submitted_ns, &mut named.latest.1]);
        named.chain([&mut self.start_ns, &mut self.end_ns]).for_each(|time| *time = convert(*time));
        self
    }
}

impl Writer {
    /// Times in the file count from `origin_ns`.
    pub fn start(
        topology: &Topology,
        settings: &Settings,
        path: &Path,
        origin_ns: u64,
    ) -> Result<Self> {
        let trace = Trace::new((0..topology.size()).map(|rank| topology.label(rank)), origin_ns);
        let (limit_bytes, log) = (settings.timeline_bytes, Log(settings.log));
        let (sender, inbox) = channel();
        let shown = path.to_owned();
        let start = || {
            let file = File::create(path)?;
            thread::Builder::new().name("halay-timeline".into()).spawn(move || {
                if !write_all(file, trace, &inbox, limit_bytes)? {
                    log.warn(format_args!(
                        "the timeline {shown:?} has stopped at {limit_bytes} bytes; raise \
                         HALAY_TIMELINE_BYTES to record more"
                    ));
                }
                Ok(())
            })
        };
        let thread = start().map_err(|error| unwritable(path, error))?;
        let events_left = limit_bytes / LEAST_EVENT_BYTES + 1;
        Ok(Writer { path: path.to_owned(), sender, thread, events_left })
    }

    pub fn has_room(&self) -> bool {
        self.events_left > 0 && !self.thread.is_finished()
    }

    pub fn write(&mut self, rank: usize, events: Vec<Event>) {
        self.events_left = self.events_left.saturating_sub(events.len() as u64);
        let _ = self.sender.send((rank, events));
    }

    pub fn finish(self) -> Result<()> {
        drop(self.sender);
        let outcome = self.thread.join().unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        outcome.map_err(|error| unwritable(&self.path, error))
    }
}

/// Returns whether everything fitted. Trace readers accept a file that lacks its ending, so one
/// from a job that was killed still opens.
fn write_all(
    file: File,
    mut trace: Trace,
    inbox: &Receiver<RankEvents>,
    limit_bytes: u64,
) -> io::Result<bool> {
    let (mut file, mut text) = (BufWriter::new(file), Vec::new());
    let mut room = Some(limit_bytes.saturating_sub(1 + ENDING.len() as u64));
    file.write_all(b"[")?;
    while let Some((rank, events)) = room.and_then(|_| inbox.recv().ok()) {
        for event in events {
            text.clear();
            trace.render(&mut text, rank, event)?;
            room = room.and_then(|room| room.checked_sub(text.len() as u64));
            room.map_or(Ok(()), |_| file.write_all(&text))?;
        }
        file.flush()?;
    }
    file.write_all(ENDING)?;
    file.flush()?;
    Ok(room.is_some())
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    let message =
        format!("rank 0 cannot write the timeline {path:?}: {cause}; give it another path");
    Error::new(ErrorKind::System, message).blaming(0)
}
