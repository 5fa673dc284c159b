//! A directory of numbered checkpoints.

use std::fs;
use std::path::{self, Path, PathBuf};

use halay_core::{Error, ErrorKind, Log, Op, Result};

use super::file::unwritable;
use super::history::{JobHistory, Origin};
use super::listing::{Choice, ListedCheckpoint, Listing, choose, path_of, refusal};
use super::{Snapshot, State, draft, restore_or_undo};
use crate::ProcessSet;
use crate::stop::SaveGuard;

/// The one before the newest is there for when a disk damages that.
const KEPT: usize = 2;

/// The checkpoints of one run: files such as `checkpoint-000012.halay`, of which the newest two are
/// kept. The [module](super) has an example.
///
/// A job continues the run whose checkpoint it has [loaded](Self::load), in all of that run's
/// directories. It cannot save among the checkpoints of another run.
///
/// The hosts need not share the directory. Its calls are ordered, and fail on all ranks alike.
///
/// Each checkpoint records the job that wrote it, and the saves that it descends from. An elastic
/// job stays one run through all its groups. Any job may load another's checkpoint and save in a
/// new directory, as in fine-tuning.
///
/// A file of version 1, or one from [`Snapshot::write`], names no run. Only a job that loads from
/// that very directory can go on saving there, and hosts whose newest such files are unrelated
/// count as holding different runs.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    directory: PathBuf,
}

impl Checkpoints {
    /// The directory is made when it is first needed.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        let directory = Some(directory.into()).filter(|path| path != Path::new(""));
        Checkpoints { directory: directory.unwrap_or_else(|| ".".into()) }
    }

    /// Writes rank 0's `state` there, and returns once it is on the disk. After an error of the
    /// kind [`Checkpoint`](ErrorKind::Checkpoint), the earlier ones are intact and the world works.
    ///
    /// It fails if the newest checkpoint there is of another run, or if another job has saved there
    /// since this one last loaded or saved.
    ///
    /// It writes a draft, syncs it and renames it, so a kill or a power cut leaves either the old
    /// files or the new one. That takes room on the disk for three checkpoints, and memory on rank
    /// 0 for one.
    pub fn save(&self, ranks: &ProcessSet, state: &(impl State + ?Sized)) -> Result<()> {
        let _label = ranks.0.label_calls("Checkpoints::save");
        let (_saving, known) = (SaveGuard::new(), JobHistory::of(ranks));
        // Before the first call, so that the survivors of rank 0 know whatever it writes as theirs.
        let job = known.lock().job;
        known.lock().history.0.entry(job).or_default();
        let mut last = known.lock().numbers.get(&self.key()).copied().unwrap_or(0);
        ranks.allreduce(&mut last, Op::Max)?;
        let number = on_behalf_of_all(ranks, 0, || self.write_after(ranks, last, state))??;
        known.lock().numbers.insert(self.key(), number);
        Ok(())
    }

    /// Restores every rank's `state` from the newest checkpoint that any of them can see. Tells
    /// whether there was one, and logs which. After an error, every `state` is as it was.
    ///
    /// A damaged checkpoint is left in place, and is an error unless another host has a good copy.
    /// So are checkpoints of different runs, on one host or on several.
    ///
    /// Move a damaged file away to resume from the one before it. Each rank first copies its state,
    /// in case a restore fails, so a load takes memory for two checkpoints.
    pub fn load(&self, ranks: &ProcessSet, state: &mut (impl State + ?Sized)) -> Result<bool> {
        let _label = ranks.0.label_calls("Checkpoints::load");
        let own = Listing::of(&self.directory).and_then(Listing::newest);
        let all = ranks.gather_values(&own.map_err(|error| failure(ranks, &error)), 0)?;
        let mut choice = all.map_or(Ok(Choice::default()), |all| {
            choose(ranks.context(), &all.into_iter().collect::<Result<Vec<_>>>()?)
        });
        ranks.broadcast_value(&mut choice, 0)?;
        let Choice { copies, number, history, mut flaws } = choice?;

        let (mut snapshot, mut source, mut damaged) = (Snapshot::default(), None, Vec::new());
        for (reader, name) in copies {
            let path = self.directory.join(name);
            let read = || {
                snapshot = Snapshot::read(&path)?;
                Ok(path.to_string_lossy().into_owned())
            };
            match on_behalf_of_all(ranks, reader, read)? {
                Ok(path) => {
                    source = Some((reader, path));
                    break;
                }
                Err(flaw) => damaged.push(flaw),
            }
        }
        match (&source, damaged.first()) {
            (Some((reader, path)), _) => restore(ranks, state, snapshot, *reader, path)?,
            (None, Some(flaw)) => return Err(flaw.clone()),
            (None, None) => {}
        }
        let known = JobHistory::of(ranks);
        known.lock().history.merge(&history);
        known.lock().numbers.insert(self.key(), number);
        flaws.extend(damaged);
        if ranks.rank() == 0 {
            self.report(ranks, source.as_ref(), &flaws);
        }
        Ok(source.is_some())
    }

    fn report(&self, ranks: &ProcessSet, source: Option<&(usize, String)>, flaws: &[Error]) {
        let context = ranks.context();
        let log = Log(context.job.settings.log);
        let Some((reader, path)) = source else {
            return log.info(format_args!(
                "no host has a checkpoint in {:?}, so none is loaded; if there should be one, \
                 check the path and its mount",
                self.key()
            ));
        };
        for flaw in flaws {
            log.warn(format_args!(
                "another host's checkpoint is loaded in place of that on {flaw}"
            ));
        }
        let reader = context.label(context.global(*reader));
        log.info(format_args!("loaded the checkpoint {path:?} from {reader}"));
    }

    /// Returns the new checkpoint's number. `last` is that of the one that this job last loaded or
    /// saved in the directory, perhaps on another host's disk, or 0.
    fn write_after(
        &self,
        ranks: &ProcessSet,
        last: u64,
        state: &(impl State + ?Sized),
    ) -> Result<u64> {
        let directory = &self.directory;
        draft::create_directory(directory).map_err(|cause| unwritable(directory, &cause))?;
        let mut listing = Listing::of(directory)?;
        let origin = next_origin(ranks, &listing, last);
        let mut number = self.next_number(&listing, &origin, last)?;

        draft::remove_abandoned(directory);
        let mut snapshot = Snapshot::default();
        snapshot.refill(state)?;
        // A call that failed on the GPU after it had returned has left wrong numbers in the state.
        ranks.synchronize_device()?;
        let failed = |number, cause| unwritable(&path_of(directory, number), &cause);
        let written = snapshot.draft(directory, Some(origin.clone()));
        let (mut draft, mut taken) = (Some(written.map_err(|cause| failed(number, cause))?), 0);

        // Another job may have saved meanwhile. Of two that race, one gets the name.
        while let Some(unnamed) = draft {
            listing = Listing::of(directory)?;
            number = self.next_number(&listing, &origin, last)?;
            if number <= taken {
                return Err(self.in_use(&path_of(directory, taken)));
            }
            let published = unnamed.publish(&path_of(directory, number));
            (draft, taken) = (published.map_err(|cause| failed(number, cause))?, number);
        }
        let own = listing.found.iter().rev().filter(|found| is_own(found, &origin));
        own.skip(KEPT - 1).for_each(|found| _ = fs::remove_file(directory.join(&found.name)));
        Ok(number)
    }

    /// Fails unless a checkpoint from `origin` may follow those of `listing`.
    fn next_number(&self, listing: &Listing, origin: &Origin, last: u64) -> Result<u64> {
        if let Some((_, flaw)) = listing.unreadable.as_ref().filter(|(number, _)| *number > last) {
            return Err(flaw.clone().during("cannot tell whose checkpoints the directory holds"));
        }
        let Some(other) = listing.found.last().filter(|newest| !is_own(newest, origin)) else {
            return Ok(listing.highest_number().max(last).saturating_add(1));
        };
        let path = self.directory.join(&other.name);
        if last > 0 && other.origin.history.overlaps(&origin.history) {
            return Err(self.in_use(&path));
        }
        Err(refusal(format!(
            "cannot save in {:?}: it holds {path:?}, of a run that this job did not resume; give \
             each run its own directory, call Checkpoints::load first to continue that run, or \
             move its files away",
            self.directory
        )))
    }

    fn in_use(&self, path: &Path) -> Error {
        refusal(format!(
            "cannot save in {:?}: another job has written {path:?}, which this one did not load; \
             stop one of the two, or give each its own directory",
            self.directory
        ))
    }

    fn key(&self) -> String {
        let path = path::absolute(&self.directory).unwrap_or_else(|_| self.directory.clone());
        PathBuf::from_iter(&path).to_string_lossy().into()
    }
}

/// Counts a save, which goes on from the newest of `listing` if that is of this run.
fn next_origin(ranks: &ProcessSet, listing: &Listing, last: u64) -> Origin {
    let known = JobHistory::of(ranks);
    let JobHistory { job, history: ref mut own, .. } = *known.lock();
    let mut origin = Origin { job, first_job: job, history: own.clone() };
    // A run's other directory, such as that of its best model, may be ahead of the one it loaded.
    let is_of_this_run = |newest: &&ListedCheckpoint| {
        is_own(newest, &origin) || last == 0 && own.0.contains_key(&newest.origin.first_job)
    };
    if let Some(newest) = listing.found.last().filter(is_of_this_run) {
        origin.first_job = newest.origin.first_job;
        origin.history.merge(&newest.origin.history);
    }
    let saves = origin.history.0.entry(job).or_default();
    *saves = saves.saturating_add(1);
    own.0.insert(job, *saves);
    origin
}

fn is_own(found: &ListedCheckpoint, origin: &Origin) -> bool {
    found.origin.job == origin.job || origin.history.includes(&found.origin)
}

/// Gives the `snapshot` of rank `reader` to the `state` of every rank, or of none.
fn restore(
    ranks: &ProcessSet,
    state: &mut (impl State + ?Sized),
    mut snapshot: Snapshot,
    reader: usize,
    path: &str,
) -> Result<()> {
    snapshot.broadcast(ranks, reader)?;
    let misfit = |error: Error| {
        failure(ranks, &error.during(format_args!("the checkpoint {path:?} does not fit")))
    };
    restore_or_undo(state, &snapshot, |own| {
        ranks.allgather_values(&own.map_err(misfit))?.into_iter().collect()
    })
}

/// Rank `actor` does `work`, and all get its outcome. The outer error is the world's.
fn on_behalf_of_all<T>(
    ranks: &ProcessSet,
    actor: usize,
    work: impl FnOnce() -> Result<T>,
) -> Result<Result<T>>
where
    T: Default + serde::Serialize + serde::de::DeserializeOwned,
{
    let mut outcome = if ranks.rank() == actor { work() } else { Ok(T::default()) }
        .map_err(|error| failure(ranks, &error));
    ranks.broadcast_value(&mut outcome, actor)?;
    Ok(outcome)
}

/// `error`, as this rank's.
fn failure(ranks: &ProcessSet, error: &Error) -> Error {
    let context = ranks.context();
    let error = Error::new(ErrorKind::Checkpoint, error).during(context.own_label());
    error.blaming(context.global(context.rank))
}
