//! Means over the examples of all ranks.

use std::collections::BTreeMap;

use halay_core::Result;

use crate::ProcessSet;

/// Named means, in which every example counts the same however the ranks shared them.
///
/// ```
/// halay::testing::run(2, |world| {
///     let mut metrics = halay::training::Metrics::default();
///     metrics.add("loss", [1.0, 5.0][world.rank()], [3, 1][world.rank()]);
///     assert_eq!(metrics.average(world).unwrap()["loss"], 2.0);
/// });
/// ```
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    /// Each one's sum, and the number of its examples.
    totals: BTreeMap<String, (f64, u64)>,
}

impl Metrics {
    /// Notes that `name` had this `mean` over so many `examples`. With none, `mean` is ignored.
    pub fn add(&mut self, name: &str, mean: f64, examples: usize) {
        if examples > 0 {
            self.absorb(name.into(), (mean * examples as f64, examples as u64));
        }
    }

    /// Gives every rank the mean of each name that any has added, and starts afresh. It is an
    /// ordered call.
    pub fn average(&mut self, ranks: &ProcessSet) -> Result<BTreeMap<String, f64>> {
        let _label = ranks.0.label_calls("Metrics::average");
        let mut all = Metrics::default();
        for (name, total) in ranks.allgather_values(&self.totals)?.into_iter().flatten() {
            all.absorb(name, total);
        }
        self.totals.clear();
        Ok(all.totals.into_iter().map(|(name, (sum, count))| (name, sum / count as f64)).collect())
    }

    fn absorb(&mut self, name: String, (sum, count): (f64, u64)) {
        let total = self.totals.entry(name).or_default();
        *total = (total.0 + sum, total.1.saturating_add(count));
    }
}
