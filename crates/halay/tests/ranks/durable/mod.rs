//! Checkpoints, stop requests and groups, with no launcher.

mod checkpoints;
mod groups;
mod runs;
mod stops;
mod stored;
mod torn;
