//! Counting who has asked for what under one name, at one rank of the tree.
//!
//! A rank's *reporters* are itself and its children. Each speaks for a run of ranks.

use std::ops::Range;
use std::sync::Arc;

use halay_core::RankSet;

use crate::message::Subject;
use crate::{Arrival, Claim, Entry, Name};

/// One bit for each reporter. The tree gives no rank as many as 64.
pub type Reporters = u64;

#[derive(Default)]
pub struct Tally {
    pub heard: Reporters,
    pub latest: Arrival,
    /// This rank's own, if it has submitted.
    pub priority: i32,
    /// The first unanimous report, and all who made it. Nothing else is needed when all agree.
    usual: Option<(Arc<Entry>, Reporters)>,
    others: Vec<Claim>,
}

impl Tally {
    /// `spans` has the ranks of each reporter.
    pub fn add(&mut self, reporter: usize, subject: Subject<Arc<Entry>>, spans: &[Range<usize>]) {
        self.heard |= 1 << reporter;
        match (subject, &mut self.usual) {
            (Subject::Unanimous(entry), None) => self.usual = Some((entry, 1 << reporter)),
            (Subject::Unanimous(entry), Some((usual, backers)))
                if usual.request == entry.request =>
            {
                *backers |= 1 << reporter;
            }
            (Subject::Unanimous(entry), _) => {
                self.claim(Claim {
                    request: entry.request.clone(),
                    ranks: spans[reporter].clone().into(),
                });
            }
            (Subject::Mixed(_, claims), _) => {
                claims.into_iter().for_each(|claim| self.claim(claim))
            }
        }
    }

    pub fn close(mut self, name: Name, spans: &[Range<usize>]) -> Subject<Arc<Entry>> {
        if let Some((entry, backers)) = self.usual.take() {
            if backers.count_ones() as usize == spans.len() {
                return Subject::Unanimous(entry);
            }
            let mut ranks = RankSet::default();
            for (_, span) in spans.iter().enumerate().filter(|(bit, _)| backers >> bit & 1 == 1) {
                ranks.merge(&span.clone().into());
            }
            self.claim(Claim { request: entry.request.clone(), ranks });
        }
        Subject::Mixed(name, self.others)
    }

    fn claim(&mut self, claim: Claim) {
        claim.add_to(&mut self.others);
    }
}
