//! One process's way through the groups of a job.

use std::error::Error as StdError;
use std::{fmt, iter};

use halay_bootstrap::Agent;
use halay_core::hotline::Plea;
use halay_core::{Error, ErrorKind, Op, Result};

use super::launcher::Launcher;
use crate::call::invalid;
use crate::checkpoint::{Checkpoints, Snapshot, State};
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
        let (commit, checkpoints) = Default::default();
        Ok(Member { world, builder, launcher, checkpoints, commit, commits: 0, is_synced: false })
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
            match cause.or_else(|| self.world.streams.ordered.context.check_open().err()) {
                Some(cause) => self.regroup(state, cause)?,
                None => return Err(error),
            }
        }
    }

    /// Gives every rank the highest commit that any holds. If none holds one, that is the newest
    /// checkpoint, or else rank 0's `state`. It is an ordered call, and the first in each group.
    pub fn sync(&mut self, state: &mut (impl State + ?Sized)) -> Result<()> {
        let mut held = vec![0; self.world.size()];
        self.world.allgather_into(&self.commits, &mut held)?;
        let highest = held.iter().copied().max().unwrap_or(0);
        let source = held.iter().position(|&commits| commits == highest).unwrap_or(0);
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
        self.commits = highest.max(1);
        self.restore(state)?;
        self.is_synced = true;
        self.launcher.iter().for_each(|launcher| launcher.send(&Plea::Synced));
        Ok(())
    }

    /// Keeps a copy of `state` to go back to, and then [checks the hosts](Self::check_hosts). All
    /// ranks call it at the same step.
    pub fn commit(&mut self, state: &(impl State + ?Sized)) -> Result<()> {
        self.keep(state)?;
        self.check_hosts()
    }

    /// Fails on all ranks with [`HostsUpdated`](ErrorKind::HostsUpdated) if hosts have come or
    /// gone. It is an ordered call, in an elastic job. The state must be fit to commit.
    pub fn check_hosts(&self) -> Result<()> {
        let Some(launcher) = &self.launcher else { return Ok(()) };
        let mut must_regroup = u8::from(launcher.must_regroup());
        self.world.allreduce(&mut must_regroup, Op::Max)?;
        match must_regroup {
            0 => Ok(()),
            _ => Err(Error::new(
                ErrorKind::HostsUpdated,
                "the job's hosts have changed; pass this error to Member::run or Member::regroup",
            )),
        }
    }

    /// Rolls `state` back to this rank's last commit.
    pub fn restore(&self, state: &mut (impl State + ?Sized)) -> Result<()> {
        match self.commits {
            0 => Err(invalid("there is no commit to restore; call sync first")),
            _ => state.restore(&self.commit),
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
        self.world =
            entered.map_err(|error| if is_planned { error } else { error.during(cause) })?;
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
        let number = std::mem::take(&mut self.commits) + 1;
        self.is_synced = false;
        self.commit.refill(state)?;
        (self.commits, self.is_synced) = (number, true);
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
