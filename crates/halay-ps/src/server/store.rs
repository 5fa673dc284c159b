//! A shard's values, and the rule that changes them.

use bytemuck::{cast_slice, cast_slice_mut, try_zeroed_vec};

use crate::request::Header;

pub struct Store {
    values: Vec<f32>,
    /// Empty with no momentum.
    velocities: Vec<f32>,
    momentum: f32,
}

impl Store {
    /// Gives `None` if there is no memory.
    pub fn new(length: usize, momentum: f32) -> Option<Self> {
        let velocities = try_zeroed_vec(if momentum > 0.0 { length } else { 0 }).ok()?;
        Some(Store { values: try_zeroed_vec(length).ok()?, velocities, momentum })
    }

    pub fn values(&self) -> &[Header] {
        cast_slice(&self.values)
    }

    pub fn assign(&mut self, offset: usize, values: &[Header]) {
        cast_slice_mut(&mut self.values[offset..][..values.len()]).copy_from_slice(values);
    }

    /// Updates the values from `offset` on. Each of `sums` holds this many workers' gradients.
    pub fn update(&mut self, offset: usize, sums: &[Header], workers: usize, learning_rate: f32) {
        let values = self.values[offset..][..sums.len()].iter_mut();
        let sums = sums.iter().map(|&sum| f32::from_ne_bytes(sum));
        if self.velocities.is_empty() {
            let rate = learning_rate / workers as f32;
            return values.zip(sums).for_each(|(value, sum)| *value -= rate * sum);
        }
        let (momentum, share) = (self.momentum, 1.0 / workers as f32);
        for ((value, velocity), sum) in values.zip(&mut self.velocities[offset..]).zip(sums) {
            let next = momentum * *velocity + share * sum;
            // With no gradient a velocity decays into the subnormals, and may stay there. Some
            // processors are a hundred times slower on those.
            *velocity = if next.abs() < f32::MIN_POSITIVE { 0.0 } else { next };
            *value -= learning_rate * *velocity;
        }
    }
}
