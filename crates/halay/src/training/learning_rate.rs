//! A learning rate for a batch that has grown with the number of ranks.

/// Scales the rate that suited one process, and reaches the new one gradually.
///
/// It depends on the step alone, so a resumed run needs nothing more. Multiply it by any decay of
/// your own.
///
/// ```
/// let rate = halay::training::LearningRate::linear(0.25, 5.0).warm_up(100);
/// assert_eq!([0, 50, 100, 900].map(|step| rate.at(step)), [0.25, 0.75, 1.25, 1.25]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LearningRate {
    base: f64,
    scaled: f64,
    warm_up_steps: usize,
}

impl LearningRate {
    /// `base × growth`, the usual rule for SGD. `growth` is how many times larger the whole batch is
    /// than the one that `base` suited: the number of ranks, if each takes a batch of that size.
    pub fn linear(base: f64, growth: f64) -> Self {
        LearningRate { base, scaled: base * growth, warm_up_steps: 0 }
    }

    /// `base × √growth`, the usual rule for Adam and its kin.
    ///
    /// ```
    /// assert_eq!(halay::training::LearningRate::square_root(0.5, 16.0).at(0), 2.0);
    /// ```
    pub fn square_root(base: f64, growth: f64) -> Self {
        LearningRate::linear(base, growth.sqrt())
    }

    /// Rises in a straight line from `base`, over the first `steps`. A rate that was scaled down
    /// needs no warm-up, and gets none.
    ///
    /// ```
    /// assert_eq!(halay::training::LearningRate::linear(1.0, 0.5).warm_up(100).at(0), 0.5);
    /// ```
    pub fn warm_up(self, steps: usize) -> Self {
        LearningRate { warm_up_steps: steps, ..self }
    }

    /// The rate of `step`, counted from 0.
    pub fn at(&self, step: usize) -> f64 {
        if step >= self.warm_up_steps || self.scaled <= self.base {
            return self.scaled;
        }
        self.base + (self.scaled - self.base) * (step as f64 / self.warm_up_steps as f64)
    }
}
