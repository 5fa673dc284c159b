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

mod buffer;
mod builder;
mod context;
mod integer_mean;
mod named;
mod ordered;
mod route;
mod runner;
mod signature;
mod vigil;
mod world;

pub use buffer::{Buffer, BufferMut};
pub use builder::Builder;
pub use halay_core::{DType, Element, Error, ErrorKind, Op, Result, bf16, f16};
pub use named::{Failed, Pending, Scope, ScopedSubmission, Submission};
pub use route::Route;
pub use world::{Counters, World};

/// Joins the job that the `HALAY_*` environment variables describe, and returns once every rank
/// has. [`Builder`] sets the same things in code.
pub fn init() -> Result<World> {
    Builder::new().init()
}
