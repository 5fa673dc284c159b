//! Sets of ranks, as messages print them.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A set of ranks, kept as runs so that thousands of neighbours cost a few bytes.
///
/// It prints as `rank 3` or `ranks 0-2, 5`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSet {
    /// First and last rank of each run; sorted, and no two touch.
    runs: Vec<(u32, u32)>,
}

impl RankSet {
    /// Adds every rank of `other`.
    pub fn merge(&mut self, other: &RankSet) {
        self.runs.extend_from_slice(&other.runs);
        self.join_runs();
    }

    /// Whether `rank` is in the set.
    pub fn contains(&self, rank: usize) -> bool {
        let run = self.runs.partition_point(|&(_, last)| (last as usize) < rank);
        self.runs.get(run).is_some_and(|&(first, _)| first as usize <= rank)
    }

    /// The ranks, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|&(first, last)| first as usize..=last as usize)
    }

    /// The lowest rank.
    pub fn first(&self) -> Option<usize> {
        self.runs.first().map(|&(first, _)| first as usize)
    }

    /// The rank, if there is exactly one.
    pub fn only(&self) -> Option<usize> {
        match self.runs[..] {
            [(first, last)] if first == last => Some(first as usize),
            _ => None,
        }
    }

    fn join_runs(&mut self) {
        self.runs.sort_unstable();
        self.runs.dedup_by(|next, run| {
            let touches = next.0 <= run.1.saturating_add(1);
            if touches {
                run.1 = run.1.max(next.1);
            }
            touches
        });
    }
}

impl From<Range<usize>> for RankSet {
    fn from(ranks: Range<usize>) -> Self {
        let run = (!ranks.is_empty()).then(|| (ranks.start as u32, ranks.end as u32 - 1));
        RankSet { runs: run.into_iter().collect() }
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let runs = ranks.into_iter().map(|rank| (rank as u32, rank as u32)).collect();
        let mut set = RankSet { runs };
        set.join_runs();
        set
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.runs.is_empty() {
            return f.write_str("no rank");
        }
        f.write_str(if self.only().is_some() { "rank" } else { "ranks" })?;
        for (index, (first, last)) in self.runs.iter().enumerate() {
            write!(f, "{} {first}", if index == 0 { "" } else { "," })?;
            if last != first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_runs() {
        let mut set = RankSet::from_iter([3]);
        assert_eq!(set.to_string(), "rank 3");
        set.merge(&RankSet::from_iter([7, 0, 1, 1]));
        assert_eq!(set.to_string(), "ranks 0-1, 3, 7");
        set.merge(&RankSet::from_iter([2]));
        assert_eq!(set.to_string(), "ranks 0-3, 7");
        assert!((0..9).filter(|&rank| set.contains(rank)).eq(set.iter()));
    }
}
