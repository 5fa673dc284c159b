//! Data-parallel training of [burn] modules, across processes and hosts.
//!
//! Start the program with `halay run -np 4 ./train`, or with any other launcher that [`halay`]
//! knows. Parameters are matched between ranks by their paths in the module, since each process
//! draws its own ids.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::prelude::*;
//!
//! let world = halay::init()?;
//! let device = Device::flex().autodiff();
//! let model = LinearConfig::new(1, 1).init(&device);
//! let mut replica = halay_burn::Replica::new(model, SgdConfig::new().init());
//! halay::training::broadcast(&world, &mut replica, 0)?;
//!
//! let own_examples = Tensor::<2>::from_data([[-1.0], [1.0]], &device);
//! for _step in 0..100 {
//!     let miss = replica.module.forward(own_examples.clone()) - own_examples.clone() * 3;
//!     let gradients = miss.square().mean().backward();
//!     replica.step(&world, 0.1, GradientsParams::from_grads(gradients, &replica.module))?;
//! }
//! assert!((replica.module.weight.val().into_scalar::<f32>() - 3.0).abs() < 1e-3);
//! # Ok::<(), halay::Error>(())
//! ```
//!
//! The Flex back end's gradients are reduced where they lie. Those of a GPU back end go through
//! host memory.
//!
//! # Saving
//!
//! For burn's own format, call `replica.module.clone().save_file(path)` and
//! `replica.optimizer.save(path)` on rank 0. Load with `try_load_file` and `load`, and then call
//! [`halay::training::broadcast`].
//!
//! In a [`Snapshot`](halay::checkpoint::Snapshot), each parameter goes under its path, such as
//! `layers.0.weight`, and each of the optimizer's tensors under `PATH:ROLE`. They are stored as
//! bytes. The values `tensor index` and `optimizer index` have their types and shapes, and `layout
//! version` is 1.

mod exchange;
mod moments;
mod parameters;
mod replica;

pub use replica::Replica;
