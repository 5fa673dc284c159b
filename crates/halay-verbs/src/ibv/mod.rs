//! libibverbs behind safe types. Each object keeps alive those that it was made from.

mod device;
mod library;
mod pages;
mod queue_pair;
mod sys;

pub use device::{Access, Device, Region};
pub use pages::Pages;
pub use queue_pair::{Completion, QueuePair, Source, Write};
