//! Whether each host's RDMA ports open, and which reach those of the next host.

use std::io;

use halay::World;
use halay_bootstrap::checkup::Finding;
use halay_bootstrap::{Environment, verbs};
use halay_core::settings::Settings;
use halay_verbs::{Rdma, Trial, Verdict};

use crate::rdma::{speakers, try_ports};

const CHECK: &str = "rdma";

/// The host's open ports, and what there is to say about them. A host with no device has neither,
/// unless RDMA is demanded.
pub fn open(
    settings: &Settings,
    environment: &Environment,
    ranks: usize,
) -> (Option<Rdma>, Vec<Finding>) {
    if !settings.transports.verbs {
        return (None, Vec::new());
    }
    let (rdma, verdicts) = match verbs::survey(settings, environment, ranks) {
        Ok(surveyed) => surveyed,
        Err(why) => return (None, vec![Finding::problem("settings", why, "correct or unset it")]),
    };
    let lack = |why: &str| {
        Finding::of_error(CHECK, format_args!("it has no RDMA: {why}"), "see `halay info`")
    };
    let finding = match &rdma {
        Ok(_) => Some(Finding::ok(CHECK, describe(&verdicts))),
        Err(absence) if !settings.transports.tcp => Some(lack(&absence.why)),
        Err(absence) if absence.is_surprising => Some(as_warning(lack(&absence.why))),
        Err(absence) => (!verdicts.is_empty())
            .then(|| Finding::ok(CHECK, format_args!("not used: {}", absence.why))),
    };
    (rdma.ok(), finding.into_iter().collect())
}

/// Each host meets the one before it and the one after, and reports on the latter.
pub fn try_paths(world: &World, rdma: Option<&Rdma>) -> io::Result<Option<Finding>> {
    let speakers = speakers(world);
    let Some(place) = speakers.iter().position(|&rank| rank == world.rank()) else {
        return Ok(None);
    };
    let (mut neighbours, mut found) = ([place + 1, place.wrapping_sub(1)], None);
    neighbours.rotate_left(place % 2);
    for &peer in neighbours.iter().filter_map(|&other| speakers.get(other)) {
        let trials = try_ports(world, rdma, peer, None)?;
        if peer > world.rank() && !trials.is_empty() {
            let name = |rank| world.host_name(rank).unwrap_or_default().escape_debug().to_string();
            found = Some(judge(&trials, &name(peer)).on(&name(world.rank())));
        }
    }
    Ok(found)
}

fn describe(verdicts: &[Verdict]) -> String {
    let describe = |Verdict { port, gids, .. }: &Verdict| match gids {
        Ok(_) => format!(
            "{} opens ({}, {} Gbit/s)",
            port.name(),
            port.layer,
            f64::from(port.mbits_s) / 1e3
        ),
        Err(why) => format!("{} is skipped: {why}", port.name()),
    };
    verdicts.iter().map(describe).collect::<Vec<_>>().join("; ")
}

/// Many fabrics join only some pairs, so it takes a port that reaches nothing to make a warning.
fn judge(trials: &[Trial], other: &str) -> Finding {
    let mut ports: Vec<_> = trials.iter().map(|trial| &trial.from).collect();
    ports.sort_unstable();
    ports.dedup();
    let mut is_any_cut_off = false;
    let account = |port: &String| {
        let own = || trials.iter().filter(move |trial| trial.from == *port);
        let reached: Vec<_> =
            own().filter(|trial| trial.outcome.is_ok()).map(|trial| trial.to.as_str()).collect();
        is_any_cut_off |= reached.is_empty();
        match own().find_map(|trial| trial.outcome.as_ref().err()).filter(|_| reached.is_empty()) {
            Some(why) => format!("{port} reaches no port of {other} ({why})"),
            None => format!("{port} reaches {} of {other}", reached.join(", ")),
        }
    };
    let what = ports.into_iter().map(account).collect::<Vec<_>>().join("; ");
    match is_any_cut_off {
        true => Finding::warning(
            "rdma reach",
            what,
            "check the cable, address and partition of such a port, or leave it out with HALAY_HCA",
        ),
        false => Finding::ok("rdma reach", what),
    }
}

fn as_warning(finding: Finding) -> Finding {
    Finding { level: halay_bootstrap::checkup::Level::Warning, ..finding }
}
