//! Checkpoints, stop requests and groups, with no launcher.

mod checkpoints;
mod groups;
mod stops;
mod stored;
