//! `halay bench links`: the bandwidth between every two hosts, in each direction.

mod heat_map;
mod matrix;
mod ports;
mod trial;

use std::path::PathBuf;
use std::time::Duration;

use halay::{Op, World};
use halay_bootstrap::{Environment, verbs};
use halay_core::settings::Settings;
use matrix::{Cell, Host, Matrix};

use super::options::Options;
use super::plot;
use super::session::Session;
use crate::failure::Failure;
use crate::rdma::{speakers, try_ports};

/// Every rank holds the whole matrix.
const MAX_HOSTS: usize = 1024;

/// The flags of other benchmarks that mean nothing here.
const UNUSED_FLAGS: [&str; 4] = ["algo", "fresh", "iters", "min_busbw"];

#[derive(clap::Args)]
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
        "# Halay {}: Gbit/s from the host of each row to that of each column, {} hosts\n\
         # Median of {} repeats of {} ms, one direction at a time\n#",
        env!("CARGO_PKG_VERSION"),
        hosts.len(),
        options.timing.repeats,
        options.timing.repeat_ms,
    ))?;
    let matrix = measure(session, options, hosts)?;
    let trials = session.together(measure_ports(world, options, &matrix.hosts))?;
    let trials = world.gather_values(&trials, 0)?.unwrap_or_default().concat();
    let text = session.on_rank_0(|| match options.json {
        true => (matrix.json(arguments.min_gbps))
            .and_then(|hosts| Ok(hosts + &ports::json(&matrix.hosts, &trials)?))
            .map_err(Failure::failed),
        false => Ok(matrix.text(arguments.min_gbps) + &ports::text(&matrix.hosts, &trials)),
    })?;
    session.print(&text.unwrap_or_default())?;
    session.on_rank_0(|| {
        let draw = |path: &PathBuf| heat_map::write(path, &matrix, arguments.min_gbps);
        arguments.plot.as_ref().map_or(Ok(()), draw)?;
        matrix.check(arguments.min_gbps)
    })?;
    Ok(())
}

fn check(arguments: &Arguments, hosts: usize) -> Result<(), Failure> {
    let Options { algo, min_busbw, timing, .. } = &arguments.options;
    let refusal = if algo.is_some() || min_busbw.is_some() || timing.fresh || timing.iters.is_some()
    {
        "`bench links` takes no --algo, --fresh, --iters or --min-busbw; see --min-gbps and --repeat-ms".into()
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
    Host::list(
        speakers(world).into_iter().map(|rank| (rank, world.host_name(rank).unwrap_or_default())),
    )
}

/// Pairs with no host in common are measured at the same time.
fn measure(session: &Session, options: &Options, hosts: Vec<Host>) -> halay::Result<Matrix> {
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
    Ok(Matrix::new(hosts, figures.as_chunks().0.iter().map(Cell::from_figures).collect()))
}

/// The trials that this rank sent in. Ports are shared, so a host meets one other at a time.
fn measure_ports(
    world: &World,
    options: &Options,
    hosts: &[Host],
) -> Result<Vec<ports::Placed>, Failure> {
    let Some(own) = hosts.iter().position(|host| host.rank == world.rank()) else {
        return Ok(Vec::new());
    };
    let environment = Environment::of_this_process();
    let chosen = options.transport.iter().map(|list| ("HALAY_TRANSPORT".to_owned(), list.clone()));
    let settings = Settings::parse(environment.0.iter().cloned().chain(chosen))?;
    let surveyed = settings.transports.verbs.then(|| verbs::survey(&settings, &environment, 2));
    let rdma = surveyed.and_then(|surveyed| surveyed.ok()?.0.ok());
    let (duration, mut all) = (Duration::from_millis(options.timing.repeat_ms.into()), Vec::new());
    for other in (0..rounds(hosts.len())).filter_map(|round| partner(own, round, hosts.len())) {
        let trials = try_ports(world, rdma.as_ref(), hosts[other].rank, Some(duration));
        all.extend(trials.map_err(Failure::failed)?.into_iter().map(|trial| (own, other, trial)));
    }
    Ok(all)
}

fn rounds(hosts: usize) -> usize {
    hosts.next_multiple_of(2) - 1
}

/// A round-robin tournament. The host that would meet itself meets the last, if their number is even.
fn partner(host: usize, round: usize, hosts: usize) -> Option<usize> {
    let circle = rounds(hosts);
    let opposite = (2 * round + circle - host % circle) % circle;
    match host {
        _ if host == circle => Some(round),
        _ if opposite == host => (circle < hosts).then_some(circle),
        _ => Some(opposite),
    }
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected gigabits a second, such as 9.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_meets_every_other_once() {
        for (hosts, host) in (2..10).flat_map(|hosts| (0..hosts).map(move |host| (hosts, host))) {
            let meeting = |round| {
                partner(host, round, hosts)
                    .inspect(|&other| assert_eq!(partner(other, round, hosts), Some(host)))
            };
            let mut met: Vec<_> = (0..rounds(hosts)).filter_map(meeting).chain([host]).collect();
            met.sort_unstable();
            assert_eq!(met, Vec::from_iter(0..hosts));
        }
    }
}
