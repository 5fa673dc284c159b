//! Trains a convolutional network on Fashion-MNIST with candle, on any number of processes:
//!
//! ```text
//! halay run -np 2 target/release/convnet-candle --data data
//! ```
//!
//! The lines marked `Halay` are those by which it differs from training in one process.

mod network;
mod shared;

use std::process::ExitCode;
use std::time::Instant;

use candle_core::Device;
use candle_core::backprop::GradStore;
use candle_nn::{ParamsAdamW, VarMap};
use clap::Parser;
use halay::World;
use halay::training::{self, Batch, LearningRate, Metrics, Sampler};
use halay_candle::{AdamW, DistributedOptimizer};

use network::Network;
use shared::{BASE_BATCH, Dataset, Options, Outcome, Saves, WARM_UP_STEPS};

const SAVE: &str = "state.safetensors";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
    /// Where to compute; a host's ranks take its GPUs in turn
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
}

struct Trainer<'a> {
    world: &'a World,
    options: &'a Options,
    network: Network,
    optimizer: DistributedOptimizer<AdamW>,
    metrics: Metrics,
}

fn main() -> ExitCode {
    shared::exit(run(&Flags::parse()))
}

fn run(Flags { options, device }: &Flags) -> Outcome {
    let data = options.load()?;
    let world = &halay::init()?; // Halay 1: join the other ranks.
    let device = if device == "cuda" { gpu(world.local_rank())? } else { Device::Cpu };
    let variables = VarMap::new();
    let network = Network::new(&variables, &device, options.seed ^ world.rank() as u64)?;
    // Halay 2: wrap the optimizer.
    let mut optimizer = DistributedOptimizer::new(&variables, ParamsAdamW::default())?;

    let saves = options.checkpoint.as_deref().filter(|_| world.rank() == 0).map(Saves);
    let mut finished = match &saves {
        Some(saves) => saves.load(|save| Ok(optimizer.state().load(save.join(SAVE))?))?,
        None => 0,
    };
    // Halay 3: start all ranks from rank 0's state.
    training::broadcast(world, &mut optimizer, 0)?;
    world.broadcast_value(&mut finished, 0)?;

    let mut trainer = Trainer { world, options, network, optimizer, metrics: Metrics::default() };
    for epoch in finished..options.epochs.get() {
        if !trainer.epoch(epoch, &data)? {
            break;
        }
        if let Some(saves) = &saves {
            world.gpu().synchronize()?; // A call on a GPU can fail after it has returned.
            saves.save(epoch + 1, |save| Ok(trainer.optimizer.state().save(save.join(SAVE))?))?;
        }
    }
    if !options.no_communication {
        training::check_replicas(world, &trainer.optimizer)?;
        trainer.say(format!("replicas: {0} of {0} identical bit for bit", world.size()));
    }
    Ok(())
}

impl Trainer<'_> {
    /// Returns whether it got to the end.
    fn epoch(&mut self, epoch: usize, [images, test]: &[Dataset; 2]) -> Outcome<bool> {
        let size = self.options.batch.get().saturating_mul(self.world.size());
        let growth = size as f64 / BASE_BATCH as f64;
        let rate = LearningRate::square_root(0.005, growth).warm_up(WARM_UP_STEPS);
        let (steps, start) = (images.len().div_ceil(size), Instant::now());
        let (mut sampler, mut step) =
            (Sampler::shuffled(images.len(), self.options.seed), epoch * steps);
        sampler.start_epoch(epoch);

        // Halay 4: take this rank's share of each batch.
        while let Some(batch) = sampler.next_batch(self.world, size) {
            self.optimizer.set_learning_rate(rate.at(step) * self.options.decay(step, steps));
            self.step(images, &batch)?;
            step += 1;
            if let Some(last) = self.options.steps {
                let loss = self.metrics.average(self.world)?["loss"];
                self.say(format!("step {step}: loss {loss:.7}"));
                if step >= last.get() {
                    return Ok(false);
                }
            }
        }

        self.world.barrier()?; // The slowest rank sets the speed.
        let (took, mut sampler) = (start.elapsed(), Sampler::in_order(test.len()));
        while let Some(Batch { indices, .. }) = sampler.next_batch(self.world, size) {
            if !indices.is_empty() {
                self.metrics.add("accuracy", self.network.accuracy(test, &indices)?, indices.len());
            }
        }
        let means = self.metrics.average(self.world)?;
        if let Some(&loss) = means.get("loss") {
            self.say(shared::summary(epoch + 1, loss, means["accuracy"], images.len(), took));
        }
        Ok(true)
    }

    fn step(&mut self, images: &Dataset, batch: &Batch) -> Outcome {
        let mut gradients = GradStore::default();
        if !batch.indices.is_empty() {
            let loss = self.network.loss(images, &batch.indices)?;
            gradients = (&loss * batch.weight())?.backward()?;
            self.metrics.add("loss", loss.to_scalar::<f32>()?.into(), batch.indices.len());
        }
        if self.options.no_communication {
            return Ok(self.optimizer.apply(&gradients)?);
        }
        Ok(self.optimizer.step(self.world, gradients)?) // Halay 5: average, and then update.
    }

    fn say(&self, line: String) {
        if self.world.rank() == 0 {
            println!("{line}");
        }
    }
}

#[cfg(feature = "cuda")]
fn gpu(local_rank: usize) -> Outcome<Device> {
    let gpus = halay::gpu::cudarc::driver::CudaContext::device_count()?;
    Ok(Device::new_cuda(local_rank % gpus.max(1) as usize)?)
}

#[cfg(not(feature = "cuda"))]
fn gpu(_local_rank: usize) -> Outcome<Device> {
    Err("--device cuda needs a build with --no-default-features --features cuda".into())
}
