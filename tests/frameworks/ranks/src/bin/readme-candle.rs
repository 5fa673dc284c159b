//! `readme-candle before|after` fits y = 3x with one side of the README's diff, and prints its loss.

use std::env;
use std::error::Error;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use halay::training::{Batch, Sampler};
use halay_candle::DistributedOptimizer;

const EXAMPLES: usize = 50_000;

struct Model(Linear);

impl Model {
    /// The targets are noisy, so that ranks which trained apart would end apart.
    fn loss(&self, indices: &[usize]) -> candle_core::Result<Tensor> {
        let column = |value: fn(f32) -> f32| {
            let values = Vec::from_iter(indices.iter().map(|&index| value(index as f32)));
            Tensor::from_vec(values, (indices.len(), 1), &Device::Cpu)
        };
        let targets = column(|index| 3.0 * index.sin() + 0.1 * (7.3 * index).cos())?;
        candle_nn::loss::mse(&self.0.forward(&column(f32::sin)?)?, &targets)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model = Model(candle_nn::linear(1, 1, builder)?);
    let params = ParamsAdamW { lr: 0.1, weight_decay: 0.0, ..ParamsAdamW::default() };
    let order = Vec::from_iter(0..EXAMPLES);
    let mut sampler = Sampler::shuffled(EXAMPLES, 1);
    if env::args().any(|word| word == "before") {
        include!(concat!(env!("OUT_DIR"), "/before.rs"));
    } else {
        include!(concat!(env!("OUT_DIR"), "/after.rs"));
    }
    println!("loss {}", model.loss(&order)?.to_scalar::<f32>()?);
    Ok(())
}
