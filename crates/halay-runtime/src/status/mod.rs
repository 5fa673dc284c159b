//! What ranks are doing, for `halay status` and for the files that they leave when a job fails.

mod journal;
mod overview;
mod postmortem;
mod record;
mod registry;

pub(crate) use journal::Journal;
pub use overview::{Overview, RankStatus, State, Wait};
pub(crate) use postmortem::Postmortem;
pub use record::{Operation, Record, Stream};
pub(crate) use registry::{CallQueue, JOIN, PENDING_KEPT, RECENT_KEPT, Registry, seconds};
