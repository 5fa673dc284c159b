//! The model, which is plain burn.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::silu;

use crate::shared::{self, CLASSES, Dataset, SIDE};

#[derive(Module, Debug)]
pub struct Network {
    conv1: Conv2d,
    conv2: Conv2d,
    fc1: Linear,
    fc2: Linear,
}

impl Network {
    pub fn new(device: &Device, seed: u64) -> Self {
        device.seed(seed);
        let halving = |channels| {
            let padding = PaddingConfig2d::Explicit(1, 1, 1, 1);
            Conv2dConfig::new(channels, [4, 4])
                .with_stride([2, 2])
                .with_padding(padding)
                .init(device)
        };
        Network {
            conv1: halving([1, 8]),
            conv2: halving([8, 16]),
            fc1: LinearConfig::new(16 * (SIDE / 4) * (SIDE / 4), 128).init(device),
            fc2: LinearConfig::new(128, CLASSES).init(device),
        }
    }

    /// The mean loss on these images.
    pub fn loss(&self, data: &Dataset, indices: &[usize]) -> Tensor<1> {
        let (scores, labels) = self.scores(data, indices);
        CrossEntropyLossConfig::new().init(&scores.device()).forward(scores, labels)
    }

    /// The share of these images that it gets right.
    pub fn accuracy(&self, data: &Dataset, indices: &[usize]) -> f64 {
        let (scores, labels) = self.valid().scores(data, indices);
        let right = scores.argmax(1).reshape([indices.len()]).equal(labels);
        right.float().mean().into_scalar::<f32>().into()
    }

    /// SiLU is smooth. At the kink of a ReLU, one rounding error can send two runs apart.
    fn scores(&self, data: &Dataset, indices: &[usize]) -> (Tensor<2>, Tensor<1, Int>) {
        let (pixels, labels) = shared::examples(data, indices);
        let (count, device) = (indices.len(), &self.fc2.weight.device());
        let x = Tensor::<4>::from_data(TensorData::new(pixels, [count, 1, SIDE, SIDE]), device);
        let x = silu(self.conv1.forward(x));
        let x = silu(self.conv2.forward(x));
        let x = silu(self.fc1.forward(x.flatten(1, 3)));
        (self.fc2.forward(x), Tensor::from_data(TensorData::new(labels, [count]), device))
    }
}
