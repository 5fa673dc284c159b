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
//!
//! # Numbers
//!
//! [`Op`] and [`Reduction`] give the rules of each operation. Besides those:
//!
//! - `f16` and `bf16` are computed in `f32`, and rounded to nearest even at each step. Their
//!   average takes an algorithm of logarithmic depth, unless `HALAY_ALGO=ring`.
//! - An integer average travels as 64-bit numbers, so it is slower than a sum.
//! - Scaled integers saturate.
//! - Subnormals are kept, even if the calling thread flushes them to zero.
//! - A set of one rank copies its input, apart from scaling and compression, so a NaN keeps its
//!   bits.
//!
//! # Errors
//!
//! [`ErrorKind`] lists the causes. When a world fails, the buffers of the calls that had begun are
//! undefined, and every later call returns the first cause. [`init`] can then form a new world.
//!
//! The world still works after an error of kind `InvalidCall`, `Value`, `Checkpoint` or `Other`. It
//! also works after a `Device` error if no buffer of the call was accepted, as when the driver is
//! missing. A `System` error usually fails it.
//!
//! After a rank hears of a failure, each of its calls fails once it has made no progress for 0.25
//! s. So a rank that exits right after its last call does not fail the ranks that are still
//! finishing that call.
//!
//! A refused call sends nothing, so other ranks may still be waiting in it. If this rank's next
//! ordered call is the same collective, it fails the job with `Mismatch`, unless every rank had as
//! many calls refused. Any other ordered call goes ahead, and matches only if the other ranks never
//! made the refused one.
//!
//! When a rank panics, the other ranks' calls fail with an error that names it. The error quotes
//! the panic's message if it happened inside a [`scope`](ProcessSet::scope).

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
///
/// # Which launcher counts
///
/// A rank inherits the variables of every launcher above it. The first of these decides:
///
/// 1. The rank and size that the program gives in code.
/// 2. A launcher that `halay run` started, or anything that has changed `RANK` or `WORLD_SIZE`.
/// 3. `HALAY_RANK` and `HALAY_SIZE`.
/// 4. torchrun, then the MPI launchers, then `jsrun`, Flux and `srun`.
/// 5. `RANK` and `WORLD_SIZE`, and last `TF_CONFIG`.
///
/// A launcher of one rank gives way to those after it, so DeepSpeed inside `srun -n1` forms one job.
/// `RANK` and `WORLD_SIZE` also beat a scheduler that has fewer ranks, and an MPI launcher that has
/// fewer if `LOCAL_RANK` is set too. `WORLD_SIZE=1` by itself counts for nothing. A rank with no
/// size, as from HPE's PALS or Cray's `aprun`, is an error, and so are the ranks of
/// `horovodrun --gloo` unless they are given a coordinator and a secret. `HALAY_SIZE=1` runs a
/// process alone on purpose.
///
/// # How the ranks find rank 0
///
/// | Under | They use |
/// |---|---|
/// | Open MPI, `srun --mpi=pmix` | PMIx, through `libpmix.so.2` or else `libmpi.so.40` |
/// | MPICH, Intel MPI, `srun --mpi=pmi2` | PMI-1 |
/// | any other `srun` | the step's first node, on a port derived from the job and step |
/// | torchrun | its agent's store, which is read again after a restart until rank 0 answers |
/// | `MASTER_ADDR` and `MASTER_PORT` alone | that address, on a port derived from that port |
/// | `jsrun`, Flux, `mpirun_rsh` | PMI-1 or PMIx if it is offered, and otherwise `MASTER_ADDR` |
/// | `TF_CONFIG` | the first task's address, which is freed once all have come |
///
/// `HALAY_COORDINATOR` replaces any of these. A derived port lies from 15000 to 29999: it is 21501
/// for `MASTER_PORT=29500`, and the first of `HALAY_PORTS` if that is set. A rank that cannot reach
/// rank 0 warns after 10 s, and tries until `HALAY_START_TIMEOUT`.
///
/// PMI and PMIx are finalised within this call. If the program has called `MPI_Init`, Halay sends
/// one broadcast on `MPI_COMM_WORLD` and leaves MPI running. A later `init` meets where the first
/// did. In `TF_CONFIG`, `master` stands for `chief`, and any unknown job or missing index is an
/// error. Its `ps` tasks must be started even if the program has no parameter server.
pub fn init() -> Result<World> {
    Builder::new().init()
}
