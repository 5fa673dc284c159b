//! Saving a training run, and resuming it on any number of ranks.
//!
//! A program lists what must survive by implementing [`State`]. The same state serves an
//! [`elastic`](crate::elastic) job.
//!
//! ```
//! use halay::checkpoint::{Checkpoints, Snapshot, State};
//!
//! struct Training {
//!     weights: Vec<f32>,
//!     step: u64,
//! }
//!
//! impl State for Training {
//!     fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
//!         to.put("weights", &self.weights)?;
//!         to.put_value("step", &self.step)
//!     }
//!
//!     fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
//!         self.step = from.value("step")?;
//!         from.copy_to("weights", &mut self.weights)
//!     }
//! }
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let (world, checkpoints) = (halay::init()?, Checkpoints::new(folder.path()));
//! let mut training = Training { weights: vec![0.0; 1000], step: 0 };
//! checkpoints.load(&world, &mut training)?;
//! while training.step < 300 {
//!     training.step += 1;
//!     if training.step % 100 == 0 {
//!         checkpoints.save(&world, &training)?;
//!     }
//! }
//! # Ok::<(), halay::Error>(())
//! ```

mod directory;
mod file;
mod snapshot;

pub use directory::Checkpoints;
#[doc(hidden)]
pub use file::fuzz;
pub use snapshot::Snapshot;
pub(crate) use snapshot::unlike;

use crate::Result;

/// All that a run needs in order to go on: weights, the optimizer's moments, the
/// [`Sampler`](crate::training::Sampler), the step.
///
/// It must be the same on every rank, since one rank's copy stands for all.
pub trait State {
    /// Puts each part in `to`, which is empty.
    fn save(&self, to: &mut Snapshot) -> Result<()>;

    /// Takes each part from what [`save`](Self::save) made, here or in another process.
    fn restore(&mut self, from: &Snapshot) -> Result<()>;
}
