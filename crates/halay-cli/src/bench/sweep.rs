//! Measures collectives over a range of sizes.

use std::path::PathBuf;

use halay::{Route, World};

use super::row::{Row, Subject};
use super::session::Session;
use super::sizes::{Sizes, readable};
use super::timing::Workload;
use super::{memory, plot};
use crate::failure::Failure;

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Arguments {
    /// Skip the out-of-place pass
    #[arg(long)]
    in_place_only: bool,

    /// Draw bandwidth and time against size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    sizes: Sizes,
}

/// A collective on one type, with one operation.
pub trait Collective {
    fn subject(&self, ranks: usize) -> Subject;
    fn route(&self, world: &World, count: usize) -> Route;
    fn workload(
        &self,
        world: &World,
        count: usize,
        placement: Placement,
    ) -> Result<Box<dyn Workload>, Failure>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    InPlace,
    OutOfPlace,
}

/// `collectives` is one collective, in each of the forms that were asked for.
pub fn run(
    session: &Session,
    arguments: &Arguments,
    collectives: &[impl Collective],
) -> Result<(), Failure> {
    let world = &session.world;
    let subjects: Vec<_> = collectives.iter().map(|each| each.subject(world.size())).collect();
    let sizes = session.together(arguments.checked_sizes(world, &subjects))?;
    if let Some(path) = &arguments.plot {
        session.on_rank_0(|| plot::check(path, subjects.len()))?;
    }

    let title = subjects.first().map_or("", |subject| subject.collective);
    let header = Row::header(!arguments.in_place_only).join("\n");
    session.begin(title, &header, subjects.len() * sizes.len() * arguments.passes())?;
    let mut rows = Vec::new();
    for (collective, subject) in collectives.iter().zip(&subjects) {
        for &size in &sizes {
            let count = usize::try_from(size).unwrap_or(usize::MAX) / subject.dtype.size();
            let measure = |placement| -> Result<_, Failure> {
                let mut workload =
                    session.together(collective.workload(world, count, placement))?;
                let label = format!("{} {} {}", readable(size as f64), subject.dtype, subject.op);
                Ok(session.measure(label, workload.as_mut())?)
            };
            let out_of_place = (!arguments.in_place_only).then(|| measure(Placement::OutOfPlace));
            let out_of_place = out_of_place.transpose()?;
            let in_place = measure(Placement::InPlace)?;
            let route = collective.route(world, count);
            let row = Row::new(subject, count, &route, &in_place, out_of_place.as_ref());
            session.print_row(&row.line(), &row)?;
            rows.push(row);
        }
    }

    if let Some(path) = &arguments.plot {
        session.on_rank_0(|| plot::write(path, title, &rows))?;
    }
    session.end(&rows)
}

impl Arguments {
    fn passes(&self) -> usize {
        if self.in_place_only { 1 } else { 2 }
    }

    fn checked_sizes(&self, world: &World, subjects: &[Subject]) -> Result<Vec<u64>, Failure> {
        let sizes = self.sizes.list()?;
        for dtype in subjects.iter().map(|subject| subject.dtype) {
            if let Some(size) = sizes.iter().find(|&&size| size < dtype.size() as u64) {
                return Err(Failure::usage(format!(
                    "a size of {size} B holds no {dtype}: the least is {} B",
                    dtype.size()
                )));
            }
        }
        // The out-of-place pass has two buffers.
        let bytes = sizes.iter().max().map_or(0, |size| size.saturating_mul(self.passes() as u64));
        let advice = match self.in_place_only {
            true => "measure smaller sizes",
            false => "measure smaller sizes, or halve the need with --in-place-only",
        };
        memory::check_room(bytes, world.local_size(), advice)?;
        Ok(sizes)
    }
}
