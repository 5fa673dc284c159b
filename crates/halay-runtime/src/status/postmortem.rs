//! What a rank says about its last calls when its job fails.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use halay_bootstrap::Session;
use halay_core::Log;
use halay_core::settings::Settings;

use super::Record;

/// The calls that a line of the log has room for.
const CALLS_LOGGED: usize = 3;

/// It is written once, for the first failure.
pub struct Postmortem(Once);

impl Postmortem {
    /// A file in `HALAY_FAILURE_DIR`, or else a line of the log.
    #[cold]
    pub fn write(&self, session: &Session, settings: &Settings, record: impl FnOnce() -> Record) {
        self.0.call_once_force(|_| {
            let record = record();
            let (log, rank) = (Log(settings.log), session.topology().rank());
            let Some(folder) = &settings.failure_dir else {
                return log.info(format_args!("rank {rank} {}", last_calls(&record)));
            };
            let name = format!("halay-{:08x}-rank-{rank}.json", session.job());
            match save(folder, &name, &record) {
                Ok(path) => log.info(format_args!("rank {rank} wrote its last calls to {path:?}")),
                Err(error) => log.warn(format_args!(
                    "rank {rank} cannot write to HALAY_FAILURE_DIR={folder:?}: {error}; it {}",
                    last_calls(&record)
                )),
            }
        });
    }
}

impl Default for Postmortem {
    fn default() -> Self {
        Postmortem(Once::new())
    }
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
