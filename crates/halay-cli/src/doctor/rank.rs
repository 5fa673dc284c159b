//! One rank's part in a check-up.

use std::ffi::OsString;
use std::path::Path;
use std::{env, io};

use halay::{Builder, Op, World};
use halay_bootstrap::checkup::cards::{CardReport, Verdict, readable_rate};
use halay_bootstrap::checkup::{Exchange, Finding, Group, Level};
use halay_bootstrap::{Agent, Environment};
use halay_core::settings::Settings;
use halay_core::text::plain;

use super::report::Report;
use super::{gpu, host, program, rdma};
use crate::failure::Failure;
use crate::rdma::survey_ports;

const ALLREDUCE_ELEMENTS: usize = 1 << 20;
/// The checks whose problems would only show again if the ranks tried to meet.
const BLOCKING: [&str; 5] = ["settings", "interfaces", "ports", "reach", "transfer"];
/// Each host's cards are tried with those of at most this many others.
const CARD_ROUNDS: usize = 5;
/// Unless the user has chosen. All ranks are running, so there is no one to wait for.
const START_TIMEOUT_S: u32 = 30;

pub fn examine(
    command: &[OsString],
    directory: Option<&Path>,
    report: Report,
) -> Result<(), Failure> {
    let environment = Environment::of_this_process();
    let (settings, mut found) = read_settings(&environment);
    found.extend(directory.and_then(program::check_directory));

    // Other launchers carry no notes, so under them the ranks must meet before all else.
    let agent = settings
        .rank
        .zip(settings.size)
        .and_then(|(rank, size)| Some((Agent::of(&environment, rank)?, rank, size)));
    let met = agent.is_none().then(meet);
    let (rank, size, exchange): (_, _, Exchange) = match (&agent, &met) {
        (Some((agent, rank, size)), _) => (*rank, *size, Box::new(|own| agent.gather(*size, own))),
        (_, Some(Ok(world))) => (world.rank(), world.size(), Box::new(|own| gather(world, own))),
        _ => (0, 1, Box::new(|own| Ok(vec![own.to_vec()]))),
    };
    let group = Group { rank, size, exchange };
    let (ports, about_ports) = rdma::open(&settings, &environment, size);
    found.extend(about_ports);
    let all = check_all(&group, &settings, &environment, command, found).and_then(|mut all| {
        let blocks =
            |found: &&Finding| found.level == Level::Problem && BLOCKING.contains(&&*found.check);
        let is_blocked = all.iter().any(|found| blocks(&found));
        // A host that is cut off has its verdict already.
        let is_cut_off = |host: &str| {
            all.iter().filter(blocks).any(|found| found.host == host && found.check != "settings")
        };
        let mut survey = group.survey_cards(&settings, &environment, CARD_ROUNDS, is_cut_off)?;
        if (size > 1 && !is_blocked) || matches!(met, Some(Err(_))) {
            let world = met.clone().unwrap_or_else(meet);
            let summed = try_allreduce(&group, world.clone())?;
            if let Some(world) =
                world.ok().filter(|_| summed.iter().all(|found| found.level == Level::Ok))
            {
                let trials = survey_ports(&world, &group, &mut survey, &ports, CARD_ROUNDS, None)?;
                let reached = group.gather(&rdma::describe_reach(&survey, &trials))?;
                all.extend(reached.into_iter().flatten());
            }
            all.extend(summed);
        }
        let verdicts = survey.verdicts();
        all.extend(verdicts.iter().filter_map(describe_rates));
        all.extend(verdicts.into_iter().map(|verdict| verdict.finding));
        Ok(all)
    });
    let all = all.map_err(|cause| {
        Failure::failed(format!("the check-up broke off: {cause}")).on_rank(rank)
    })?;
    // Some launchers kill every rank when one fails, so only the one that prints may.
    if rank == 0 { report.print(&all).and_then(|()| report.conclude(&all)) } else { Ok(()) }
}

fn check_all(
    group: &Group,
    settings: &Settings,
    environment: &Environment,
    command: &[OsString],
    mut found: Vec<Finding>,
) -> io::Result<Vec<Finding>> {
    found.extend(program::check_versions(group)?);
    found.extend(program::check_command(group, command)?);
    found.extend(host::check(group.size));
    found.extend(gpu::check(group, settings)?);
    group.examine(settings, environment, found)
}

fn describe_rates(verdict: &Verdict) -> Option<Finding> {
    let describe = |card: &CardReport| {
        let [sent, received] = [card.send_gbits_s?, card.receive_gbits_s?].map(readable_rate);
        let mtu = card.mtu_bytes.map(|bytes| format!(" (MTU {bytes})")).unwrap_or_default();
        Some(format!("{}{mtu} sends {sent} and receives {received}", plain(&card.name)))
    };
    let all: Vec<_> = verdict.cards.iter().filter_map(describe).collect();
    (!all.is_empty()).then(|| Finding::ok("rates", all.join("; ")).on(&verdict.finding.host))
}

/// A bad value is reported and left out, so that the other checks can go on.
fn read_settings(environment: &Environment) -> (Settings, Vec<Finding>) {
    let (mut usable, mut found) = (Vec::new(), Vec::new());
    for variable in &environment.0 {
        match Settings::parse([variable.clone()]) {
            Ok(_) => usable.push(variable.clone()),
            Err(error) => found.push(Finding::problem("settings", error, "correct or unset it")),
        }
    }
    let settings = Settings::parse(usable).unwrap_or_default();
    found.extend(
        settings
            .warnings
            .iter()
            .map(|warning| Finding::warning("settings", warning, "correct or unset it")),
    );
    (settings, found)
}

fn meet() -> halay::Result<World> {
    let builder = Builder::new().set("HALAY_LOG", "off");
    match env::var_os("HALAY_START_TIMEOUT").or_else(|| env::var_os("HOROVOD_START_TIMEOUT")) {
        Some(_) => builder.init(),
        None => builder.set("HALAY_START_TIMEOUT", START_TIMEOUT_S).init(),
    }
}

fn gather(world: &World, own: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    Ok(world.allgather(own).map_err(io::Error::other)?.parts().map(<[u8]>::to_vec).collect())
}

/// The last word: what a job does, as a job does it.
fn try_allreduce(group: &Group, world: halay::Result<World>) -> io::Result<Vec<Finding>> {
    let size = group.size as u32;
    let summed = world.and_then(|world| {
        let mut data: Vec<u32> =
            (0..ALLREDUCE_ELEMENTS as u32).map(|index| index % 1000 + group.rank as u32).collect();
        world.allreduce(&mut data, Op::Sum)?;
        Ok(data
            .iter()
            .zip(0..)
            .all(|(&sum, index)| sum == index % 1000 * size + size * (size - 1) / 2))
    });
    let own = match summed {
        Ok(true) => {
            Finding::ok("allreduce", format_args!("{size} ranks met, and summed 4 MiB correctly"))
        }
        Ok(false) => Finding::problem(
            "allreduce",
            "a sum was wrong",
            "see whether it follows `halay bench --transport` or --algo",
        ),
        Err(error) => Finding::of_error("allreduce", error, "see the other ranks' output"),
    };
    // Ranks mostly repeat the first failure.
    let all = group.gather(&own)?;
    Ok(vec![all.into_iter().find(|found| found.level == Level::Problem).unwrap_or(own)])
}
