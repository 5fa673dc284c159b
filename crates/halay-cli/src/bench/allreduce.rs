//! `halay bench allreduce`.

use halay::{DType, Op, Route, World};

use super::memory::{Aligned, PAGE_BYTES};
use super::options::Options;
use super::pattern::{Number, Pattern};
use super::row::Subject;
use super::sweep::{self, Collective, Placement};
use super::timing::Workload;
use super::types::{Reductions, with_type};
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  halay bench allreduce -np 2 -b 8 -e 64M -f 2")]
pub struct Arguments {
    #[command(flatten)]
    pub options: Options,
    #[command(flatten, next_help_heading = "Sweep")]
    reductions: Reductions,
    #[command(flatten, next_help_heading = "Sweep")]
    pub sweep: sweep::Arguments,
}

impl Arguments {
    pub fn collectives(&self) -> Vec<Allreduce> {
        self.reductions.pairs().into_iter().map(|(dtype, op)| Allreduce { dtype, op }).collect()
    }
}

pub struct Allreduce {
    pub dtype: DType,
    pub op: Op,
}

impl Collective for Allreduce {
    fn subject(&self, ranks: usize) -> Subject {
        let bus_factor = 2.0 * (ranks - 1) as f64 / ranks as f64;
        Subject { collective: "allreduce", dtype: self.dtype, op: self.op, ranks, bus_factor }
    }

    fn route(&self, world: &World, count: usize) -> Route {
        world.route(self.dtype, self.op, count)
    }

    fn workload(
        &self,
        world: &World,
        count: usize,
        placement: Placement,
    ) -> Result<Box<dyn Workload>, Failure> {
        with_type!(self.dtype, T => Calls::<T>::boxed(world, self.op, count, placement))
    }
}

struct Calls<T> {
    op: Op,
    pattern: Pattern<T>,
    input: Aligned<T>,
    /// `None` in place.
    output: Option<Aligned<T>>,
}

impl<T: Number> Calls<T> {
    fn boxed(
        world: &World,
        op: Op,
        count: usize,
        placement: Placement,
    ) -> Result<Box<dyn Workload>, Failure> {
        let buffer = || Aligned::<T>::new(count, PAGE_BYTES);
        Ok(Box::new(Calls {
            op,
            pattern: Pattern::new(op, world.rank(), world.size()),
            input: buffer()?,
            output: (placement == Placement::OutOfPlace).then(buffer).transpose()?,
        }))
    }
}

impl<T: Number> Workload for Calls<T> {
    fn max_burst(&self) -> usize {
        if self.output.is_some() { self.pattern.burst_limit() } else { self.pattern.max_calls() }
    }

    fn fill(&mut self) {
        if let Some(output) = &mut self.output {
            // No pattern reduces to zero.
            output.fill(T::default());
        }
        self.pattern.fill(&mut self.input, 0);
    }

    fn run(&mut self, world: &World, calls: usize) -> halay::Result<()> {
        let (input, op) = (&mut self.input[..], self.op);
        match self.output.as_deref_mut() {
            None => (0..calls).try_for_each(|_| world.allreduce(input, op)),
            Some(output) => (0..calls).try_for_each(|_| world.allreduce_into(input, output, op)),
        }
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        let wrong = |data, calls| self.pattern.count_wrong(data, 0, calls);
        match &self.output {
            None => wrong(&self.input, calls),
            Some(output) => wrong(output, 1) + wrong(&self.input, 0),
        }
    }
}
