//! A rank at work: untyped calls, the queues in which they wait, and the host's back end.
//!
//! The typed API, C and Python all describe a call as a [`Collective`](call::Collective) and its
//! [`Operand`](call::Operand)s, and give those to [`Set::run`] or to a [`Submission`].
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![allow(missing_docs, reason = "only what `halay` exports is read by users")]

pub mod backend;
pub mod call;
pub mod context;
mod counters;
pub mod device;
mod diagnostics;
mod engine;
mod failed;
pub mod host;
pub mod launcher_connection;
mod membership;
mod messages;
mod named;
mod ordered;
mod pending;
mod residuals;
pub mod route;
mod scope;
mod set;
pub mod signature;
pub mod status;
mod streams;
mod ticket;
mod timeline;
pub mod waiter;

pub use counters::Counters;
pub use failed::Failed;
pub use messages::Envelope;
pub use named::Naming;
pub use pending::{Matching, Pending, Submission, handover_of, has_ended};
pub use residuals::Residual;
pub use scope::Scope;
pub use set::Set;
