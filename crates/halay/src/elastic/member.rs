//! One process's way through the groups of a job.

use std::error::Error as StdError;
use std::{convert, fmt, iter, mem};

use halay_bootstrap::Agent;
use halay_core::launcher_connection::RankMessage;
use halay_core::{Error, ErrorKind, Op, Result};

use super::launcher::Launcher;
use crate::call::invalid;
use crate::checkpoint::{self, Checkpoints, Snapshot, State};
use crate::{Builder, World};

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
    /// Whether a commit has failed, and taken the one before with it.
    has_lost_commit: bool,
    is_synced: bool,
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
        let (checkpoints, commit, commits, has_lost_commit, is_synced) = Default::default();
        Ok(Member {
            world,
            builder,
            launcher,
            checkpoints,
            commit,
            commits,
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
    ///
    /// The error need not be `Send`, so `anyhow` takes it by `.map_err(|error| anyhow!("{error}"))`.
    pub fn run<S: State + ?Sized, T>(
        &mut self,
        state: &mut S,
        mut work: impl FnMut(&mut Member, &mut S) -> Result<T, Box<dyn StdError>>,
    ) -> Result<T, Box<dyn StdError>> {
        loop {
            let attempt = self.sync(state).map_err(Into::into).and_then(|()| work(self, state));
            let error = match attempt.and_then(|result| Ok(self.finish().map(|()| result)?)) {
                Err(error) if self.is_elastic() => error,
                outcome => return outcome,
            };
            let mut sources = iter::successors(Some(&*error), |&error| error.source());
            let cause = sources.find_map(|source| source.downcast_ref::<Error>()).cloned();
            let cause = cause.filter(|cause| cause.kind() != ErrorKind::Other);
            match cause.or_else(|| self.world.streams.ordered.context.check_open().err()) {
                Some(cause) => self.regroup(state, cause)?,
                None => return Err(error),
            }
        }
    }

    /// Gives every rank the highest commit that any holds. If none holds one, that is the newest
    /// checkpoint, or else rank 0's `state`. It is an ordered call, and the first in each group.
    ///
    /// It applies wholly or not at all: after an error, `state` is as it was, and this rank holds
    /// either its former commit or the whole new one.
    pub fn sync(&mut self, state: &mut (impl State + ?Sized)) -> Result<()> {
        let held = self.world.allgather_values(&(self.commits, self.has_lost_commit))?;
        let highest = held.iter().map(|&(commits, _)| commits).max().unwrap_or(0);
        let source = held.iter().position(|&(commits, _)| commits == highest).unwrap_or(0);
        if highest == 0 && held.iter().any(|&(_, has_lost_commit)| has_lost_commit) {
            let message = "no rank has a commit to go back to, since the last one failed; restart \
                           the job from a checkpoint";
            return Err(Error::new(ErrorKind::Checkpoint, message));
        }
        // First, so that whoever gets the state can also go on with the run's checkpoints.
        checkpoint::share(&self.world)?;
        let is_loaded = match &self.checkpoints {
            Some(checkpoints) if highest == 0 => checkpoints.load(&self.world, state)?,
            _ => false,
        };
        if is_loaded || highest == 0 && self.world.rank() == source {
            self.commit.refill(state)?;
        }
        if !is_loaded {
            self.commit.broadcast(&self.world, source)?;
        }
        (self.commits, self.has_lost_commit) = (highest.max(1), false);
        if !is_loaded {
            self.restore(state)?;
        }
        self.is_synced = true;
        self.launcher.iter().for_each(|launcher| launcher.send(&RankMessage::Synced));
        Ok(())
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
    /// cure. A mismatch, a stall, a NaN or a bad checkpoint then ends the whole job.
    pub fn regroup(&mut self, state: &(impl State + ?Sized), cause: Error) -> Result<()> {
        use ErrorKind::*;
        let is_planned = cause.kind() == HostsUpdated;
        if is_planned {
            self.keep(state)?;
        }
        let Some(launcher) = &self.launcher else { return Err(cause) };
        match cause.kind() {
            HostsUpdated | PeerLost | PeerLeft => {}
            System | Device if cause.rank().is_some_and(|rank| rank != self.world.rank()) => {}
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
        let next = entered.map_err(|error| if is_planned { error } else { error.during(cause) })?;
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

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member")
            .field("world", &self.world)
            .field("commits", &self.commits)
            .finish()
    }
}
