//! AdamW, with its moments in reach.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, TensorId, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use crate::Stateful;

/// A stand-in for [`candle_nn::AdamW`] whose state can be saved, and handed to a new rank.
///
/// It counts steps for each variable, as PyTorch does. So it differs from candle's by more than
/// rounding only for a variable that goes without a gradient in some steps.
#[derive(Debug)]
pub struct AdamW {
    tracks: HashMap<TensorId, Track>,
    params: ParamsAdamW,
}

#[derive(Debug)]
struct Track {
    variable: Var,
    first_moment: Var,
    second_moment: Var,
    /// On the CPU, so that reading it waits for no GPU.
    steps: Var,
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let floats = variables.into_iter().filter(|variable| variable.dtype().is_float());
        let tracks = floats.map(|variable| Ok((variable.id(), Track::new(variable)?)));
        Ok(AdamW { tracks: tracks.collect::<Result<_>>()?, params })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.tracks.iter().try_for_each(|(&id, track)| {
            gradients.get_id(id).map_or(Ok(()), |gradient| track.step(gradient, &self.params))
        })
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.params.lr = rate;
    }
}

impl Stateful for AdamW {
    fn state_of(&self, variable: &Var) -> Vec<(&'static str, Var)> {
        let Some(track) = self.tracks.get(&variable.id()) else { return Vec::new() };
        vec![
            ("first_moment", track.first_moment.clone()),
            ("second_moment", track.second_moment.clone()),
            ("steps", track.steps.clone()),
        ]
    }
}

impl Track {
    fn new(variable: Var) -> Result<Self> {
        let zeros = || Var::zeros(variable.shape(), variable.dtype(), variable.device());
        let steps = Var::zeros((), DType::I64, &Device::Cpu)?;
        Ok(Track { first_moment: zeros()?, second_moment: zeros()?, steps, variable })
    }

    fn step(&self, gradient: &Tensor, params: &ParamsAdamW) -> Result<()> {
        let &ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = params;
        let steps = self.steps.to_scalar::<i64>()?.saturating_add(1);
        self.steps.set(&Tensor::new(steps, &Device::Cpu)?)?;

        // Detached tensors build no graph, so each temporary is freed at once.
        let blend = |moment: &Var, beta: f64, new: Tensor| {
            moment.set(&((moment.detach() * beta)? + (new * (1.0 - beta))?)?)
        };
        blend(&self.first_moment, beta1, gradient.detach())?;
        blend(&self.second_moment, beta2, gradient.detach().sqr()?)?;

        let bias = |beta: f64| 1.0 - beta.powf(steps as f64);
        let spread = self.second_moment.detach().sqrt()?.affine(bias(beta2).sqrt().recip(), eps)?;
        let change = ((self.first_moment.detach() / spread)? * (lr / bias(beta1)))?;
        self.variable.set(&((self.variable.detach() * (1.0 - lr * weight_decay))? - change)?)
    }
}
