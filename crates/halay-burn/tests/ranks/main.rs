//! Several ranks as threads. tests/frameworks has them as processes, on two hosts.

mod state;
mod steps;

use burn::module::Param;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use halay_burn::Replica;

/// Its paths are `layers.0`, `layers.1` and so on.
#[derive(Module, Debug)]
struct Model {
    layers: Vec<Param<Tensor<1>>>,
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn model(lengths: &[usize], value: f32) -> Model {
    let layer = |&length| Param::from_tensor(Tensor::full([length], value, &device()));
    Model { layers: lengths.iter().map(layer).collect() }
}

fn sgd<M: Module>(module: M) -> Replica<M> {
    Replica::new(module, SgdConfig::new().init())
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

impl Model {
    fn values(&self, layer: usize) -> Vec<f32> {
        values(self.layers[layer].val())
    }

    /// What a backward pass gives for a loss in which each of these layers has the given slope.
    fn gradients(&self, slopes: &[(usize, f32)]) -> GradientsParams {
        let term = |&(layer, slope): &(usize, f32)| {
            self.layers[layer].val().cast(burn::tensor::DType::F32).sum() * slope
        };
        let loss = slopes.iter().map(term).reduce(Tensor::add);
        loss.map(|loss| GradientsParams::from_grads(loss.backward(), self)).unwrap_or_default()
    }
}

#[track_caller]
fn assert_says(error: impl ToString, expected: &str) {
    assert!(error.to_string().contains(expected), "{expected:?} is not in {:?}", error.to_string());
}
