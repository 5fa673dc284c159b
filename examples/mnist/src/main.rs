//! Trains a 784-256-10 network on MNIST or Fashion-MNIST, on any number of processes:
//!
//! ```text
//! halay run -np 2 target/release/mnist --data data
//! ```
//!
//! The lines marked `Halay` are what makes the training loop distributed, elastic and resumable.

mod idx;
mod matrix;
mod network;
mod progress;
mod report;

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use halay::checkpoint::Checkpoints;
use halay::elastic::Member;
use halay::training::Batch;
use halay::{Builder, Op, World};

use idx::Dataset;
use progress::Progress;
use report::Tally;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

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
    /// Save checkpoints here, and resume from the newest; also on SIGTERM or SIGUSR1
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Steps from one checkpoint to the next or, in an elastic job, one commit to the next
    #[arg(long, value_name = "STEPS", default_value = "20")]
    save_every: NonZeroUsize,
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
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mnist: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Outcome {
    let data = [Dataset::load(&options.data, "train")?, Dataset::load(&options.data, "t10k")?];
    let mut progress = Progress::new(data[0].len(), options.seed);
    let checkpoints = options.checkpoint.as_ref().map(Checkpoints::new);

    // Halay 1: join the other ranks.
    let mut member = Member::join(Builder::new())?.resuming_from(checkpoints.clone());
    if checkpoints.is_some() {
        member.world().catch_stop_requests()?;
    }
    // Halay 2: start all ranks from the same state, and again from the last commit after a loss.
    member.run(&mut progress, |member, progress| {
        train(member, progress, checkpoints.as_ref(), &data, options)
    })?;
    Ok(())
}

fn train(
    member: &mut Member,
    progress: &mut Progress,
    checkpoints: Option<&Checkpoints>,
    [training, test]: &[Dataset; 2],
    options: &Options,
) -> Outcome {
    let world = &member.world().clone();
    let is_durable = member.is_elastic() || checkpoints.is_some();
    if is_durable && world.rank() == 0 {
        println!("training from step {} on {} ranks", progress.step, world.size());
    }
    while progress.sampler.epoch() < options.epochs.get() {
        let mut tally = Tally::start(training.len());
        // Halay 3: take this rank's part of the batch.
        while let Some(batch) = progress.sampler.next_batch(world, options.batch.get()) {
            step(world, progress, &batch, training, &mut tally, options)?;
            let must_stop = checkpoints.is_some() && world.stop_requested()?;
            if must_stop || is_durable && progress.step % options.save_every == 0 {
                tally.pool(world, progress)?;
                checkpoints.map_or(Ok(()), |to| to.save(world, progress))?;
                if must_stop {
                    println!("rank {} stops, with step {} saved", world.rank(), progress.step);
                    return Ok(());
                }
                member.commit(progress)?; // Halay 6: a lost rank costs only the steps from here.
            }
        }
        tally.report(world, progress, test)?;
        progress.next_epoch();
    }
    checkpoints.map_or(Ok(()), |to| to.save(world, progress))?;
    report::compare_replicas(world, &progress.network, options.no_communication)
}

fn step(
    world: &World,
    Progress { network, step, .. }: &mut Progress,
    batch: &Batch,
    training: &Dataset,
    tally: &mut Tally,
    options: &Options,
) -> halay::Result<()> {
    let scores = network.forward(training.images(&batch.indices));
    // Dividing by the whole batch and summing over ranks is right for unequal parts too.
    let (loss, mut delta) = scores.cross_entropy(training.labels(&batch.indices), batch.total);

    let (backward_start, mut computing) = (Instant::now(), Duration::ZERO);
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
    tally.add(batch, loss, backward_start.elapsed() - computing);

    let steps = options.epochs.get() as f32 * training.len().div_ceil(options.batch.get()) as f32;
    network.descend(options.learning_rate * (1.0 - *step as f32 / steps));
    *step += 1;
    Ok(())
}
