//! libibverbs behind safe types. Each object keeps alive those that it was made from.

mod device;
mod events;
mod library;
mod pages;
mod queue_pair;
mod sys;

pub use device::{Access, Device, Region};
pub use library::fork_copies_pinned_pages;
pub use pages::Pages;
pub use queue_pair::{Completion, QueuePair, Source, Write};
