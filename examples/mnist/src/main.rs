//! Trains a 784-256-10 network on MNIST or Fashion-MNIST, on any number of processes:
//!
//! ```text
//! halay run -np 2 target/release/mnist --data data
//! ```
//!
//! The five lines marked `Halay` are what makes the training loop distributed.

mod idx;
mod matrix;
mod network;

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use halay::{Op, World};

use idx::{CLASSES, Dataset, PIXELS};
use network::Network;

const HIDDEN_UNITS: usize = 256;

/// Trains a 784-256-10 network on MNIST or Fashion-MNIST. Start it with `halay run -np N`.
#[derive(Parser)]
struct Options {
    /// The directory with the four IDX files, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "data")]
    data: PathBuf,
    /// Passes over the training images
    #[arg(long, default_value = "5")]
    epochs: NonZeroUsize,
    /// Images in one step, over all ranks
    #[arg(long, default_value = "256")]
    batch: NonZeroUsize,
    /// The first step's learning rate, which falls linearly to zero
    #[arg(long, value_name = "RATE", default_value = "0.1", value_parser = positive)]
    learning_rate: f32,
    /// Decides the first weights and the order of the images
    #[arg(long, default_value = "0")]
    seed: u64,
    /// Do the same work without exchanging gradients, to measure what the exchange costs
    #[arg(long)]
    no_communication: bool,
    /// Put before each tensor's name, to tell this model from others in a timeline
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    prefix: String,
}

fn positive(text: &str) -> Result<f32, &'static str> {
    let number = text.parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0);
    number.ok_or("expected a positive number")
}

fn main() -> ExitCode {
    match train(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mnist: {error}");
            ExitCode::FAILURE
        }
    }
}

fn train(options: &Options) -> Result<(), Box<dyn Error>> {
    let training = Dataset::load(&options.data, "train")?;
    let test = Dataset::load(&options.data, "t10k")?;

    let world = halay::init()?; // Halay 1: join the other ranks.
    let mut own_random = Rng::with_seed(options.seed ^ ((world.rank() as u64 + 1) << 32));
    let mut network = Network::new(PIXELS, HIDDEN_UNITS, CLASSES, &mut own_random);
    for layer in &mut network.layers {
        world.broadcast(&mut layer.parameters, 0)?; // Halay 2: start from rank 0's weights.
    }

    // Every rank shuffles alike, so all see the same batches and can divide them without talking.
    let mut shared_random = Rng::with_seed(options.seed);
    let mut order: Vec<usize> = (0..training.len()).collect();
    let steps = options.epochs.get() as f32 * order.len().div_ceil(options.batch.get()) as f32;
    let mut rates = (0u64..).map(|step| options.learning_rate * (1.0 - step as f32 / steps));

    for epoch in 1..=options.epochs.get() {
        shared_random.shuffle(&mut order);
        let mut tally = Tally::default();
        let start = Instant::now();
        for (batch, rate) in order.chunks(options.batch.get()).zip(&mut rates) {
            let mine = shard(&world, batch); // Halay 3: take this rank's part of the batch.
            let scores = network.forward(training.images(mine));
            // Dividing by the whole batch and summing over ranks is right for unequal parts too.
            let (loss, mut delta) = scores.cross_entropy(training.labels(mine), batch.len());

            let backward_start = Instant::now();
            let mut computing = Duration::ZERO;
            // Halay 4: a scope lends out the gradients, and waits for them at its end.
            world.scope(|scope| {
                for layer in network.layers.iter_mut().rev() {
                    let layer_start = Instant::now();
                    layer.backward(&mut delta);
                    computing += layer_start.elapsed();
                    if !options.no_communication {
                        // Halay 5: this gradient travels while the next is computed.
                        let name = format!("{}{}", options.prefix, layer.name);
                        scope.submit(name).allreduce(&mut layer.gradient, Op::Sum)?;
                    }
                }
                Ok(())
            })?;
            tally.communicating += backward_start.elapsed() - computing;
            tally.loss += loss;
            network.descend(rate);
        }
        tally.elapsed = start.elapsed();
        tally.correct = count_correct(&world, &mut network, &test);
        tally.report(&world, epoch, training.len(), test.len())?;
    }

    let differing = count_differing_replicas(&world, &network)?;
    let verdict = match differing {
        0 => format!("replicas: {0} of {0} identical bit for bit", world.size()),
        _ => format!("replicas: {differing} of {} differ from rank 0's", world.size()),
    };
    if differing > 0 && !options.no_communication {
        return Err(verdict.into());
    }
    if world.rank() == 0 {
        println!("{verdict}");
    }
    Ok(())
}

/// This rank's part of `all`. Parts differ in length by at most one, and may be empty.
fn shard<'a>(world: &World, all: &'a [usize]) -> &'a [usize] {
    let boundary = |rank| all.len() * rank / world.size();
    &all[boundary(world.rank())..boundary(world.rank() + 1)]
}

/// How many images in this rank's part of `test` the network classifies correctly.
fn count_correct(world: &World, network: &mut Network, test: &Dataset) -> usize {
    let all: Vec<usize> = (0..test.len()).collect();
    let batches = shard(world, &all).chunks(256);
    batches.map(|batch| network.forward(test.images(batch)).correct(test.labels(batch))).sum()
}

/// How many ranks' parameters differ from rank 0's in any bit.
fn count_differing_replicas(world: &World, network: &Network) -> halay::Result<u32> {
    let parameters = network.layers.iter().flat_map(|layer| &layer.parameters);
    let mine: Vec<u32> = parameters.map(|parameter| parameter.to_bits()).collect();
    let mut first = mine.clone();
    world.broadcast(&mut first, 0)?;
    let mut differing = u32::from(mine != first);
    world.allreduce(&mut differing, Op::Sum)?;
    Ok(differing)
}

/// What one rank saw in one epoch.
#[derive(Default)]
struct Tally {
    loss: f64,
    correct: usize,
    elapsed: Duration,
    /// Time that the backward pass did not hide: submitting, and waiting for other ranks.
    communicating: Duration,
}

impl Tally {
    /// Combines the tallies of all ranks, and prints the result on rank 0.
    fn report(
        &self,
        world: &World,
        epoch: usize,
        trained: usize,
        tested: usize,
    ) -> halay::Result<()> {
        let mut sums = [self.loss, self.correct as f64, self.communicating.as_secs_f64()];
        world.allreduce(&mut sums, Op::Sum)?;
        let mut seconds = self.elapsed.as_secs_f64();
        world.allreduce(&mut seconds, Op::Max)?;
        let [loss, correct, communicating] = sums;
        if world.rank() == 0 {
            println!(
                "epoch {epoch}: loss {:.4}, test accuracy {:.2}%, {:.0} images/s, \
                 communicating {:.3} s of {seconds:.3} s",
                loss / trained as f64,
                100.0 * correct / tested as f64,
                trained as f64 / seconds,
                communicating / world.size() as f64,
            );
        }
        Ok(())
    }
}
