//! Halay beside a program's own MPI.
//!
//! [`init`] makes a [`World`] of the ranks of any communicator. Data then takes Halay's own
//! transports, or with [`MpiTransport`], MPI's point-to-point calls, for fabrics that only a
//! vendor's MPI drives. Merely starting a program under `mpirun` needs none of this.
//!
//! ```no_run
#![doc = include_str!("../examples/halves.rs")]
//! ```

mod hub;
mod link;
mod rendezvous;
mod request;
mod wire;

pub use link::MpiTransport;
/// The release of the `mpi` crate whose communicators this one takes.
pub use mpi;
pub use rendezvous::init;

#[cfg(doc)]
use halay::World;
