//! Steps as named allreduces.

use halay::{Op, Reduction, World};

use super::ALIGNMENT_BYTES;
use super::backward::{Backward, Training};
use crate::bench::memory::Storage;
use crate::bench::pattern::Pattern;
use crate::bench::tensors::Tensor;
use crate::bench::timing::Workload;
use crate::bench::types::WireType;
use crate::failure::Failure;

pub struct Steps<'a> {
    reduction: Reduction,
    pattern: Pattern<f32>,
    /// In the order of a backward pass.
    gradients: Vec<(&'a str, Storage<f32>)>,
    backward: Backward,
    pub taken: usize,
}

impl<'a> Steps<'a> {
    pub fn new(
        world: &World,
        tensors: &'a [Tensor],
        compress: Option<WireType>,
        is_shared: bool,
    ) -> Result<Self, Failure> {
        let reduction = WireType::applied(compress, Op::Sum);
        let mut gradients = Vec::new();
        for Tensor { name, count, .. } in tensors.iter().rev() {
            gradients.push((
                name.as_str(),
                Storage::new(is_shared.then_some(world), *count, ALIGNMENT_BYTES)?,
            ));
        }
        Ok(Steps {
            reduction,
            pattern: Pattern::named(reduction, world.rank(), world.size()),
            gradients,
            backward: Backward::default(),
            taken: 0,
        })
    }
}

// Each tensor starts at its own place in the pattern, so that two cannot be swapped unnoticed.
impl Workload for Steps<'_> {
    fn max_burst(&self) -> usize {
        self.pattern.max_calls()
    }

    fn fill(&mut self) {
        for (index, (_, gradient)) in self.gradients.iter_mut().enumerate() {
            self.pattern.fill(gradient, index);
        }
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        self.taken += calls;
        for _ in 0..calls {
            let gradients = self.backward.pace(self.gradients.iter_mut());
            // The scope waits for them all.
            world.scope(|scope| {
                for (name, gradient) in gradients {
                    scope.submit(*name).allreduce(&mut gradient[..], self.reduction)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        let gradients = self.gradients.iter().enumerate();
        gradients.map(|(index, (_, data))| self.pattern.count_wrong(data, index, calls)).sum()
    }
}

impl Training for Steps<'_> {
    fn set_backward(&mut self, backward: Backward) {
        self.backward = backward;
    }
}
