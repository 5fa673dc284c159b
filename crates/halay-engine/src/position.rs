//! Calls that are named after their place in an order, as Python's calls with no name are.
//!
//! Equal numbers mean the same call only while ranks count alike. Two things make them count
//! apart: a call that one rank refuses, and threads that race for numbers.
//!
//! So each such call carries a *position*: digests of its thread, of its call site and of the
//! refusals just before it. The root compares the positions, and fails the job if the ranks may be
//! counting different calls.

use halay_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::Claim;

/// How a rank came to give a call its number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The same on all ranks for threads that have the same job.
    pub thread: u64,
    /// A digest of where the program made the call. Ranks may make one call in different places.
    pub site: u64,
    /// A digest of the sites of the calls that this rank has refused since its last number, or 0.
    pub refusals: u64,
    /// Whether one of those was made in the same place.
    pub is_at_refused_site: bool,
}

/// The error, if the `claims` under one number may be for different calls.
///
/// After a refusal, the other ranks either never made that call, or are in it now. They cannot be in
/// it if all are at one site, and it was made at another.
pub fn check_positions(claims: &[Claim], label: impl Fn(usize) -> String) -> Result<(), Error> {
    let all = || {
        claims
            .iter()
            .filter_map(|claim| Some((**claim.request.position.as_ref()?, claim.ranks.first()?)))
    };
    let Some((most, rank)) = all().max_by_key(|(position, _)| position.refusals) else {
        return Ok(());
    };
    if let Some((_, other)) = all().find(|(position, _)| position.thread != most.thread) {
        let [first, second] = [rank.min(other), rank.max(other)].map(label);
        let message = format!(
            "{first} and {second} made this call in different threads, and calls with no name \
             match by their order alone; name them, or give each thread a process set or group"
        );
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    let are_alike = all().all(|(position, _)| position.refusals == most.refusals);
    let have_all_moved_on =
        all().all(|(position, _)| position.site == most.site && !position.is_at_refused_site);
    if are_alike || have_all_moved_on {
        return Ok(());
    }
    let message = format!(
        "{} went on after its arguments for a call were refused, and other ranks may still be in \
         that call; correct the arguments, or name the calls",
        label(rank)
    );
    Err(Error::new(ErrorKind::Mismatch, message).blaming(rank))
}

/// Makes all positions equal, and merges the claims that differed in nothing else.
pub(crate) fn merge_positions(claims: Vec<Claim>) -> Vec<Claim> {
    let mut merged = Vec::with_capacity(claims.len());
    for mut claim in claims {
        claim.request.position = claim.request.position.map(|_| Box::default());
        claim.add_to(&mut merged);
    }
    merged
}
