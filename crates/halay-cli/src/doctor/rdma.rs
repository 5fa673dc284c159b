//! Whether each host's RDMA ports open, and which reach those of another host.

use halay_bootstrap::checkup::Finding;
use halay_bootstrap::checkup::cards::Survey;
use halay_bootstrap::{Environment, verbs};
use halay_core::settings::Settings;
use halay_verbs::{Trial, Verdict};

use crate::rdma::{Placed, Ports};

const CHECK: &str = "rdma";

/// The host's open ports, and what there is to say about them. A host with no device has neither,
/// unless RDMA is demanded.
pub fn open(settings: &Settings, environment: &Environment, ranks: usize) -> (Ports, Vec<Finding>) {
    if !settings.transports.verbs {
        return (Ports::default(), Vec::new());
    }
    let (rdma, verdicts) = match verbs::survey(settings, environment, ranks) {
        Ok(surveyed) => surveyed,
        Err(why) => {
            return (
                Ports::default(),
                vec![Finding::problem("settings", why, "correct or unset it")],
            );
        }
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
    (Ports(rdma.ok(), verdicts), finding.into_iter().collect())
}

/// Says which ports reach which on the first later host that this one met. The verdict on the cards
/// says which are at fault.
pub fn describe_reach(survey: &Survey, placed: &[Placed]) -> Option<Finding> {
    let &(own, other, _) = placed.iter().find(|(own, other, _)| own < other)?;
    let trials: Vec<_> = placed.iter().filter(|it| it.1 == other).map(|it| &it.2).collect();
    let what = reach(&trials, &survey.hosts[other].name);
    Some(Finding::ok("rdma reach", what).on(&survey.hosts[own].name))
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

fn reach(trials: &[&Trial], other: &str) -> String {
    let mut ports: Vec<_> = trials.iter().map(|trial| &trial.from).collect();
    ports.sort_unstable();
    ports.dedup();
    let account = |port: &String| {
        let own = || trials.iter().filter(move |trial| trial.from == *port);
        let reached: Vec<_> =
            own().filter(|trial| trial.outcome.is_ok()).map(|trial| trial.to.as_str()).collect();
        match own().find_map(|trial| trial.outcome.as_ref().err()).filter(|_| reached.is_empty()) {
            Some(why) => format!("{port} reaches no port of {other} ({why})"),
            None => format!("{port} reaches {} of {other}", reached.join(", ")),
        }
    };
    ports.into_iter().map(account).collect::<Vec<_>>().join("; ")
}

fn as_warning(finding: Finding) -> Finding {
    Finding { level: halay_bootstrap::checkup::Level::Warning, ..finding }
}
