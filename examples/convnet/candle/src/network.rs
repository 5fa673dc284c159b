//! The model, which is plain candle.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, Linear, VarBuilder, VarMap, conv2d, linear};

use crate::shared::{self, CLASSES, Dataset, SIDE};

pub struct Network {
    conv1: Conv2d,
    conv2: Conv2d,
    fc1: Linear,
    fc2: Linear,
    device: Device,
}

impl Network {
    pub fn new(variables: &VarMap, device: &Device, seed: u64) -> Result<Self> {
        let at = VarBuilder::from_varmap(variables, DType::F32, device);
        let halving = Conv2dConfig { padding: 1, stride: 2, ..Default::default() };
        let network = Network {
            conv1: conv2d(1, 8, 4, halving, at.pp("conv1"))?,
            conv2: conv2d(8, 16, 4, halving, at.pp("conv2"))?,
            fc1: linear(16 * (SIDE / 4) * (SIDE / 4), 128, at.pp("fc1"))?,
            fc2: linear(128, CLASSES, at.pp("fc2"))?,
            device: device.clone(),
        };
        draw_weights(variables, seed)?;
        Ok(network)
    }

    /// The mean loss on these images.
    pub fn loss(&self, data: &Dataset, indices: &[usize]) -> Result<Tensor> {
        let (scores, labels) = self.scores(data, indices)?;
        candle_nn::loss::cross_entropy(&scores, &labels)
    }

    /// The share of these images that it gets right.
    pub fn accuracy(&self, data: &Dataset, indices: &[usize]) -> Result<f64> {
        let (scores, labels) = self.scores(data, indices)?;
        let right = scores.argmax(D::Minus1)?.eq(&labels.to_dtype(DType::U32)?)?;
        Ok(right.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?.into())
    }

    /// SiLU is smooth. At the kink of a ReLU, one rounding error can send two runs apart.
    fn scores(&self, data: &Dataset, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        let (pixels, labels) = shared::examples(data, indices);
        let x = Tensor::from_vec(pixels, (indices.len(), 1, SIDE, SIDE), &self.device)?;
        let x = self.conv1.forward(&x)?.silu()?;
        let x = self.conv2.forward(&x)?.silu()?;
        let x = self.fc1.forward(&x.flatten_from(1)?)?.silu()?;
        Ok((self.fc2.forward(&x)?, Tensor::new(labels, &self.device)?))
    }
}

/// He's uniform weights and zero biases. candle's own generator takes no seed on the CPU.
fn draw_weights(variables: &VarMap, seed: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut variables = Vec::from_iter(variables.data().lock().expect("not poisoned").clone());
    variables.sort_by(|(one, _), (other, _)| one.cmp(other));
    for (_, variable) in variables {
        let count = variable.elem_count();
        let inputs = count / variable.dim(0)?;
        let bound = if variable.rank() == 1 { 0.0 } else { (6.0 / inputs as f32).sqrt() };
        let values = (0..count).map(|_| (2.0 * random.f32() - 1.0) * bound).collect();
        variable.set(&Tensor::from_vec(values, variable.shape(), variable.device())?)?;
    }
    Ok(())
}
