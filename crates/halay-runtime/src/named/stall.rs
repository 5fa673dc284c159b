//! Reporting named calls that some ranks have not made, and what those ranks wait for instead.

use std::collections::HashMap;
use std::time::Duration;

use halay_core::{Log, RankSet, Result};
use halay_engine::census::Findings;
use halay_engine::{Name, NameTable};

use super::batch::Submitted;
use super::join::Join;
use crate::context::Context;
use crate::waiter::{stall, time_out};

/// The most names that a report lists, on each side.
const NAMES_SHOWN: usize = 4;

#[derive(Default)]
pub struct StallWatch {
    /// No call can be overdue before this.
    due_ns: u64,
    warned_ns: u64,
}

/// A pending name, or a join, and since when.
type Wait<'a> = (u64, Option<&'a Name>);

struct Report {
    /// Finishes the phrase "has waited 60 s".
    awaited: String,
    /// Of the ranks that would say the same, only the lowest does.
    is_spokesman: bool,
}

impl StallWatch {
    /// Warns or fails if it is time to, and returns how long until it may be.
    pub fn check(
        &mut self,
        context: &Context,
        undecided: &NameTable<Option<Submitted>>,
        join: Option<&Join>,
    ) -> Result<Duration> {
        let (settings, now_ns) = (&context.job.settings, context.job.diagnostics.now_ns());
        if now_ns >= self.due_ns {
            let named = undecided
                .iter()
                .filter_map(|(name, call)| Some((call.as_ref()?.time_ns, Some(name))));
            let joined_ns = join.and_then(|join| join.stalled_since(context));
            let waits = || named.clone().chain(joined_ns.map(|since_ns| (since_ns, None)));
            let oldest_ns = waits().map(|(since_ns, _)| since_ns).min().unwrap_or(now_ns);
            let after = |since_ns: u64, limit: Option<Duration>| {
                limit.map_or(u64::MAX, |limit| since_ns.saturating_add(limit.as_nanos() as u64))
            };
            let mut timeout_ns = after(oldest_ns, settings.stall_timeout);
            if now_ns >= timeout_ns.min(after(oldest_ns.max(self.warned_ns), settings.stall_warn)) {
                let waited = Duration::from_nanos(now_ns.saturating_sub(oldest_ns));
                match report(context, waits().collect()) {
                    Some(Report { awaited, .. }) if now_ns >= timeout_ns => {
                        return Err(time_out(context, &stall(context, waited, &awaited)));
                    }
                    Some(Report { awaited, is_spokesman: true }) => {
                        Log(settings.log).warn(stall(context, waited, &awaited));
                    }
                    Some(_) => {}
                    // Every rank has submitted, and the calls only queue behind others.
                    None => timeout_ns = after(now_ns, settings.stall_timeout),
                }
                self.warned_ns = now_ns;
            }
            self.due_ns = timeout_ns.min(after(oldest_ns.max(self.warned_ns), settings.stall_warn));
        }
        Ok(Duration::from_nanos(self.due_ns.saturating_sub(now_ns)))
    }
}

/// Gives `None` if no rank is missing.
fn report(context: &Context, mut own: Vec<Wait>) -> Option<Report> {
    own.sort();
    let findings = context.job.diagnostics.take_census().unwrap_or_default();
    let all: HashMap<_, _> = findings.waits(context.id).collect();
    let sampled: Vec<_> =
        own.iter().filter_map(|(_, name)| Some((*name, *all.get(name)?))).collect();
    if sampled.is_empty() {
        let names: Vec<_> = own.iter().map(|(_, name)| *name).collect();
        let awaited =
            format!("for other ranks to make {}; check that every rank does", list(&names));
        return Some(Report { awaited, is_spokesman: true });
    }

    let joined = all.get(&None).copied().cloned().unwrap_or_default();
    let lacking = |ranks: &RankSet| -> RankSet {
        let lacks = |&rank: &usize| !ranks.contains(rank) && !joined.contains(rank);
        context.members.iter().copied().filter(lacks).collect()
    };
    let (missing, present) = sampled
        .iter()
        .map(|&(_, ranks)| (lacking(ranks), ranks))
        .find(|(missing, _)| missing.first().is_some())?;
    let names: Vec<_> =
        sampled.iter().filter(|(_, ranks)| *ranks == present).map(|(name, _)| *name).collect();
    let awaited = format!(
        "for {missing} to make {}; {}; check that every rank makes the same calls under the same names",
        list(&names),
        alternatives(context, &findings, &missing),
    );
    Some(Report { awaited, is_spokesman: present.first() == Some(context.global(context.rank)) })
}

/// What the `missing` ranks are waiting for that this one is not.
fn alternatives(context: &Context, findings: &Findings, missing: &RankSet) -> String {
    let silent: RankSet = missing.iter().filter(|&rank| !findings.heard.contains(rank)).collect();
    let own = context.global(context.rank);
    let mut theirs: Vec<_> = (findings.waits(context.id))
        .filter(|(name, ranks)| name.is_some() && !ranks.contains(own))
        .filter_map(|(name, ranks)| {
            let among: RankSet = ranks.iter().filter(|&rank| missing.contains(rank)).collect();
            among.first().map(|first| (first, name, among))
        })
        .collect();
    theirs.sort_by_key(|&(first, name, _)| (first, name));
    let mut clauses: Vec<_> = (theirs.chunk_by(|a, b| a.2 == b.2).take(NAMES_SHOWN))
        .map(|run| {
            let names: Vec<_> = run.iter().map(|&(_, name, _)| name).collect();
            format!("{} made {} instead", run[0].2, list(&names))
        })
        .collect();
    clauses.extend(silent.first().map(|_| format!("{silent} did not answer")));
    if clauses.is_empty() {
        "no other named call is pending there".into()
    } else {
        clauses.join("; ")
    }
}

/// As in `the calls "a", "b" and more`.
fn list(names: &[Option<&Name>]) -> String {
    let show = |name: &Option<&Name>| name.map_or("join".into(), |name| format!("{name:?}"));
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(show).collect();
    let more = if names.len() > NAMES_SHOWN { " and more" } else { "" };
    format!("the call{} {}{more}", if names.len() == 1 { "" } else { "s" }, shown.join(", "))
}
