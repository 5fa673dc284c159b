//! `halay simulate`.

mod allreduce;
mod options;
mod report;
mod step;

use crate::failure::Failure;

#[derive(clap::Subcommand)]
pub enum Simulation {
    /// An ordered sum of f32, at each size
    Allreduce(allreduce::Arguments),
    /// One training step, and how well it scales
    Step(step::Arguments),
}

pub fn run(simulation: &Simulation) -> Result<(), Failure> {
    match simulation {
        Simulation::Allreduce(arguments) => allreduce::run(arguments),
        Simulation::Step(arguments) => step::run(arguments),
    }
}

impl From<halay_simulate::Error> for Failure {
    fn from(error: halay_simulate::Error) -> Self {
        match error {
            halay_simulate::Error::Unfinished => Failure::failed(error),
            _ => Failure::usage(error),
        }
    }
}
