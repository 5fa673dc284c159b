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
//!
//! # The file
//!
//! A checkpoint is a safetensors file. Each tensor is flat, since [`Snapshot::put`] takes no shape,
//! and a value is a `U8` tensor that holds CBOR. The header takes at most 100 MB, and no entry can
//! be named `__metadata__`. The metadata has one key, `halay`, whose text is a JSON object:
//!
//! | Field | Holds |
//! |---|---|
//! | `version` | 2. A later release reads every earlier version. Version 1 is not safetensors. |
//! | `values` | The names of the entries that hold CBOR. |
//! | `origin` | The job that wrote the file, and its history. So two runs never write the same header. |
//! | `data_crc32` | The CRC-32 of all that follows the header, as zlib computes it. |
//! | `header_crc32` | A checksum of the other fields, and of the tensors' names, types and places. |

mod directory;
mod draft;
mod file;
mod history;
mod listing;
mod snapshot;
mod version1;

pub use directory::Checkpoints;
#[doc(hidden)]
pub use file::fuzz;
pub(crate) use history::{carry_over, share};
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
    ///
    /// It may fail halfway. Halay calls `save` first, and restores that copy after an error.
    fn restore(&mut self, from: &Snapshot) -> Result<()>;
}

/// Restores `state`, and puts it back as it was if `settle` makes an error of the outcome.
pub(crate) fn restore_or_undo(
    state: &mut (impl State + ?Sized),
    from: &Snapshot,
    settle: impl FnOnce(Result<()>) -> Result<()>,
) -> Result<()> {
    let mut before = Snapshot::default();
    // A state that is yet to be filled may be unable to save itself, which is no reason to fail.
    let saved = state.save(&mut before);
    let Err(error) = settle(state.restore(from)) else { return Ok(()) };
    Err(match saved.and_then(|()| state.restore(&before)) {
        Ok(()) => error,
        Err(cause) => error.during(format_args!(
            "the state is now undefined, since it could not be put back ({cause}) after this"
        )),
    })
}
