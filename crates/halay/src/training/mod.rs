//! What a data-parallel training loop needs in any framework.
//!
//! ```
//! use halay::training::{LearningRate, Metrics, Sampler};
//!
//! halay::testing::run(2, |world| {
//!     let mut sampler = Sampler::shuffled(101, 7);
//!     let rate = LearningRate::linear(0.1, world.size() as f64).warm_up(2);
//!     let (mut metrics, mut step) = (Metrics::default(), 0);
//!     while let Some(batch) = sampler.next_batch(world, 32) {
//!         // Train on `batch.indices` at this rate.
//!         assert!((0.1..=0.2).contains(&rate.at(step)));
//!         batch.indices.iter().for_each(|&index| metrics.add("index", index as f64, 1));
//!         step += 1;
//!     }
//!     assert_eq!(metrics.average(world).unwrap()["index"], 50.0);
//!     halay::training::check_replicas(world, &sampler).unwrap();
//! });
//! ```

#[doc(hidden)]
pub mod adapter;
mod learning_rate;
mod metrics;
mod replicas;
mod sampler;

pub use learning_rate::LearningRate;
pub use metrics::Metrics;
pub use replicas::{broadcast, check_replicas};
pub use sampler::{Batch, Sampler};
