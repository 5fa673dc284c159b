//! Links between ranks, and the one executor that runs schedules over them.
//!
//! Nothing here blocks except [`sleep`], which waits on any number of links at once.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.

mod channel;
#[cfg(feature = "conformance")]
pub mod conformance;
mod executor;
mod gauge;
mod link;
mod sharing;
pub mod shm;
mod striped;
pub mod tcp;
mod wait;

pub use channel::{Channel, Connector, Fault};
pub use executor::{Executor, GRAIN_BYTES, Layout, Piece, Progress, Round};
pub use gauge::{Gauge, Metered};
pub use halay_kernels::Workers;
pub use link::{Interest, LEAST_DIRECT_BYTES, Lane, Link, Registry, closed};
pub use striped::{MAX_LANES, StripedLink, parse_stripes};
pub use tcp::TcpLink;
pub use wait::{Doorbell, Pacer, WaitMode, sleep};
