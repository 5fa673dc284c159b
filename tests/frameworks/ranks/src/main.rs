//! `framework-ranks candle|burn [STEP]` fits a small model in an elastic job, and prints its loss.
//! At `STEP` of the first group, rank 0 panics.

use std::env;
use std::error::Error;

use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use candle_core::{DType, Module};
use candle_nn::{ParamsAdamW, VarBuilder, VarMap};
use halay::World;
use halay::checkpoint::{Snapshot, State};
use halay::elastic::Member;
use halay::training::{Metrics, Sampler, check_replicas};
use halay_burn::Replica;
use halay_candle::{AdamW, DistributedOptimizer};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const STEPS: usize = 30;
const BATCH: usize = 12;

trait Model: State {
    /// Learns that the output should be 3 times the input, and returns the mean loss.
    fn step(&mut self, world: &World, inputs: &[f32], weight: f64) -> Outcome<f32>;
}

struct Training {
    model: Box<dyn Model>,
    sampler: Sampler,
    step: usize,
}

fn main() -> Outcome {
    let arguments = Vec::from_iter(env::args().skip(1));
    let model =
        if arguments.first().is_some_and(|name| name == "burn") { burn() } else { candle()? };
    let doom: Option<usize> = arguments.get(1).map(|step| step.parse()).transpose()?;
    let mut training = Training { model, sampler: Sampler::shuffled(STEPS * BATCH, 1), step: 0 };

    Member::join(halay::Builder::new())?.run(&mut training, |member, training| {
        let (world, mut metrics) = (&member.world().clone(), Metrics::default());
        let doom = doom.filter(|_| training.step == 0 && world.rank() == 0);
        println!("from step {} on {} ranks", training.step, world.size());
        while let Some(batch) = training.sampler.next_batch(world, BATCH) {
            assert!(doom != Some(training.step), "the loader has lost its disk");
            let inputs = Vec::from_iter(batch.indices.iter().map(|&index| (index as f32).sin()));
            let loss = training.model.step(world, &inputs, batch.weight())?;
            training.step += 1;
            if training.step == STEPS {
                metrics.add("loss", loss.into(), inputs.len());
            } else if training.step % 5 == 0 {
                member.commit(training)?;
            }
        }
        check_replicas(world, training)?;
        println!("loss {}", metrics.average(world)?["loss"]);
        Ok(())
    })?;
    Ok(())
}

impl State for Training {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        self.model.save(to)?;
        self.sampler.save(to)?;
        to.put_value("step", &self.step)
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        self.step = from.value("step")?;
        self.sampler.restore(from)?;
        self.model.restore(from)
    }
}

fn candle() -> Outcome<Box<dyn Model>> {
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &candle_core::Device::Cpu);
    builder.get((1, 1), "weight")?;
    let params = ParamsAdamW { lr: 0.05, ..Default::default() };
    Ok(Box::new(DistributedOptimizer::<AdamW>::new(&variables, params)?))
}

impl Model for DistributedOptimizer<AdamW> {
    fn step(&mut self, world: &World, inputs: &[f32], weight: f64) -> Outcome<f32> {
        let cpu = &candle_core::Device::Cpu;
        let slope =
            VarBuilder::from_varmap(&self.state(), DType::F32, cpu).get((1, 1), "weight")?;
        let inputs = candle_core::Tensor::new(inputs, cpu)?.unsqueeze(1)?;
        let outputs = candle_nn::Linear::new(slope, None).forward(&inputs)?;
        let loss = candle_nn::loss::mse(&outputs, &(inputs * 3.0)?)?;
        self.backward_step(world, &(&loss * weight)?)?;
        Ok(loss.to_scalar()?)
    }
}

fn burn() -> Box<dyn Model> {
    let config = LinearConfig::new(1, 1).with_initializer(burn::nn::Initializer::Zeros);
    let module = config.init(&burn::tensor::Device::flex().autodiff());
    Box::new(Replica::new(module, AdamConfig::new().init()))
}

impl Model for Replica<Linear> {
    fn step(&mut self, world: &World, inputs: &[f32], weight: f64) -> Outcome<f32> {
        let data = burn::tensor::TensorData::new(inputs.to_vec(), [inputs.len(), 1]);
        let inputs = burn::Tensor::<2>::from_data(data, &self.module.weight.device());
        let loss = (self.module.forward(inputs.clone()) - inputs * 3).square().mean();
        let gradients =
            GradientsParams::from_grads((loss.clone() * weight).backward(), &self.module);
        Replica::step(self, world, 0.05, gradients)?;
        Ok(loss.into_scalar())
    }
}
