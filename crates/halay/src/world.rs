//! The public face of a rank.

use std::fmt;
use std::ops::Deref;
use std::path::Path;

use halay_bootstrap::Topology;
use halay_core::Result;

use crate::ProcessSet;

/// All the ranks of a job, as one of them sees it. It has every call of a [`ProcessSet`].
///
/// Clones are cheap and share one rank. Dropping the last one, and the last of its sets and pending
/// calls, [shuts it down](Self::shutdown). In a forked child every call fails, and dropping does
/// nothing.
///
/// ```
/// halay::testing::run(2, |world| {
///     assert_eq!((world.local_rank(), world.local_size()), (world.rank(), 2));
///     assert_eq!(world.host_of(1), Some(0));
///     assert_eq!(world.host_name(1), world.host_name(0));
/// });
/// ```
#[derive(Clone)]
pub struct World(pub(crate) ProcessSet);

impl World {
    /// This rank's place among those on its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.topology().local_rank()
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.topology().local_size()
    }

    /// The lowest rank on the host of `rank`, if there is such a rank.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        self.topology().hosts().get(rank).copied()
    }

    /// The name of the host of `rank`. Containers on different hosts can share a name.
    pub fn host_name(&self, rank: usize) -> Option<&str> {
        self.topology().host_name(rank)
    }

    /// Makes a set of `ranks`, in any order, and returns once all of them have. Another rank gets
    /// `None` at once, and need not call this at all. [`ProcessSet`] has an example.
    ///
    /// A set lasts until it is [removed](ProcessSet::remove). A rank may be in 1,024 at a time.
    ///
    /// Members may call this at any time and from any thread. Each set has its own links and its
    /// own background thread, and holds two descriptors, plus one for each link. A rank that shuts
    /// down ends only the sets that it was in. Any other failure ends the job.
    pub fn process_set(
        &self,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Result<Option<ProcessSet>> {
        let mut ranks: Vec<_> = ranks.into_iter().take(self.size() + 1).collect();
        ranks.sort_unstable();
        Ok(self.0.0.subset(&ranks)?.map(ProcessSet))
    }

    /// Starts a Chrome trace of all ranks, as `HALAY_TIMELINE` does.
    ///
    /// Rank 0 must call it, and writes the file. Another rank joins in within a moment, or at once
    /// if it calls this too.
    ///
    /// ```
    /// let folder = tempfile::tempdir().unwrap();
    /// let path = folder.path().join("trace.json");
    /// halay::testing::run(2, |world| {
    ///     world.start_timeline(&path).unwrap();
    ///     world.submit("fc1.bias").allreduce(1.0f32, halay::Op::Sum).unwrap().wait().unwrap();
    ///     world.stop_timeline().unwrap();
    /// });
    /// assert!(std::fs::read_to_string(path).unwrap().contains("fc1.bias"));
    /// ```
    pub fn start_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        self.job().start_timeline(path.as_ref())
    }

    /// Stops recording. On rank 0, it stops all ranks and returns when the file is complete.
    /// Shutting down does the same.
    pub fn stop_timeline(&self) -> Result<()> {
        self.job().stop_timeline()
    }

    /// Fails the job on every rank, with an error that names this one and gives the first 1,000
    /// characters of `cause`. An elastic job goes on without this rank once it exits.
    ///
    /// ```
    /// halay::testing::run(2, |world| match world.rank() {
    ///     0 => assert!(world.barrier().unwrap_err().to_string().contains("no such shard")),
    ///     _ => world.abort("no such shard"),
    /// });
    /// ```
    pub fn abort(&self, cause: impl fmt::Display) {
        if self.job().check_process().is_ok() {
            let error = self.0.0.fail_job(&format!("gave up: {:.1000}", cause.to_string()));
            // Now and not at shutdown, so that the program's own account of the cause comes last.
            self.job().diagnostics.write_postmortem(&error);
        }
    }

    /// Leaves the job, for all clones and sets. It does not wait for other ranks to do so.
    ///
    /// Pending calls finish if they keep moving, and otherwise fail within a fraction of a second.
    /// Other ranks can finish every call that this one did; their later calls fail.
    ///
    /// ```
    /// let world = halay::init()?;
    /// world.shutdown();
    /// assert_eq!(world.barrier().unwrap_err().kind(), halay::ErrorKind::ShutDown);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn shutdown(&self) {
        self.0.0.shut_down();
    }

    fn topology(&self) -> &Topology {
        self.job().session.topology()
    }
}

impl Deref for World {
    type Target = ProcessSet;

    #[inline]
    fn deref(&self) -> &ProcessSet {
        &self.0
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
