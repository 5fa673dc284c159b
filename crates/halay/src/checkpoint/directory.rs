//! A directory of numbered checkpoints.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use halay_core::{Error, ErrorKind, Op, Result};

use super::file::{DRAFT, unwritable};
use super::{Snapshot, State};
use crate::ProcessSet;

/// The one before the newest is there for when a disk damages that.
const KEPT: usize = 2;

/// The checkpoints of one job: files such as `checkpoint-000012.halay`, of which the newest two are
/// kept. The [module](super) has an example.
///
/// The hosts need not share the directory. Its calls are ordered, and fail on all ranks alike.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    directory: PathBuf,
    /// The highest number that any rank is known to have, perhaps on another host's disk.
    latest: Arc<AtomicU64>,
}

impl Checkpoints {
    /// The directory is made when it is first needed.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Checkpoints { directory: directory.into(), latest: Arc::default() }
    }

    /// Writes rank 0's `state` there, and returns once it is on the disk. After an error of the
    /// kind [`Checkpoint`](ErrorKind::Checkpoint), the earlier ones are intact and the world works.
    pub fn save(&self, ranks: &ProcessSet, state: &(impl State + ?Sized)) -> Result<()> {
        let mut number = self.latest.load(Relaxed);
        ranks.allreduce(&mut number, Op::Max)?;
        let number = on_behalf_of_all(ranks, 0, || self.write_after(number, state))?;
        self.latest.store(number, Relaxed);
        Ok(())
    }

    /// Restores every rank's `state` from the newest checkpoint that any of them can see. Tells
    /// whether there was one. A damaged one is an error, and is left in place.
    pub fn load(&self, ranks: &ProcessSet, state: &mut (impl State + ?Sized)) -> Result<bool> {
        let listed = self.list().map_err(|cause| {
            let message = format!("cannot look for checkpoints in {:?}: {cause}", self.directory);
            failure(ranks, &Error::new(ErrorKind::Checkpoint, message))
        });
        let newest = ranks.allgather_values(&listed.map(|mut found| found.pop()))?;
        let newest = newest.into_iter().collect::<Result<Vec<_>>>()?;
        let Some((number, name)) = newest.iter().flatten().max() else { return Ok(false) };
        let has_it = |own: &Option<_>| own.as_ref().is_some_and(|(own, _)| own == number);
        let reader = newest.iter().position(has_it).unwrap_or(0);

        let (path, mut snapshot) = (self.directory.join(name), Snapshot::default());
        on_behalf_of_all(ranks, reader, || Snapshot::read(&path).map(|read| snapshot = read))?;
        snapshot.broadcast(ranks, reader)?;
        self.latest.fetch_max(*number, Relaxed);
        let misfit = |error| {
            let error = Error::new(ErrorKind::Checkpoint, error);
            failure(ranks, &error.during(format_args!("the checkpoint {path:?} does not fit")))
        };
        let restored = ranks.allgather_values(&state.restore(&snapshot).map_err(misfit))?;
        restored.into_iter().collect::<Result<()>>().map(|()| true)
    }

    /// Returns the new checkpoint's number.
    fn write_after(&self, known: u64, state: &(impl State + ?Sized)) -> Result<u64> {
        let earlier = fs::create_dir_all(&self.directory).and_then(|()| self.list());
        let earlier = earlier.map_err(|cause| unwritable(&self.directory, &cause))?;
        let number = earlier.last().map_or(known, |&(last, _)| last.max(known)).saturating_add(1);
        // A process that was killed while it wrote has left these.
        for draft in self.names().into_iter().flatten().filter(|name| name.starts_with(DRAFT)) {
            let _ = fs::remove_file(self.directory.join(draft));
        }
        let mut snapshot = Snapshot::default();
        snapshot.refill(state)?;
        snapshot.write(self.directory.join(format!("checkpoint-{number:06}.halay")))?;
        for (_, name) in earlier.iter().rev().skip(KEPT - 1).filter(|(old, _)| *old < number) {
            let _ = fs::remove_file(self.directory.join(name));
        }
        Ok(number)
    }

    /// Each checkpoint's number and name, oldest first.
    fn list(&self) -> io::Result<Vec<(u64, String)>> {
        let numbered = |name: String| {
            Some((name.strip_prefix("checkpoint-")?.strip_suffix(".halay")?.parse().ok()?, name))
        };
        let mut found: Vec<_> = self.names()?.into_iter().filter_map(numbered).collect();
        found.sort();
        Ok(found)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        match fs::read_dir(&self.directory) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect(),
        }
    }
}

/// Rank `actor` does `work`, and all get its outcome.
fn on_behalf_of_all<T>(
    ranks: &ProcessSet,
    actor: usize,
    work: impl FnOnce() -> Result<T>,
) -> Result<T>
where
    T: Default + serde::Serialize + serde::de::DeserializeOwned,
{
    let mut outcome = if ranks.rank() == actor { work() } else { Ok(T::default()) }
        .map_err(|error| failure(ranks, &error));
    ranks.broadcast_value(&mut outcome, actor)?;
    outcome
}

/// `error`, as this rank's.
fn failure(ranks: &ProcessSet, error: &Error) -> Error {
    let context = &ranks.streams.ordered.context;
    let error = Error::new(ErrorKind::Checkpoint, error).during(context.own_label());
    error.blaming(context.global(context.rank))
}
