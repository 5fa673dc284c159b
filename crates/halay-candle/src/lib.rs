//! Data-parallel training of [candle](candle_core) models, across processes and hosts.
//!
//! Start the program with `halay run -np 4 ./train`, or with any other launcher that [`halay`]
//! knows. Variables are matched between ranks by their names in the [`VarMap`](candle_nn::VarMap).
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{SGD, VarBuilder, VarMap};
//! use halay_candle::DistributedOptimizer;
//!
//! let world = halay::init()?;
//! let variables = VarMap::new();
//! let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let model = candle_nn::linear(1, 1, builder)?;
//! halay_candle::broadcast(&world, &variables, 0)?;
//! let mut optimizer = DistributedOptimizer::<SGD>::new(&variables, 0.1)?;
//!
//! let own_examples = Tensor::new(&[[-1f32], [1.0]], &Device::Cpu)?;
//! let loss = || candle_nn::loss::mse(&model.forward(&own_examples)?, &(&own_examples * 3.0)?);
//! for _step in 0..100 {
//!     optimizer.backward_step(&world, &loss()?)?;
//! }
//! assert!(loss()?.to_scalar::<f32>()? < 1e-6);
//! # Ok::<(), halay_candle::Error>(())
//! ```
//!
//! With the feature `cuda`, gradients on a GPU go to NCCL where they lie. **That path has not run
//! on a real GPU yet.** Without it, and on Metal, they go through host memory.
//!
//! A GPU call can fail after it has returned. `Checkpoints::save` and `Member::commit` check for
//! that. Before you save in candle's own format, call `world.gpu().synchronize()`.
//!
//! # Saving
//!
//! For a safetensors file, save and load [`DistributedOptimizer::state`] on rank 0, and call
//! [`halay::training::broadcast`] after a load.
//!
//! In a [`Snapshot`](halay::checkpoint::Snapshot), each variable goes under its name, and each of
//! the optimizer's tensors under `NAME:ROLE`. The value `tensor index` has their types and shapes,
//! and `layout version` is 1. A restore into another model fails before it changes anything.

mod adamw;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod exchange;
mod optimizer;
mod pending_gradient;
mod state;

pub use adamw::AdamW;
pub use error::{Error, Result};
pub use optimizer::DistributedOptimizer;
pub use state::{Stateful, Variables, broadcast};
