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

mod launcher;
mod member;

pub use member::{Member, NewestCommit};
