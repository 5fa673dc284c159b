//! Named calls.
//!
//! A [`Submission`] hands a tensor to the [`Engine`] and gets a ticket, which a [`Pending`] holds
//! along with the buffer. Whichever thread has the engine's driver negotiates over the wire, runs
//! the batches, and finishes the tickets.

mod background;
mod batch;
mod driver;
mod engine;
mod failed;
mod join;
mod names;
mod pending;
mod scope;
mod stall;
mod submission;
mod ticket;
mod tree_links;

pub(crate) use engine::Engine;
pub use failed::Failed;
pub use pending::Pending;
pub use scope::Scope;
pub use submission::Submission;
pub(crate) use ticket::Ticket;
