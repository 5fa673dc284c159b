//! The protocols that ranks speak among themselves, as state machines.
//!
//! There are no sockets, threads or clocks here: `handle_*` takes input and `poll_*` gives output,
//! so a test can run a whole job in one thread, in any order it likes.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![forbid(unsafe_code)]

pub mod blame;
mod cache;
pub mod census;
mod coordinator;
mod fusion;
mod heartbeats;
mod liveness;
mod message;
mod name_table;
mod news;
mod objection;
mod position;
pub mod progress;
mod request;
#[cfg(test)]
mod simulator;
mod tally;
pub mod tree;

pub use coordinator::{Coordinator, ProtocolViolation};
pub use heartbeats::Heartbeats;
pub use liveness::{Change, Liveness};
pub use message::{Arrival, Decision, Direction, Message};
pub use name_table::NameTable;
pub use news::{Departure, Exit, News, Notice};
pub use objection::{describe_disagreement, explain_refusal};
pub use position::{Position, check_positions};
pub use request::{Claim, Entry, Kind, Name, NotFinite, Operation, Request, Shapes};
