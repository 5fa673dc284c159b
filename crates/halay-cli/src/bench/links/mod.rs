//! `halay bench links`: the bandwidth between every two hosts, in each direction, and a verdict on
//! each host's cards.

mod cards;
mod heat_map;
mod matrix;
mod ports;
mod trial;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use halay::{Op, World};
use halay_bootstrap::checkup::Group;
use halay_bootstrap::checkup::cards::{Survey, Verdict, partner, rounds};
use halay_bootstrap::{Environment, verbs};
use halay_core::settings::Settings;
use matrix::{Cell, Host, Matrix};

use super::options::Options;
use super::plot;
use super::session::Session;
use crate::failure::Failure;
use crate::rdma::{Placed, Ports, survey_ports};

/// Every rank holds the whole matrix.
const MAX_HOSTS: usize = 1024;

/// The flags of other benchmarks that mean nothing here.
const UNUSED_FLAGS: [&str; 6] = ["algo", "average", "blocking", "fresh", "iters", "min_busbw"];

#[derive(clap::Args)]
#[command(after_long_help = super::help::LINKS)]
#[command(mut_args = |flag| match UNUSED_FLAGS.contains(&flag.get_id().as_str()) {
    true => flag.hide(true),
    false => flag,
})]
pub struct Arguments {
    /// Exit with 1 if any direction is slower than this
    #[arg(long, value_name = "Gbit/s", value_parser = bandwidth)]
    min_gbps: Option<f64>,

    /// Draw the matrix as a heat map
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    pub options: Options,
}

pub fn run(session: &Session, arguments: &Arguments) -> Result<(), Failure> {
    let (world, options) = (&session.world, &arguments.options);
    let hosts = hosts(world);
    session.together(check(arguments, hosts.len()))?;
    session.on_rank_0(|| arguments.plot.as_ref().map_or(Ok(()), |path| plot::check(path, 0)))?;

    session.comment(&format!(
        "# Halay {}: bandwidth from the host of each row to that of each column, {} hosts\n\
         # Median of {} repeats of {} ms, one direction at a time\n#",
        env!("CARGO_PKG_VERSION"),
        hosts.len(),
        options.timing.repeats,
        options.timing.repeat_ms,
    ))?;
    let (survey, trials) = session.together(survey(world, options))?;
    let trials = world.gather_values(&trials, 0)?.unwrap_or_default().concat();
    let (verdicts, floor) = (survey.verdicts(), arguments.min_gbps);
    let matrix = measure(session, options, hosts, &verdicts)?;
    let text = session.on_rank_0(|| match options.json {
        true => [matrix.json(floor), ports::json(&survey.hosts, &trials), cards::json(&verdicts)]
            .into_iter()
            .collect::<Result<String, _>>()
            .map_err(Failure::failed),
        false => {
            Ok(matrix.text(floor) + &ports::text(&survey.hosts, &trials) + &cards::text(&verdicts))
        }
    })?;
    session.print(&text.unwrap_or_default())?;
    session.on_rank_0(|| {
        arguments.plot.as_ref().map_or(Ok(()), |path| heat_map::write(path, &matrix, floor))?;
        matrix.check(floor).and_then(|()| cards::check(&verdicts))
    })?;
    Ok(())
}

fn check(arguments: &Arguments, hosts: usize) -> Result<(), Failure> {
    let Options { algo, min_busbw, timing, .. } = &arguments.options;
    let times_calls =
        timing.iters.is_some() || timing.average.is_some() || timing.blocking.is_some();
    let refusal = if algo.is_some() || min_busbw.is_some() || timing.fresh || times_calls {
        "`bench links` takes no -a, -n, -z, --algo, --fresh or --min-busbw; see --min-gbps and --repeat-ms".into()
    } else if hosts < 2 {
        "`bench links` needs two hosts or more, and all ranks are on one; name them with -H".into()
    } else if hosts > MAX_HOSTS {
        format!(
            "`bench links` takes at most {MAX_HOSTS} hosts, not {hosts}; measure them in groups"
        )
    } else if arguments.plot.is_some() && hosts > heat_map::MAX_HOSTS {
        format!("--plot draws at most {} hosts, not {hosts}; use --json", heat_map::MAX_HOSTS)
    } else {
        return Ok(());
    };
    Err(Failure::usage(refusal))
}

/// The lowest rank on each host speaks for it.
fn hosts(world: &World) -> Vec<Host> {
    let speakers = (0..world.size()).filter(|&rank| world.host_of(rank) == Some(rank));
    Host::list(speakers.map(|rank| (rank, world.host_name(rank).unwrap_or_default())))
}

/// Pairs with no host in common are measured at the same time.
fn measure(
    session: &Session,
    options: &Options,
    hosts: Vec<Host>,
    verdicts: &[Verdict],
) -> halay::Result<Matrix> {
    let (world, count) = (&session.world, hosts.len());
    let own = hosts.iter().position(|host| host.rank == world.rank());
    let mut cells = vec![Cell::default(); count * count];
    session.progress.set_length(rounds(count) as u64);
    for round in 0..rounds(count) {
        if let Some((own, other)) = own.and_then(|own| Some((own, partner(own, round, count)?))) {
            for sender in [own.min(other), own.max(other)] {
                if sender == own {
                    trial::serve(world, hosts[other].rank)?;
                } else {
                    cells[other * count + own] =
                        trial::draw(world, hosts[other].rank, &options.timing)?;
                }
            }
        }
        world.barrier()?;
        session.progress.inc(1);
    }
    session.progress.finish_and_clear();
    let mut figures: Vec<f64> = cells.iter().flat_map(Cell::figures).collect();
    world.allreduce(&mut figures, Op::Max)?;
    let cells = figures.as_chunks().0.iter().map(Cell::from_figures).collect();
    let slowed = verdicts.iter().flat_map(|from| from.slowed_to.iter().map(|&to| [from.rank, to]));
    Ok(Matrix::new(hosts, cells, &slowed.collect()))
}

/// Tries every card and port alone. The trials are those of the ports that this rank sent from.
fn survey(world: &World, options: &Options) -> Result<(Survey, Vec<Placed>), Failure> {
    let exchange = Box::new(|own: &[u8]| {
        Ok(world.allgather(own).map_err(io::Error::other)?.parts().map(<[u8]>::to_vec).collect())
    });
    let group = Group { rank: world.rank(), size: world.size(), exchange };
    let environment = Environment::of_this_process();
    let chosen = options.transport.iter().map(|list| ("HALAY_TRANSPORT".to_owned(), list.clone()));
    let settings = Settings::parse(environment.0.iter().cloned().chain(chosen))?;
    let survey = group.survey_cards(&settings, &environment, MAX_HOSTS, |_| false);
    let mut survey = survey.map_err(Failure::failed)?;

    let speaks = survey.hosts.iter().any(|host| host.rank == world.rank());
    let opened =
        (speaks && settings.transports.verbs).then(|| verbs::survey(&settings, &environment, 2));
    let ports = opened.and_then(Result::ok).map(|(rdma, verdicts)| Ports(rdma.ok(), verdicts));
    let duration = Some(Duration::from_millis(options.timing.repeat_ms.into()));
    let trials =
        survey_ports(world, &group, &mut survey, &ports.unwrap_or_default(), MAX_HOSTS, duration);
    Ok((survey, trials.map_err(Failure::failed)?))
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected gigabits a second, such as 9.5")
}
