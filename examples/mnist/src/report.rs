//! What the program measures, checks and prints.

use std::mem;
use std::time::{Duration, Instant};

use halay::training::{Batch, Sampler};
use halay::{Op, World};

use crate::Outcome;
use crate::idx::Dataset;
use crate::network::Network;
use crate::progress::Progress;

/// What one rank has seen of an epoch.
pub struct Tally {
    /// These two are since they were last pooled.
    loss: f64,
    visits: Vec<u8>,
    start: Instant,
    images: usize,
    /// Time that the backward pass did not hide: submitting, and waiting for other ranks.
    communicating: Duration,
}

impl Tally {
    pub fn start(all_images: usize) -> Self {
        let (visits, start) = (vec![0; all_images], Instant::now());
        Tally { loss: 0.0, visits, start, images: 0, communicating: Duration::ZERO }
    }

    pub fn add(&mut self, batch: &Batch, loss: f64, communicating: Duration) {
        batch.indices.iter().for_each(|&image| self.visits[image] += 1);
        self.loss += loss;
        self.images += batch.total;
        self.communicating += communicating;
    }

    /// Moves every rank's share into `progress`, where it outlasts that rank.
    pub fn pool(&mut self, world: &World, progress: &mut Progress) -> halay::Result<()> {
        world.allreduce(&mut self.loss, Op::Sum)?;
        world.allreduce(&mut self.visits, Op::Sum)?;
        progress.loss += mem::take(&mut self.loss);
        let pairs = progress.visits.iter_mut().zip(&mut self.visits);
        pairs.for_each(|(all, new)| *all += mem::take(new));
        Ok(())
    }

    /// Checks the finished epoch, tests the network, and prints the result on rank 0.
    pub fn report(mut self, world: &World, progress: &mut Progress, test: &Dataset) -> Outcome {
        let mut seconds = self.start.elapsed().as_secs_f64();
        world.allreduce(&mut seconds, Op::Max)?;
        self.pool(world, progress)?;
        if let Some(image) = progress.visits.iter().position(|&visits| visits != 1) {
            return Err(format!("image {image} was used {} times", progress.visits[image]).into());
        }
        let (mut sampler, mut correct) = (Sampler::in_order(test.len()), 0);
        while let Some(Batch { indices, .. }) = sampler.next_batch(world, 256 * world.size()) {
            correct +=
                progress.network.forward(test.images(&indices)).correct(test.labels(&indices));
        }
        let mut sums = [correct as f64, self.communicating.as_secs_f64()];
        world.allreduce(&mut sums, Op::Sum)?;
        if world.rank() == 0 {
            println!(
                "epoch {}: loss {:.4}, test accuracy {:.2}%, {:.0} images/s, \
                 communicating {:.3} s of {seconds:.3} s, {} images once each",
                progress.sampler.epoch() + 1,
                progress.loss / progress.visits.len() as f64,
                100.0 * sums[0] / test.len() as f64,
                self.images as f64 / seconds,
                sums[1] / world.size() as f64,
                progress.visits.len(),
            );
        }
        Ok(())
    }
}

/// Fails if any rank's parameters differ from rank 0's in any bit, unless they `may_differ`.
pub fn compare_replicas(world: &World, network: &Network, may_differ: bool) -> Outcome {
    let parameters = network.layers.iter().flat_map(|layer| &layer.parameters);
    let mine: Vec<u8> = parameters.flat_map(|parameter| parameter.to_le_bytes()).collect();
    let mut first = mine.clone();
    world.broadcast(&mut first, 0)?;
    let mut differing = u32::from(mine != first);
    world.allreduce(&mut differing, Op::Sum)?;

    let (size, mut checksum) = (world.size(), flate2::Crc::new());
    checksum.update(&first);
    let verdict = match differing {
        0 => {
            format!("replicas: {size} of {size} identical bit for bit, CRC {:08x}", checksum.sum())
        }
        _ => format!("replicas: {differing} of {size} differ from rank 0's"),
    };
    if differing > 0 && !may_differ {
        return Err(verdict.into());
    }
    if world.rank() == 0 {
        println!("{verdict}");
    }
    Ok(())
}
