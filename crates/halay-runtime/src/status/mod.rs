//! What ranks are doing, for `halay status` and for the files that they leave when a job fails.

mod bottleneck;
mod call_clock;
mod journal;
mod overview;
mod postmortem;
mod record;
mod registry;

pub use bottleneck::SlowLink;
pub(crate) use call_clock::InCall;
pub(crate) use journal::Journal;
pub use journal::Label;
pub use overview::{Overview, RankStatus, State, Wait};
pub(crate) use postmortem::Postmortem;
pub use postmortem::{STACK_SOURCE, parse_file_name};
pub use record::{FailureDetails, Operation, Record, Stream, VERSION};
pub(crate) use registry::{CallQueue, JOIN, PENDING_KEPT, RECENT_KEPT, Registry, seconds};
