//! Collective algorithms as data, with their checker and cost model.
//!
//! A [`Schedule`] is one rank's part in an algorithm. It knows no transport, element type or
//! length: the data is cut into blocks, each block into chunks, and the same few [`Step`]s repeat
//! for every chunk.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![forbid(unsafe_code)]

mod algorithms;
pub mod check;
mod cost;
pub mod quantised;
mod schedule;

pub use algorithms::{Broadcast, Pattern, Scatter};
pub use cost::{CostModel, Estimates, Fabric, LEAST_CHUNK_BYTES, LinkCosts};
pub use schedule::{Blocks, Cursor, Operands, Receive, Schedule, Send, Source, Step};
