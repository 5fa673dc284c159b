//! What a rank asks for under a name, and how to say that ranks asked for different things.

use std::sync::Arc;

use halay_core::{DType, Op, RankSet};
use serde::{Deserialize, Serialize};

/// The most different requests that a message lists.
const CLAIMS_SHOWN: usize = 8;

/// A tensor's name.
pub type Name = Arc<str>;

/// All that ranks must agree on about an allreduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The type of the elements.
    pub dtype: DType,
    /// How they combine.
    pub op: Op,
    /// How many there are.
    pub count: u64,
}

/// A request, and the ranks that made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// What was asked for.
    pub request: Request,
    /// Who asked.
    pub ranks: RankSet,
}

/// Says who sent what: `ranks disagree on the length: 8 on ranks 0-2; 9 on rank 3`.
pub fn describe_disagreement(claims: &[Claim]) -> String {
    type Field = (&'static str, fn(&Request) -> String);
    const FIELDS: [Field; 3] = [
        ("length", |request| request.count.to_string()),
        ("type", |request| request.dtype.to_string()),
        ("operation", |request| request.op.to_string()),
    ];
    let differs = |(_, show): &&Field| {
        claims.windows(2).any(|pair| show(&pair[0].request) != show(&pair[1].request))
    };
    let (names, shows): (Vec<_>, Vec<_>) = FIELDS.iter().filter(differs).copied().unzip();

    let mut claims: Vec<_> = claims.iter().collect();
    claims.sort_by_key(|claim| claim.ranks.first());
    let mut listed: Vec<_> = (claims.iter().take(CLAIMS_SHOWN))
        .map(|claim| {
            let values: Vec<_> = shows.iter().map(|show| show(&claim.request)).collect();
            format!("{} on {}", values.join(", "), claim.ranks)
        })
        .collect();
    if claims.len() > CLAIMS_SHOWN {
        listed.push(format!("and {} more", claims.len() - CLAIMS_SHOWN));
    }
    format!("ranks disagree on the {}: {}", names.join(" and "), listed.join("; "))
}
