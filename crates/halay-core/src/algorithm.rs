//! The names of the allreduce algorithms.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An allreduce algorithm, as `HALAY_ALGO` names it. `halay-schedule` builds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    /// Whole buffers swapped in pairs, at doubling distances.
    Exchange,
    /// Reduce-scatter and allgather, each in a logarithmic number of rounds.
    Circulant,
    /// Reduce-scatter and allgather around a ring.
    Ring,
    /// Half of the data up and down each of two binary trees.
    Tree,
    /// Everything up and down one wide tree.
    Star,
    /// Rings within hosts around a ring of hosts.
    TwoLevel,
}

impl Algorithm {
    /// Every algorithm, in the order of their discriminants.
    pub const ALL: &[Algorithm] = &[
        Algorithm::Exchange,
        Algorithm::Circulant,
        Algorithm::Ring,
        Algorithm::Tree,
        Algorithm::Star,
        Algorithm::TwoLevel,
    ];

    /// The name that users write.
    pub const fn name(self) -> &'static str {
        match self {
            Algorithm::Exchange => "exchange",
            Algorithm::Circulant => "circulant",
            Algorithm::Ring => "ring",
            Algorithm::Tree => "tree",
            Algorithm::Star => "star",
            Algorithm::TwoLevel => "two-level",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
