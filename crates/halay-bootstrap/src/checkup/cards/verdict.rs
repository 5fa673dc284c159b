//! One verdict for each host.

use halay_core::text::plain;
use serde::Serialize;

use super::faults::{Fault, Faults, Kind};
use super::networks::Networks;
use super::{Host, State, Survey};
use crate::checkup::{Finding, Level};

const CHECK: &str = "cards";
/// For one host. The rest are only counted.
const MAX_FAULTS_SHOWN: usize = 4;

/// What a survey says about one host.
pub struct Verdict {
    /// The rank that speaks for it.
    pub rank: usize,
    /// The verdict in words, at the level of the worst fault.
    pub finding: Finding,
    /// The cards that are up or have a fault.
    pub cards: Vec<CardReport>,
    /// The ranks that speak for the hosts to which some fault slows its traffic.
    pub slowed_to: Vec<usize>,
}

/// The field names are JSON keys, on which users rely.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct CardReport {
    pub name: String,
    pub mtu_bytes: Option<u32>,
    /// The best to any other host.
    pub send_gbits_s: Option<f64>,
    /// The best from any other host.
    pub receive_gbits_s: Option<f64>,
    pub faults: Vec<Kind>,
}

impl Survey {
    /// In the order of the hosts.
    pub fn verdicts(&self) -> Vec<Verdict> {
        let networks = Networks::of(self);
        let Faults { mut all, slowed, .. } = Faults::find(self, &networks);
        all.sort_by_key(|fault| (fault.host, fault.kind));
        let verdict = |(at, host): (usize, &Host)| {
            let faults = &all[all.partition_point(|fault| fault.host < at)..];
            let faults = &faults[..faults.partition_point(|fault| fault.host == at)];
            let report = |name: &String, mtu_bytes, [send_gbits_s, receive_gbits_s]: [_; 2]| {
                let own = faults.iter().filter(|fault| fault.card == *name);
                let mut faults: Vec<_> = own.map(|fault| fault.kind).collect();
                faults.dedup();
                CardReport { name: name.clone(), mtu_bytes, send_gbits_s, receive_gbits_s, faults }
            };
            let (mut cards, mut working) = (Vec::new(), Vec::new());
            for (place, card) in host.cards.iter().enumerate() {
                let member = networks.cards.get(&(at, place));
                let rates = member.map(|member| member.best_gbits_s(self)).unwrap_or_default();
                let report = report(&card.name, card.mtu_bytes, rates);
                if member.is_some_and(|member| member.works()) && report.faults.is_empty() {
                    working.push(&*card.name);
                }
                cards.extend(
                    (card.state == State::Up || !report.faults.is_empty()).then_some(report),
                );
            }
            let missing = faults.iter().filter(|fault| fault.kind == Kind::Missing);
            cards.extend(missing.map(|fault| report(&fault.card, None, [None; 2])));
            let others = self.hosts.iter().enumerate();
            let others = others.filter(|&(other, _)| slowed.contains(&[at, other]));
            Verdict {
                rank: host.rank,
                finding: in_words(host, faults, &working).on(&host.name),
                cards,
                slowed_to: others.map(|(_, other)| other.rank).collect(),
            }
        };
        self.hosts.iter().enumerate().map(verdict).collect()
    }
}

/// `faults` has the worst first, and `working` names the cards that have none.
fn in_words(host: &Host, faults: &[Fault], working: &[&str]) -> Finding {
    let worst = faults.first().map(|fault| fault.kind).filter(|kind| kind.level() > Level::Ok);
    let faults = faults.iter().filter(|fault| worst.is_none() || fault.kind.level() > Level::Ok);
    let mut parts: Vec<_> = faults.map(|fault| format!("{} {}", fault.card, fault.what)).collect();
    if parts.len() > MAX_FAULTS_SHOWN {
        let more = parts.split_off(MAX_FAULTS_SHOWN).len();
        parts.push(format!("and {more} more"));
    }
    parts.extend(host.unchecked.iter().map(|why| format!("its interfaces were not tried: {why}")));
    match working {
        _ if worst.is_some() => {}
        [] if parts.is_empty() => parts.push("it has no card that a job would stripe over".into()),
        [] => {}
        [one] => parts.insert(0, format!("{one} works")),
        [most @ .., last] => parts.insert(0, format!("{} and {last} work", most.join(", "))),
    }
    // Any byte may be in an interface's name.
    let what = plain(&parts.join("; "));
    match worst {
        Some(kind) => Finding { level: kind.level(), ..Finding::warning(CHECK, what, kind.fix()) },
        None if host.unchecked.is_some() => {
            Finding::warning(CHECK, what, "this check needs one more free port on the host")
        }
        None => Finding::ok(CHECK, what),
    }
}
