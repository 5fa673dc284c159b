//! The protocols that ranks speak among themselves, as state machines.
//!
//! There are no sockets, threads or clocks here: `handle_*` takes input and `poll_*` gives output,
//! so a test can run a whole job in one thread, in any order it likes.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![forbid(unsafe_code)]

mod coordinator;
mod fusion;
mod liveness;
mod request;
pub mod tree;

pub use coordinator::{Coordinator, Decision, Direction, Message, Ready};
pub use liveness::{Departure, Liveness, News, Notice};
pub use request::{Claim, Name, Request, describe_disagreement};
