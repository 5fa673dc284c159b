//! Trains a convolutional network on Fashion-MNIST with burn, on any number of processes:
//!
//! ```text
//! halay run -np 2 target/release/convnet-burn --data data
//! ```
//!
//! The lines marked `Halay` are those by which it differs from training in one process.

mod network;
mod shared;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use clap::Parser;
use halay::World;
use halay::training::{self, Batch, LearningRate, Metrics, Sampler};
use halay_burn::Replica;

use network::Network;
use shared::{BASE_BATCH, Dataset, Options, Outcome, Saves, WARM_UP_STEPS};

const MODULE: &str = "module.bpk";
const OPTIMIZER: &str = "optimizer.bpk";

struct Trainer<'a> {
    world: &'a World,
    options: &'a Options,
    replica: Replica<Network>,
    metrics: Metrics,
}

fn main() -> ExitCode {
    shared::exit(run(&Options::parse()))
}

fn run(options: &Options) -> Outcome {
    let data = options.load()?;
    let world = &halay::init()?; // Halay 1: join the other ranks.
    let network = Network::new(&Device::flex().autodiff(), options.seed ^ world.rank() as u64);
    // Halay 2: wrap the module and its optimizer.
    let mut replica = Replica::new(network, AdamWConfig::new().with_weight_decay(0.01).init());

    let saves = options.checkpoint.as_deref().filter(|_| world.rank() == 0).map(Saves);
    let mut finished = match &saves {
        Some(saves) => saves.load(|save| load(&mut replica, save))?,
        None => 0,
    };
    // Halay 3: start all ranks from rank 0's state.
    training::broadcast(world, &mut replica, 0)?;
    world.broadcast_value(&mut finished, 0)?;

    let mut trainer = Trainer { world, options, replica, metrics: Metrics::default() };
    for epoch in finished..options.epochs.get() {
        if !trainer.epoch(epoch, &data)? {
            break;
        }
        if let Some(saves) = &saves {
            saves.save(epoch + 1, |draft| save(&trainer.replica, draft))?;
        }
    }
    if !options.no_communication {
        training::check_replicas(world, &trainer.replica)?;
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
            self.step(images, &batch, rate.at(step) * self.options.decay(step, steps))?;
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
                self.metrics.add(
                    "accuracy",
                    self.replica.module.accuracy(test, &indices),
                    indices.len(),
                );
            }
        }
        let means = self.metrics.average(self.world)?;
        if let Some(&loss) = means.get("loss") {
            self.say(shared::summary(epoch + 1, loss, means["accuracy"], images.len(), took));
        }
        Ok(true)
    }

    fn step(&mut self, images: &Dataset, batch: &Batch, rate: f64) -> Outcome {
        let (replica, mut gradients) = (&mut self.replica, GradientsParams::new());
        if !batch.indices.is_empty() {
            let loss = replica.module.loss(images, &batch.indices);
            let weighted = loss.clone() * batch.weight();
            gradients = GradientsParams::from_grads(weighted.backward(), &replica.module);
            self.metrics.add("loss", loss.into_scalar::<f32>().into(), batch.indices.len());
        }
        if self.options.no_communication {
            replica.module = replica.optimizer.step(rate, replica.module.clone(), gradients);
            return Ok(());
        }
        Ok(replica.step(self.world, rate, gradients)?) // Halay 5: average, and then update.
    }

    fn say(&self, line: String) {
        if self.world.rank() == 0 {
            println!("{line}");
        }
    }
}

fn save(replica: &Replica<Network>, directory: &Path) -> Outcome {
    replica.module.clone().save_file(directory.join(MODULE))?;
    Ok(replica.optimizer.save(directory.join(OPTIMIZER))?)
}

fn load(replica: &mut Replica<Network>, directory: &Path) -> Outcome {
    replica.module = replica.module.clone().try_load_file(directory.join(MODULE))?;
    replica.optimizer = replica.optimizer.clone().load(directory.join(OPTIMIZER))?;
    Ok(())
}
