//! Connections between hosts, and the framing and heartbeat of every stream of messages.
//!
//! A [`Connection`] is an encrypted byte stream between two processes that outlives its sockets.
//! Its logic is a state machine with no sockets or clock. Whoever holds its [`Driver`] dials a new
//! socket when the old one fails.
//!
//! The control tree, TCP links and their lanes, RDMA's set-up and the parameter server all use
//! these connections between hosts. A connection has no timeout of its own: heartbeats and the
//! progress clock decide when a peer is lost.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![forbid(unsafe_code)]

mod cipher;
mod connection;
mod driver;
pub mod frame;
#[doc(hidden)]
pub mod fuzzing;
pub mod messages;
pub mod noise;
mod shared;
mod state;

pub use cipher::Keys;
pub use connection::{Connection, Lifeline};
pub use driver::{Driver, Event, Monitor};
pub use state::Cause;
