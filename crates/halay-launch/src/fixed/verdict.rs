//! Which ranks are at fault, when those that failed first were only their victims.

use halay_core::RankSet;

use super::FailureAnalysis;
use crate::Outcome;
use crate::blame::suspect;
use crate::outcome::exit_code;

/// The most hosts that a message lists.
const HOSTS_SHOWN: usize = 4;

/// The ranks at fault, if any can be named, and the job's last line.
type Verdict = (RankSet, String);

impl FailureAnalysis<'_> {
    /// If all ranks that still run are at fault, and so will never end.
    pub(super) fn verdict_on_the_rest(&self) -> Option<Verdict> {
        let running = &self.supervisor.running;
        let is_victim =
            |&rank: &usize| self.complaints.contains_key(&rank) || self.stall.was_waiting(rank);
        if running.is_empty() || running.iter().any(is_victim) {
            return None;
        }
        let verdict = match running.len() {
            _ if !self.stall.text.is_empty() => self.verdict_on_stall(),
            1 => self.verdict_on_loss()?,
            _ => return None,
        };
        running.iter().all(|&rank| verdict.0.contains(rank)).then_some(verdict)
    }

    /// If the first rank to fail was only a victim: the verdict, and that rank's status.
    pub(super) fn behind_first_failure(&self) -> Option<(Verdict, u8)> {
        let Some(Ok(Outcome::Failed { rank, status, .. })) = &self.supervisor.result else {
            return None;
        };
        // A rank that has left may be a victim in its turn.
        let (mut rank, mut verdict) = (*rank, None);
        for _ in 0..=self.complaints.len() {
            if self.stall.was_waiting(rank) {
                verdict = Some(self.verdict_on_stall());
                break;
            }
            match self.complaints.get(&rank).map(|said| (said, &said.blamed[..])) {
                Some((said, _)) if said.is_of_loss() => {
                    verdict = self.verdict_on_loss();
                    break;
                }
                Some((said, &[other])) if other != rank => {
                    (rank, verdict) =
                        (other, Some(self.verdict_on([other].into_iter().collect(), &said.text)));
                }
                _ => break,
            }
        }
        Some((verdict?, exit_code(*status)))
    }

    fn verdict_on_loss(&self) -> Option<Verdict> {
        let (suspect, said) = suspect(&self.complaints, |_| false)?;
        Some(match said.blamed[..] {
            [rank] => self.verdict_on([rank].into_iter().collect(), &said.text),
            // During start-up, ranks cannot tell a frozen process from a broken network.
            _ if !self.stopped.is_empty() => {
                let why = format!("it is frozen, stopped by a signal: {}", said.text);
                self.verdict_on(self.stopped.iter().copied().collect(), &why)
            }
            [] => (RankSet::default(), format!("the job failed: {}", said.text)),
            _ => (
                [suspect].into_iter().collect(),
                format!("the network failed first: {}", said.text),
            ),
        })
    }

    fn verdict_on_stall(&self) -> Verdict {
        let absent = self.stall.absentees().filter(|rank| !self.complaints.contains_key(rank));
        let (absent, text) = (RankSet::from_iter(absent), &self.stall.text);
        match absent.first() {
            None => (absent, format!("the ranks waited for each other: {text}")),
            Some(_) => {
                self.verdict_on(absent, &format!("the others waited in vain for a call: {text}"))
            }
        }
    }

    fn verdict_on(&self, ranks: RankSet, why: &str) -> Verdict {
        let cause = format!("{} failed first: {why}", self.label(&ranks));
        (ranks, cause)
    }

    /// With their hosts, if the job was given hosts.
    pub(super) fn label(&self, ranks: &RankSet) -> String {
        let sites =
            self.sites.iter().filter(|site| site.ranks.clone().any(|own| ranks.contains(own)));
        let mut hosts = Vec::from_iter(sites.filter_map(|site| Some(site.host.as_ref()?.name())));
        if hosts.len() > HOSTS_SHOWN {
            hosts.splice(HOSTS_SHOWN.., ["and more"]);
        }
        if hosts.is_empty() { ranks.to_string() } else { format!("{ranks} ({})", hosts.join(", ")) }
    }
}
