//! Fast collective communication for data-parallel training.
//!
//! Start the same program several times, with `halay run -np 4 ./train`. Each process is a *rank*,
//! and [`init`] gives it the [`World`] of all of them. With no launcher it is rank 0 of 1.
//!
//! ```
//! use halay::Op;
//!
//! let world = halay::init()?;
//! let mut weights = vec![0.5f32; 1000];
//! world.broadcast(&mut weights, 0)?;
//!
//! // A named call returns at once. Ranks may submit in any order, from any thread.
//! let gradient = vec![0.1f32; 1000];
//! let pending = world.submit("fc1.weight").allreduce(gradient, Op::Average)?;
//!
//! // An ordered call blocks, and all ranks make theirs in the same order.
//! let mut loss = 2.0f32;
//! world.allreduce(&mut loss, Op::Average)?;
//!
//! let gradient = pending.wait()?;
//! # assert_eq!((loss, gradient[0]), (2.0, 0.1));
//! # Ok::<(), halay::Error>(())
//! ```
//!
//! Every rank gets identical bytes from a reduction. So does every run with the same layout of
//! ranks and the same settings, however timing happened to fuse the tensors.

mod allocation;
mod buffer;
mod builder;
pub mod checkpoint;
pub mod elastic;
mod gathered;
#[cfg(feature = "cuda")]
pub mod gpu;
mod operands;
mod process_set;
mod rendezvous;
mod scope;
mod stop;
mod submission;
mod tagged;
pub mod testing;
pub mod training;
pub mod transport;
mod world;

pub use allocation::Allocation;
pub use buffer::{Buffer, BufferMut, Shaped};
pub use builder::Builder;
pub use gathered::Gathered;
pub use halay_core::{
    Compression, DType, Element, Error, ErrorKind, Loss, Op, Reduction, Result, bf16, f16,
};
pub use halay_runtime::route::Route;
pub use halay_runtime::{Counters, Failed, Pending};
pub use process_set::ProcessSet;
pub use rendezvous::Rendezvous;
pub use scope::Scope;
pub use submission::Submission;
pub use tagged::Tagged;
pub use world::World;

/// Joins the job that a launcher or the `HALAY_*` variables describe, and returns once every rank
/// has. [`Builder`] sets the same things in code.
///
/// ```
/// let world = halay::init()?;
/// println!("rank {} of {}", world.rank(), world.size());
/// # Ok::<(), halay::Error>(())
/// ```
pub fn init() -> Result<World> {
    Builder::new().init()
}
