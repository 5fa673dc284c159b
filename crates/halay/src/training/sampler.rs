//! Deals out a data set's examples, each once in an epoch.

use halay_core::Result;
use serde::{Deserialize, Serialize};

use crate::ProcessSet;
use crate::checkpoint::{Snapshot, State, unlike};

const ROUNDS: u64 = 8;

/// Deals each example to exactly one rank in each epoch, however the number of ranks changes.
///
/// The batches do not depend on that number, only how they are shared out, and all ranks take the
/// same number of steps. No example is repeated or dropped to even things out, so multiply a mean
/// loss by [`Batch::weight`] if gradients are averaged, or take [even
/// batches](Self::next_even_batch).
///
/// It is a few numbers, whatever the size of the data, and all ranks advance theirs alike without
/// talking. As a [`State`], it has the name `sampler`.
///
/// ```
/// halay::testing::run(2, |world| {
///     let mut sampler = halay::training::Sampler::in_order(5);
///     let first = sampler.next_batch(world, 4).unwrap();
///     assert_eq!(first.indices, [[0, 1], [2, 3]][world.rank()]);
///     let last = sampler.next_batch(world, 4).unwrap();
///     assert_eq!((last.indices.len(), last.total), (world.rank(), 1));
///     assert_eq!(sampler.next_batch(world, 4), None);
/// });
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampler {
    examples: usize,
    seed: Option<u64>,
    epoch: usize,
    dealt: usize,
}

/// One step's examples.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// This rank's. Ranks' shares differ in length by at most one, and may be empty.
    pub indices: Vec<usize>,
    /// How many all ranks have together.
    pub total: usize,
    ranks: usize,
}

impl Batch {
    /// The factor for this rank's mean loss that makes the average over ranks the whole batch's
    /// mean. It is 1 when the shares are equal.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let batch = halay::training::Sampler::in_order(5).next_batch(world, 5).unwrap();
    ///     assert_eq!(batch.weight(), [0.8, 1.2][world.rank()]);
    /// });
    /// ```
    pub fn weight(&self) -> f64 {
        self.indices.len() as f64 * self.ranks as f64 / self.total as f64
    }
}

impl Sampler {
    /// Deals `0..examples` in a new order in each epoch. Every release gives a seed the same ones.
    pub fn shuffled(examples: usize, seed: u64) -> Self {
        Sampler { seed: Some(seed), ..Sampler::in_order(examples) }
    }

    /// Deals `0..examples` in rising order, as for evaluation.
    pub fn in_order(examples: usize) -> Self {
        Sampler { examples, seed: None, epoch: 0, dealt: 0 }
    }

    /// The epoch, from 0.
    pub fn epoch(&self) -> usize {
        self.epoch
    }

    /// Deals the next `size` examples among `ranks`, or fewer at the end of the epoch. After that
    /// it gives `None` until [`next_epoch`](Self::next_epoch). A size of 0 counts as 1.
    pub fn next_batch(&mut self, ranks: &ProcessSet, size: usize) -> Option<Batch> {
        self.deal(size, (ranks.rank(), ranks.size()))
    }

    /// Deals exactly `each` examples to every rank, for a model that needs one shape. It gives
    /// `None` once too few are left, and those go unused in this epoch. 0 counts as 1.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut sampler = halay::training::Sampler::in_order(7);
    ///     assert_eq!(sampler.next_even_batch(world, 2).unwrap().indices.len(), 2);
    ///     assert_eq!(sampler.next_even_batch(world, 2), None);
    /// });
    /// ```
    pub fn next_even_batch(&mut self, ranks: &ProcessSet, each: usize) -> Option<Batch> {
        let left = self.examples.saturating_sub(self.dealt);
        let size = each.max(1).checked_mul(ranks.size()).filter(|&size| size <= left)?;
        self.next_batch(ranks, size)
    }

    /// Starts the next epoch.
    pub fn next_epoch(&mut self) {
        self.start_epoch(self.epoch.saturating_add(1));
    }

    /// Goes to the start of `epoch`, as after resuming from a framework's own file.
    ///
    /// ```
    /// let mut resumed = halay::training::Sampler::shuffled(100, 7);
    /// let mut undisturbed = resumed.clone();
    /// resumed.start_epoch(1);
    /// undisturbed.next_epoch();
    /// assert_eq!(resumed, undisturbed);
    /// ```
    pub fn start_epoch(&mut self, epoch: usize) {
        (self.epoch, self.dealt) = (epoch, 0);
    }

    fn deal(&mut self, size: usize, (rank, ranks): (usize, usize)) -> Option<Batch> {
        let (start, total) =
            (self.dealt, size.max(1).min(self.examples.saturating_sub(self.dealt)));
        let boundary =
            |rank: usize| start + (total as u128 * rank as u128 / ranks as u128) as usize;
        let indices =
            (boundary(rank)..boundary(rank + 1)).map(|place| self.example_at(place)).collect();
        self.dealt += total;
        (total > 0).then_some(Batch { indices, total, ranks })
    }

    /// A Feistel network permutes the numbers of a fixed width, and is applied until it lands among
    /// the examples. That takes under four tries on average, and no table.
    fn example_at(&self, place: usize) -> usize {
        let Some(seed) = self.seed else { return place };
        let key = mix(mix(seed) ^ self.epoch as u64);
        let half_bits = (usize::BITS - self.examples.leading_zeros()).div_ceil(2);
        let mask = (1u64 << half_bits) - 1;
        let mut number = place as u64;
        loop {
            let (mut left, mut right) = (number >> half_bits, number & mask);
            for round in 0..ROUNDS {
                (left, right) = (right, left ^ (mix(key ^ (round << 32) ^ right) & mask));
            }
            number = left << half_bits | right;
            if number < self.examples as u64 {
                return number as usize;
            }
        }
    }
}

impl State for Sampler {
    fn save(&self, to: &mut Snapshot) -> Result<()> {
        to.put_value("sampler", self)
    }

    fn restore(&mut self, from: &Snapshot) -> Result<()> {
        let saved: Sampler = from.value("sampler")?;
        if saved.examples != self.examples {
            let (then, now) = (saved.examples, self.examples);
            return Err(unlike(format!(
                "the sampler was saved with {then} examples, and has {now}"
            )));
        }
        *self = saved;
        Ok(())
    }
}

/// SplitMix64's step.
fn mix(number: u64) -> u64 {
    let number = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn order(sampler: &Sampler) -> Vec<usize> {
        sampler.clone().deal(usize::MAX, (0, 1)).map(|batch| batch.indices).unwrap_or_default()
    }

    #[test]
    fn each_example_comes_once_however_ranks_and_batches_change() {
        for seed in 0..200 {
            let mut random = Rng::with_seed(seed);
            let mut sampler = Sampler::shuffled(seed as usize * 3 / 2, seed);
            let (expected, mut dealt) = (order(&sampler), Vec::new());
            while sampler.dealt < sampler.examples {
                let (size, ranks) = (random.usize(..20), random.usize(1..9));
                let share = |rank| sampler.clone().deal(size, (rank, ranks)).unwrap().indices;
                dealt.extend((0..ranks).flat_map(share));
                sampler.deal(size, (0, ranks));
            }
            assert_eq!(dealt, expected, "seed {seed}");
            dealt.sort_unstable();
            assert!(dealt.into_iter().eq(0..sampler.examples), "seed {seed}");
        }
    }

    #[test]
    fn a_sampler_that_version_1_saved_goes_on_in_the_same_order() {
        let saved = b"\xa4\x68examples\x0a\x64seed\x07\x65epoch\x01\x65dealt\x02";
        let sampler: Sampler = ciborium::from_reader(&saved[..]).unwrap();
        assert_eq!(order(&sampler), [8, 5, 3, 7, 6, 1, 0, 9]);
    }

    #[test]
    fn every_example_is_about_as_likely_to_come_first() {
        let (mut sampler, mut firsts) = (Sampler::shuffled(10, 0), [0; 10]);
        for _ in 0..5000 {
            firsts[sampler.example_at(0)] += 1;
            sampler.next_epoch();
        }
        assert!(firsts.iter().all(|count| (420..580).contains(count)), "{firsts:?}");
    }

    #[test]
    fn the_largest_data_set_needs_no_memory() {
        let batch = Sampler::shuffled(usize::MAX, 1).deal(2, (0, 1)).unwrap();
        assert_ne!(batch.indices[0], batch.indices[1]);
    }
}
