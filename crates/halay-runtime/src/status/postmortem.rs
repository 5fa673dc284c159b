//! What a rank says about its last calls when its job fails.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use halay_bootstrap::Session;
use halay_core::launcher_connection::FailureReport;
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log};

use super::{FailureDetails, Record};

/// The calls that a line of the log has room for.
const CALLS_LOGGED: usize = 3;
const MAX_STACK_BYTES: usize = 256 << 10;
/// For a rank that hangs in its own code to write its file. A launcher kills it once another exits.
const HUNG_RANKS_TIME: Duration = Duration::from_secs(1);

/// Gives the stacks of the program's threads, on any thread. An interpreter's binding sets it.
pub static STACK_SOURCE: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// It is written once, for the first failure.
pub struct Postmortem {
    job: u32,
    rank: usize,
    host: String,
    folder: Option<PathBuf>,
    log: Log,
    written_at: OnceLock<Instant>,
}

impl Postmortem {
    pub fn new(session: &Session, settings: &Settings) -> Self {
        let rank = session.topology().rank();
        Postmortem {
            job: session.job(),
            rank,
            host: session.topology().host_name(rank).unwrap_or_default().into(),
            folder: settings.failure_dir.clone(),
            log: Log(settings.log),
            written_at: OnceLock::new(),
        }
    }

    /// A file in `HALAY_FAILURE_DIR`, or else a line of the log. `time_ns` is on the job's clock.
    #[cold]
    pub fn write(&self, failure: &Error, time_ns: u64, record: impl FnOnce() -> Record) {
        self.written_at.get_or_init(|| {
            let (record, rank) = (record(), self.rank);
            match &self.folder {
                Some(folder) => self.write_file(folder, self.describe(failure, time_ns), record),
                None => self.log.info(format_args!("rank {rank} {}", last_calls(&record))),
            }
            Instant::now()
        });
    }

    /// Returns once the ranks that are in no call have had time to write theirs.
    pub fn wait_for_hung_ranks(&self) {
        if let Some(written_at) = self.written_at.get().filter(|_| self.folder.is_some()) {
            thread::sleep(HUNG_RANKS_TIME.saturating_sub(written_at.elapsed()));
        }
    }

    fn describe(&self, failure: &Error, time_ns: u64) -> FailureDetails {
        let mut stack = STACK_SOURCE.get().and_then(|source| source());
        stack.iter_mut().for_each(|text| text.truncate(text.floor_char_boundary(MAX_STACK_BYTES)));
        FailureDetails {
            time_s: super::seconds(time_ns),
            host: self.host.clone(),
            program: halay_core::text::program_name(),
            is_stall: failure.kind() == ErrorKind::Timeout,
            blamed: FailureReport::from(failure).blamed,
            stack,
        }
    }

    fn write_file(&self, folder: &Path, details: FailureDetails, record: Record) {
        let (record, rank) = (Record { postmortem: Some(details), ..record }, self.rank);
        match save(folder, &format!("halay-{:08x}-rank-{rank}.json", self.job), &record) {
            Ok(path) => self.log.info(format_args!("rank {rank} wrote its last calls to {path:?}")),
            Err(error) => self.log.warn(format_args!(
                "rank {rank} cannot write to HALAY_FAILURE_DIR={folder:?}: {error}; it {}",
                last_calls(&record)
            )),
        }
    }
}

/// The job and the rank whose record has this name.
pub fn parse_file_name(name: &str) -> Option<(u32, usize)> {
    let (job, rank) = name.strip_prefix("halay-")?.strip_suffix(".json")?.split_once("-rank-")?;
    Some((u32::from_str_radix(job, 16).ok()?, rank.parse().ok()?))
}

fn last_calls(record: &Record) -> String {
    let calls = record.recent.iter().take(CALLS_LOGGED).map(|operation| &operation.call[..]);
    match &Vec::from_iter(calls)[..] {
        [] => "had finished no call".into(),
        calls => format!("had last finished {}", calls.join(", after ")),
    }
}

/// The file appears whole or not at all, and only its owner can read it.
fn save(folder: &Path, name: &str, record: &Record) -> io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    let (mut file, path) = (tempfile::NamedTempFile::new_in(folder)?, folder.join(name));
    file.write_all(&[serde_json::to_vec_pretty(record)?, b"\n".into()].concat())?;
    file.persist(&path)?;
    Ok(path)
}
