//! What the candle and burn examples share, each through a symbolic link. None of it is about Halay.

mod idx;
mod saves;

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

pub use idx::{CLASSES, Dataset, SIDE};
pub use saves::Saves;

/// The batch that the default learning rate suits.
pub const BASE_BATCH: usize = 128;
/// Steps over which a rate that was scaled up is reached.
pub const WARM_UP_STEPS: usize = 100;

/// Any error, since all end the program alike.
pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Trains a convolutional network on Fashion-MNIST. Start it with `halay run -np N`.
#[derive(clap::Parser)]
pub struct Options {
    /// The directory with the four IDX files, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "data")]
    pub data: PathBuf,
    /// Passes over the training images
    #[arg(long, default_value = "3")]
    pub epochs: NonZeroUsize,
    /// Images in one step, on each rank
    #[arg(long, default_value = "64")]
    pub batch: NonZeroUsize,
    /// Decides the first weights and the order of the images
    #[arg(long, default_value = "0")]
    pub seed: u64,
    /// Save here after each epoch, and resume from the newest save
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,
    /// Stop after so many steps, and print the loss of each
    #[arg(long, conflicts_with = "checkpoint")]
    pub steps: Option<NonZeroUsize>,
    /// Take the framework's own step, to measure what Halay costs; the replicas then differ
    #[arg(long, conflicts_with = "checkpoint")]
    pub no_communication: bool,
}

impl Options {
    /// The images to train on, and those to test on.
    pub fn load(&self) -> Result<[Dataset; 2], String> {
        Ok([Dataset::load(&self.data, "train")?, Dataset::load(&self.data, "t10k")?])
    }

    /// The factor by which the learning rate has fallen at `step`: in a line, to 0 at the end.
    pub fn decay(&self, step: usize, steps_in_epoch: usize) -> f64 {
        1.0 - step as f64 / (self.epochs.get() as f64 * steps_in_epoch as f64)
    }
}

/// These images' pixels, from 0 to 1, and their labels.
pub fn examples(data: &Dataset, indices: &[usize]) -> (Vec<f32>, Vec<i64>) {
    let mut pixels = Vec::with_capacity(indices.len() * SIDE * SIDE);
    for image in data.images(indices) {
        pixels.extend(image.iter().map(|&pixel| f32::from(pixel) / 255.0));
    }
    (pixels, data.labels(indices).map(|label| label as i64).collect())
}

/// The line that ends an epoch.
pub fn summary(epoch: usize, loss: f64, accuracy: f64, images: usize, took: Duration) -> String {
    let (percent, speed) = (100.0 * accuracy, images as f64 / took.as_secs_f64());
    format!("epoch {epoch}: loss {loss:.4}, test accuracy {percent:.2}%, {speed:.0} images/s")
}

/// Prints an error as its text.
pub fn exit(outcome: Outcome) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("convnet: {error}");
    ExitCode::FAILURE
}
