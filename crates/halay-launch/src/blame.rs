//! Picks the rank at fault from ranks that blame each other.

use std::collections::{BTreeMap, BTreeSet};

use halay_core::RankSet;
use halay_core::launcher_connection::FailureReport;

/// The rank that most complaints of a lost peer concern, as their author or their subject, and a
/// complaint to quote. Of the two sides of a broken network, the smaller is thus at fault. A tie
/// goes to a rank that is silent, then to one that is `expendable`, then to the highest.
pub fn suspect(
    complaints: &BTreeMap<usize, FailureReport>,
    expendable: impl Fn(usize) -> bool,
) -> Option<(usize, &FailureReport)> {
    let of_losses = || complaints.iter().filter(|(_, said)| said.is_of_loss());
    let mut counts = BTreeMap::<usize, usize>::new();
    for (&author, complaint) in of_losses() {
        for rank in BTreeSet::from_iter(complaint.blamed.iter().copied().chain([author])) {
            *counts.entry(rank).or_default() += 1;
        }
    }
    let weight = |&(rank, count): &(usize, usize)| {
        (count, !complaints.contains_key(&rank), expendable(rank), rank)
    };
    let (rank, _) = counts.into_iter().max_by_key(weight)?;
    let against = of_losses().map(|(_, said)| said).find(|said| said.blamed.contains(&rank));
    Some((rank, against.or(complaints.get(&rank))?))
}

/// A call that passed `HALAY_STALL_TIMEOUT`. Every rank that was in a call then says so, which
/// leaves the ranks that were not.
#[derive(Default)]
pub struct Stall {
    /// The members of the sets in which ranks waited.
    awaited: RankSet,
    waiting: BTreeSet<usize>,
    pub text: String,
}

impl Stall {
    pub fn add(&mut self, rank: usize, among: &RankSet, text: String) {
        self.awaited.merge(among);
        self.waiting.insert(rank);
        self.text = text;
    }

    pub fn was_waiting(&self, rank: usize) -> bool {
        self.waiting.contains(&rank)
    }

    pub fn absentees(&self) -> impl Iterator<Item = usize> {
        self.awaited.iter().filter(|rank| !self.waiting.contains(rank))
    }
}

#[cfg(test)]
mod tests {
    use halay_core::launcher_connection::FailureKind;

    use super::*;

    fn suspect_of(pairs: &[(usize, usize)], expendable: usize) -> Option<(usize, String)> {
        let complain = |&(author, blamed): &(usize, usize)| {
            let text = format!("{author} lost {blamed}");
            (author, FailureReport { kind: FailureKind::Unreached, blamed: vec![blamed], text })
        };
        let complaints = pairs.iter().map(complain).collect();
        suspect(&complaints, |rank| rank == expendable)
            .map(|(rank, said)| (rank, said.text.clone()))
    }

    #[test]
    fn the_smaller_side_is_at_fault() {
        let cut = [(0, 1), (1, 0), (2, 0), (3, 0)];
        assert_eq!(suspect_of(&cut, 9), Some((0, "1 lost 0".into())));
        let two_ranks_cut = [(0, 3), (1, 3), (2, 3), (3, 0), (4, 0)];
        assert_eq!(suspect_of(&two_ranks_cut, 9), Some((3, "0 lost 3".into())));
    }

    #[test]
    fn ties_go_to_the_silent_then_the_expendable_then_the_highest() {
        assert_eq!(suspect_of(&[(1, 0)], 1).unwrap().0, 0);
        assert_eq!(suspect_of(&[(1, 0), (0, 1)], 0).unwrap().0, 0);
        assert_eq!(suspect_of(&[(1, 0), (0, 1)], 9).unwrap().0, 1);
        assert_eq!(suspect_of(&[], 0), None);
    }
}
