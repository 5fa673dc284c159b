//! Training that goes on when ranks are lost, and takes in new ones.
//!
//! Under `halay run --min-np`, each process is a [`Member`] of one group after another. It commits
//! its [`State`](crate::checkpoint::State) now and then. When a rank is lost, the others form a new
//! group and go on from the last commit. Under any other launch, the same program is a job of fixed
//! size.
//!
//! ```
//! use halay::Op;
//! use halay::checkpoint::{Snapshot, State};
//! use halay::elastic::Member;
//! use halay::training::Sampler;
//!
//! struct Training {
//!     sampler: Sampler,
//!     sum: u64,
//! }
//!
//! impl State for Training {
//!     fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
//!         self.sampler.save(to)?;
//!         to.put_value("sum", &self.sum)
//!     }
//!
//!     fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
//!         self.sum = from.value("sum")?;
//!         self.sampler.restore(from)
//!     }
//! }
//!
//! let mut training = Training { sampler: Sampler::shuffled(100, 7), sum: 0 };
//! Member::join(halay::Builder::new())?.run(&mut training, |member, training| {
//!     while let Some(batch) = training.sampler.next_batch(member.world(), 32) {
//!         let mut sum = batch.indices.iter().sum::<usize>() as u64;
//!         member.world().allreduce(&mut sum, Op::Sum)?;
//!         training.sum += sum;
//!         member.commit(training)?;
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(training.sum, 4950);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Groups
//!
//! A *worker* is one process, and keeps its number and its `HALAY_LOCAL_RANK` for life. A *group*
//! is the workers that train together for a while, and gives each a rank. The launcher alone
//! decides who is in a group. Each group meets under a secret of its own, so nothing from an
//! earlier one gets in.
//!
//! - Hosts keep their order, new ones go last, and a replacement takes the slot that fell free.
//!   [`World::local_rank`](crate::World::local_rank) can change when a worker of the host is lost.
//! - New workers start while the others train, and are taken in at the first commit after their
//!   [`Member::join`]. One that never joins only keeps its slot.
//! - When a host is no longer offered and no other holds the state, one of its workers stays until
//!   it has handed the state over.
//! - When hosts cannot reach each other and are blamed equally, the newer one is put out.
//! - When a rank is lost after others have finished, all go back to the last commit, so that the
//!   last steps and the final save happen.
//! - At `--reset-limit`, the job takes in no more hosts.
//! - The first group writes the file of `HALAY_TIMELINE`. Each later one adds its number to that
//!   name, as in `trace.json.2`.
//!
//! [`Member::commit`] is Horovod's `commit`, [`Member::check_hosts`] is its `check_host_updates`,
//! and an error of kind `HostsUpdated` is its `HostsUpdatedInterrupt`.
//!
//! # How a job ends
//!
//! Once [`Member::run`] has returned on all ranks, or a member has exited with 0, the status of
//! `halay run` is that of the first member to fail afterwards, or 0. If no worker that holds the
//! state is left, it is that of the first one lost. After `--elastic-timeout`, `--reset-limit` or
//! an error that a new group cannot cure, it is 1. `--max-restarts` applies on top of this.
//!
//! If the launch host is lost, each other host kills its workers once its login breaks or has been
//! silent for twice `HALAY_PEER_TIMEOUT`. A worker that hears nothing from the launcher never forms
//! a new group. Logging out of the launch host does no harm under `nohup`.

mod launcher;
mod member;

pub use member::{Member, NewestCommit};
