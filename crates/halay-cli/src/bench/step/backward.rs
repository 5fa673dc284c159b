//! The stand-in for a backward pass, and what its overlap with communication comes to.

use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::bench::row::rounded;
use crate::bench::tensors::Tensor;
use crate::bench::timing::Workload;

/// It sleeps, as a thread does that waits for a GPU. The default takes no time.
#[derive(Default)]
pub struct Backward {
    /// When each gradient is ready, last layer first.
    ready_after: Vec<Duration>,
}

/// Steps that can have a backward pass.
pub trait Training: Workload {
    fn set_backward(&mut self, backward: Backward);
}

/// The field names are JSON keys.
#[derive(Debug, PartialEq, Serialize)]
pub struct Overlap {
    compute_us: f64,
    /// A step with no compute.
    communication_us: f64,
    hidden: f64,
    scaling_efficiency: f64,
}

impl Backward {
    /// Each tensor takes its share of the work.
    pub fn new(tensors: &[Tensor], length: Duration) -> Self {
        let total: f64 = tensors.iter().rev().map(Tensor::work).sum();
        let ready = |done: &mut f64, tensor: &Tensor| {
            *done += tensor.work();
            Some(length.mul_f64(if total > 0.0 { *done / total } else { 1.0 }))
        };
        Backward { ready_after: tensors.iter().rev().scan(0.0, ready).collect() }
    }

    /// Yields each of `gradients`, last layer first, once it is ready.
    pub fn pace<I: Iterator>(&self, gradients: I) -> impl Iterator<Item = I::Item> {
        let (start, mut ready_after) = (Instant::now(), self.ready_after.iter());
        gradients.inspect(move |_| {
            if let Some(left) = ready_after.next().and_then(|at| at.checked_sub(start.elapsed())) {
                thread::sleep(left);
            }
        })
    }
}

impl Overlap {
    /// All three are in seconds.
    pub fn new(compute: f64, communication: f64, step: f64) -> Self {
        Overlap {
            compute_us: rounded(compute * 1e6),
            communication_us: rounded(communication * 1e6),
            hidden: rounded((1.0 - (step - compute) / communication).clamp(0.0, 1.0)),
            scaling_efficiency: rounded(compute / step),
        }
    }

    pub fn lines(&self) -> String {
        format!(
            "#\n# Compute            : {:.2} ms\n\
             # Communication      : {:.2} ms alone, of which {:.1}% was hidden\n\
             # Scaling efficiency : {:.1}%",
            self.compute_us / 1e3,
            self.communication_us / 1e3,
            self.hidden * 100.0,
            self.scaling_efficiency * 100.0,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_shared_by_work_from_the_last_layer() {
        let tensor = |(count, uses)| Tensor { name: String::new(), count, uses };
        let ready_ms = |layers: [(usize, usize); 2]| {
            let backward = Backward::new(&layers.map(tensor), Duration::from_millis(100));
            Vec::from_iter(backward.ready_after.iter().map(Duration::as_millis))
        };
        assert_eq!(ready_ms([(3, 100), (100, 1)]), [25, 100]);
        assert_eq!(ready_ms([(0, 1), (0, 1)]), [100, 100]);
    }

    #[test]
    fn what_a_step_adds_to_the_compute_was_not_hidden() {
        let Overlap { hidden, scaling_efficiency, .. } = Overlap::new(0.08, 0.05, 0.1);
        assert_eq!((hidden, scaling_efficiency), (0.6, 0.8));
        assert_eq!(Overlap::new(0.08, 0.01, 0.1).hidden, 0.0);
    }
}
