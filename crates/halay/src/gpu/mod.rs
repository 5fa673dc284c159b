//! Collectives on NVIDIA GPU memory. **This path has not run on a real GPU yet**, only against test
//! doubles of the driver and NCCL.
//!
//! [`ProcessSet::gpu`](crate::ProcessSet::gpu) has the ordered calls, and
//! [`Submission::gpu`](crate::Submission::gpu) the named ones. They take cudarc's slices, a [`Raw`]
//! pointer, or your own type with the [`Buffer`] traits.
//!
//! ```no_run
//! use halay::Op;
//! use halay::gpu::cudarc::driver::CudaContext;
//!
//! let world = halay::init()?;
//! let stream = CudaContext::new(world.local_rank())?.default_stream();
//! let mut weights = stream.clone_htod(&[0.5f32; 1000])?;
//! world.gpu().broadcast(&mut weights, 0)?;
//!
//! let gradient = stream.clone_htod(&[0.1f32; 1000])?;
//! let pending = world.submit("fc1.weight").gpu().allreduce(gradient, Op::Average)?;
//! let gradient = pending.wait()?;
//! println!("{:?}", stream.clone_dtoh(&gradient)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A call starts after the work that its buffers' streams held when it was made. It returns, or its
//! [`Pending`](crate::Pending) does, once it is enqueued and those streams have been made to wait
//! for it. So it can still fail afterwards, which a later call or [`Calls::synchronize`] reports.
//!
//! A rank uses one GPU: that of its first buffer. The driver and NCCL load with the first call.

mod named;
mod ordered;
mod shaped;

pub use halay_gpu::{Buffer, BufferMut, Output, Raw, cudarc};
pub use named::Submission;
pub use ordered::Calls;
