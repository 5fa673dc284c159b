//! One process's way through the groups of a job.

use std::error::Error as StdError;
use std::{convert, fmt, iter, mem};

use halay_bootstrap::Agent;
use halay_core::launcher_connection::RankMessage;
use halay_core::{Error, ErrorKind, Op, Result};

use super::launcher::Launcher;
use crate::checkpoint::{self, Checkpoints, Snapshot, State};
use crate::{Builder, World};
use halay_runtime::call::invalid;

/// A process that keeps a job's state through failures and changes of size. The [module](super)
/// has an example.
///
/// [`run`](Self::run) is this loop, which a binding can drive by itself:
///
/// ```
/// # use halay::{checkpoint::Snapshot, elastic::Member};
/// # let (mut member, mut state) = (Member::join(halay::Builder::new())?, Snapshot::default());
/// # let train = |member: &mut Member, state: &mut Snapshot| member.commit(state);
/// while let Err(cause) = member
///     .sync(&mut state)
///     .and_then(|()| train(&mut member, &mut state))
///     .and_then(|()| member.finish())
/// {
///     member.regroup(&state, cause)?;
/// }
/// # Ok::<(), halay::Error>(())
/// ```
pub struct Member {
    world: World,
    builder: Builder,
    /// `None` in a job of fixed size, and once it is finished.
    launcher: Option<Launcher>,
    checkpoints: Option<Checkpoints>,
    commit: Snapshot,
    /// The number of that commit in the job's life, from 1. 0 if there is none.
    commits: u64,
    /// The greatest of those numbers at the last sync.
    newest: u64,
    /// Whether a commit has failed, and taken the one before with it.
    has_lost_commit: bool,
    is_synced: bool,
}

/// What [`Member::begin_sync`] finds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NewestCommit {
    /// The lowest rank that holds it, or 0 if there is none.
    pub source: usize,
    /// Whether any rank has committed.
    pub exists: bool,
    /// Whether this rank holds it already.
    pub is_held: bool,
}

impl Member {
    /// Joins the job, and returns once this process is in a group. A running job waits from then
    /// until [`run`](Self::run) or [`sync`](Self::sync), so load data first, and make no call
    /// between.
    pub fn join(builder: Builder) -> Result<Self> {
        let (settings, environment) = builder.read_settings()?;
        let agent = Agent::of_worker(&environment).filter(|_| !builder.gives_place());
        let launcher = agent.map(|agent| Launcher::call(&agent, &settings)).transpose()?;
        let world = match &launcher {
            None => builder.clone().init()?,
            Some(launcher) => {
                launcher.apply(None);
                launcher.enter(&builder, false)?
            }
        };
        let (checkpoints, commit, commits, newest, has_lost_commit, is_synced) = Default::default();
        Ok(Member {
            world,
            builder,
            launcher,
            checkpoints,
            commit,
            commits,
            newest,
            has_lost_commit,
            is_synced,
        })
    }

    /// Has a job that starts afresh take its state from the newest of `checkpoints`, if there is
    /// one. All members must do so, or none.
    #[must_use]
    pub fn resuming_from(self, checkpoints: impl Into<Option<Checkpoints>>) -> Self {
        Member { checkpoints: checkpoints.into(), ..self }
    }

    /// The present group. It is shut down when the next forms, with its clones and process sets.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// Whether the job can lose and gain ranks.
    pub fn is_elastic(&self) -> bool {
        self.launcher.is_some()
    }

    /// Calls `work` in each new group, with `state` as it was last committed, until it has
    /// succeeded on all ranks of one.
    ///
    /// An error of `work` counts as the Halay error among its sources, or else as the world's
    /// failure. Any other ends this process's part, and the job goes on without it.
    /// It comes back as an error of the kind [`Other`](ErrorKind::Other), with the same text.
    pub fn run<S: State + ?Sized, T>(
        &mut self,
        state: &mut S,
        mut work: impl FnMut(&mut Member, &mut S) -> Result<T, Box<dyn StdError>>,
    ) -> Result<T> {
        loop {
            let attempt = self.sync(state).map_err(Into::into).and_then(|()| work(self, state));
            let error = match attempt.and_then(|result| Ok(self.finish().map(|()| result)?)) {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            let sources = || iter::successors(Some(&*error), |&error| error.source());
            let cause = sources().find_map(|source| source.downcast_ref::<Error>()).cloned();
            let cause = cause.filter(|cause| cause.kind() != ErrorKind::Other);
            match cause.clone().or_else(|| self.world.context().check_open().err()) {
                Some(cause) if self.is_elastic() => self.regroup(state, cause)?,
                _ => return Err(flatten(sources(), cause)),
            }
        }
    }

    /// Gives every rank the highest commit that any holds. If none holds one, that is the newest
    /// checkpoint, or else rank 0's `state`. It is an ordered call, and the first in each group.
    ///
    /// It applies wholly or not at all: after an error, `state` is as it was, and this rank holds
    /// either its former commit or the whole new one.
    pub fn sync(&mut self, state: &mut (impl State + ?Sized)) -> Result<()> {
        let world = self.world.clone();
        let _label = world.as_ref().label_calls("sync");
        let NewestCommit { source, exists, .. } = self.begin_sync()?;
        // First, so that whoever gets the state can also go on with the run's checkpoints.
        checkpoint::share(&self.world)?;
        let is_loaded = match &self.checkpoints {
            Some(checkpoints) if !exists => checkpoints.load(&self.world, state)?,
            _ => false,
        };
        if is_loaded || !exists && self.world.rank() == source {
            self.commit.refill(state)?;
        }
        if !is_loaded {
            self.commit.broadcast(&self.world, source)?;
        }
        (self.commits, self.has_lost_commit) = (self.newest.max(1), false);
        if !is_loaded {
            self.restore(state)?;
        }
        self.end_sync();
        Ok(())
    }

    /// Finds whose commit all ranks are to take. It is the first half of [`sync`](Self::sync), for a
    /// program that keeps and spreads its commits itself, and then calls
    /// [`end_sync`](Self::end_sync). It is an ordered call.
    pub fn begin_sync(&mut self) -> Result<NewestCommit> {
        let _label = self.world.as_ref().label_calls("sync");
        self.is_synced = false;
        let held = self.world.allgather_values(&(self.commits, self.has_lost_commit))?;
        self.newest = held.iter().map(|&(commits, _)| commits).max().unwrap_or(0);
        if let (0, Some(loser)) = (self.newest, held.iter().position(|&(_, has_lost)| has_lost)) {
            return Err(Error::new(
                ErrorKind::Checkpoint,
                format!(
                    "the state is lost: no rank has a commit to go back to, since rank {loser}'s was \
                 spoilt while it was being replaced; restart the job from a checkpoint"
                ),
            ));
        }
        let source = held.iter().position(|&(commits, _)| commits == self.newest).unwrap_or(0);
        Ok(NewestCommit {
            source,
            exists: self.newest > 0,
            is_held: self.commits == self.newest.max(1),
        })
    }

    /// Says that this rank now holds the commit that [`begin_sync`](Self::begin_sync) found.
    pub fn end_sync(&mut self) {
        (self.commits, self.has_lost_commit, self.is_synced) = (self.newest.max(1), false, true);
        self.launcher.iter().for_each(|launcher| launcher.send(&RankMessage::Synced));
    }

    /// Counts a commit that the program has kept itself. It counts only once the group is synced.
    pub fn note_commit(&mut self) {
        self.commits += u64::from(self.is_synced);
    }

    /// Says that a commit which the program kept itself is no longer whole.
    pub fn note_lost_commit(&mut self) {
        self.has_lost_commit |= mem::take(&mut self.commits) > 0;
    }

    /// Keeps a copy of `state` to go back to, and then [checks the hosts](Self::check_hosts). All
    /// ranks call it at the same step.
    pub fn commit(&mut self, state: &(impl State + ?Sized)) -> Result<()> {
        // A call that fails on the GPU after it has returned must not cost the last commit.
        self.world.synchronize_device()?;
        self.keep(state)?;
        self.check_hosts()
    }

    /// Fails on all ranks with [`HostsUpdated`](ErrorKind::HostsUpdated) if hosts have come or
    /// gone. It is an ordered call, in an elastic job. The state must be fit to commit.
    pub fn check_hosts(&self) -> Result<()> {
        let Some(launcher) = &self.launcher else { return Ok(()) };
        let _label = self.world.as_ref().label_calls("commit or check_hosts");
        let mut must_regroup = u8::from(launcher.must_regroup());
        self.world.allreduce(&mut must_regroup, Op::Max)?;
        if must_regroup == 0 {
            return Ok(());
        }
        // The state is about to be committed.
        self.world.synchronize_device()?;
        Err(Error::new(
            ErrorKind::HostsUpdated,
            "the job's hosts have changed; pass this error to Member::run or Member::regroup",
        ))
    }

    /// Rolls `state` back to this rank's last commit. After an error, it is as it was.
    pub fn restore(&self, state: &mut (impl State + ?Sized)) -> Result<()> {
        match self.commits {
            0 => Err(invalid("there is no commit to restore; call sync first")),
            _ => checkpoint::restore_or_undo(state, &self.commit, convert::identity),
        }
    }

    /// Leaves the group that `cause` has ended, and returns in the next. If the cause is new hosts,
    /// `state` is committed first.
    ///
    /// It returns `cause` itself in a job of fixed size, and for an error that a new group cannot
    /// cure. A mismatch, a NaN or a bad checkpoint then ends the whole job. After a stall, the
    /// workers that were in no call are put out, and if there are none the job ends.
    pub fn regroup(&mut self, state: &(impl State + ?Sized), cause: Error) -> Result<()> {
        if cause.kind() == ErrorKind::HostsUpdated {
            self.keep(state)?;
        }
        self.change_group(cause)
    }

    /// As [`regroup`](Self::regroup), for a program that keeps its commits itself.
    pub fn change_group(&mut self, cause: Error) -> Result<()> {
        use ErrorKind::*;
        let is_planned = cause.kind() == HostsUpdated;
        let Some(launcher) = &self.launcher else { return Err(cause) };
        match cause.kind() {
            HostsUpdated | PeerLost | PeerLeft => {}
            System | Device if cause.rank().is_some_and(|rank| rank != self.world.rank()) => {}
            Timeout if cause.rank().is_none() => {}
            Mismatch | Timeout | NotFinite | Checkpoint => {
                launcher.give_up(&cause);
                return Err(cause);
            }
            _ => return Err(cause),
        }
        // The launcher hears first, since leaving waits for a frozen rank that it will put out.
        launcher.apply(Some(&cause).filter(|_| !is_planned));
        self.world.shutdown();
        self.is_synced = false;
        let entered = launcher.enter(&self.builder, self.commits > 0);
        let next = entered.map_err(|error| match cause.kind() {
            HostsUpdated => error,
            Timeout => cause,
            _ => error.during(cause),
        })?;
        checkpoint::carry_over(&self.world, &next);
        self.world = next;
        Ok(())
    }

    /// Says that this rank's work is complete, and returns once every rank's is. The job then keeps
    /// its size. If a rank is lost first, it fails, and the work since the last commit is redone.
    pub fn finish(&mut self) -> Result<()> {
        self.launcher.iter().try_for_each(Launcher::finish)?;
        self.launcher = None;
        Ok(())
    }

    fn keep(&mut self, state: &(impl State + ?Sized)) -> Result<()> {
        if !self.is_synced {
            return Err(invalid("this group has no state to commit yet; call sync first"));
        }
        // The copy is made in place, so one that fails leaves no commit.
        let number = mem::take(&mut self.commits) + 1;
        (self.has_lost_commit, self.is_synced) = (true, false);
        self.commit.refill(state)?;
        // The copy has waited for the GPU calls of other process sets, and one may have failed.
        self.world.synchronize_device()?;
        (self.commits, self.has_lost_commit, self.is_synced) = (number, false, true);
        Ok(())
    }
}

/// One error with the text of all its `sources`, and the kind and rank of Halay's `cause` among them.
fn flatten<'a>(
    sources: impl Iterator<Item = &'a (dyn StdError + 'static)>,
    cause: Option<Error>,
) -> Error {
    let mut text = String::new();
    for part in sources.map(ToString::to_string) {
        if !text.contains(&part) {
            text = if text.is_empty() { part } else { format!("{text}: {part}") };
        }
    }
    match cause.as_ref().zip(cause.as_ref().and_then(|cause| text.strip_suffix(&cause.to_string())))
    {
        Some((cause, "")) => cause.clone(),
        Some((cause, context)) => cause.clone().during(context.trim_end_matches([':', ' '])),
        None => Error::new(cause.map_or(ErrorKind::Other, |cause| cause.kind()), text),
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member")
            .field("world", &self.world)
            .field("commits", &self.commits)
            .finish()
    }
}
