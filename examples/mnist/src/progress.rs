//! All that training needs in order to go on after a failure. It is the same on every rank.

use fastrand::Rng;
use halay::checkpoint::{Snapshot, State};
use halay::training::Sampler;

use crate::idx::{CLASSES, PIXELS};
use crate::network::Network;

const HIDDEN_UNITS: usize = 256;

pub struct Progress {
    pub network: Network,
    pub sampler: Sampler,
    pub step: usize,
    /// This epoch's, summed over its images.
    pub loss: f64,
    /// How often each image has been trained on in this epoch.
    pub visits: Vec<u8>,
}

impl Progress {
    pub fn new(images: usize, seed: u64) -> Self {
        let network = Network::new(PIXELS, HIDDEN_UNITS, CLASSES, &mut Rng::with_seed(seed));
        let sampler = Sampler::shuffled(images, seed);
        Progress { network, sampler, step: 0, loss: 0.0, visits: vec![0; images] }
    }

    pub fn next_epoch(&mut self) {
        self.sampler.next_epoch();
        self.loss = 0.0;
        self.visits.fill(0);
    }
}

impl State for Progress {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        self.sampler.save(to)?;
        for layer in &self.network.layers {
            to.put(layer.name, &layer.parameters)?;
            to.put(&format!("{}.velocity", layer.name), &layer.velocity)?;
        }
        to.put_value("step and loss", &(self.step, self.loss))?;
        to.put("visits", &self.visits)
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        self.sampler.restore(from)?;
        for layer in &mut self.network.layers {
            from.copy_to(layer.name, &mut layer.parameters)?;
            from.copy_to(&format!("{}.velocity", layer.name), &mut layer.velocity)?;
        }
        (self.step, self.loss) = from.value("step and loss")?;
        from.copy_to("visits", &mut self.visits)
    }
}
