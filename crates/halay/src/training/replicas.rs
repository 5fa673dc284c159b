//! Making the ranks' copies of a state agree, and checking that they still do.

use std::collections::BTreeMap;

use halay_core::{DType, Error, ErrorKind, Result};

use crate::ProcessSet;
use crate::checkpoint::{Snapshot, State, restore_or_undo};

/// Gives every rank the `state` of rank `root`, through a copy in host memory.
///
/// It is an ordered call. If the state does not fit on some rank, all get that rank's error, and
/// every state is as it was.
///
/// ```
/// use halay::training::{Sampler, broadcast};
///
/// halay::testing::run(2, |world| {
///     let mut sampler = Sampler::shuffled(100, world.rank() as u64);
///     broadcast(world, &mut sampler, 1).unwrap();
///     assert_eq!(sampler, Sampler::shuffled(100, 1));
/// });
/// ```
pub fn broadcast(ranks: &ProcessSet, state: &mut (impl State + ?Sized), root: usize) -> Result<()> {
    let _label = ranks.0.label_calls("training::broadcast");
    let (mut snapshot, is_root) = (Snapshot::default(), ranks.rank() == root);
    let during = |error: Error| error.during("broadcast of a state");
    agree(ranks, if is_root { state.save(&mut snapshot) } else { Ok(()) }).map_err(during)?;
    snapshot.broadcast(ranks, root)?;
    let settle = |outcome| agree(ranks, outcome).map_err(during);
    if is_root { settle(Ok(())) } else { restore_or_undo(state, &snapshot, settle) }
}

/// Fails on all ranks unless each has the `state` of rank 0, bit for bit.
///
/// It is an ordered call, and costs as much as a [`broadcast`]. The error is of kind
/// [`Mismatch`](ErrorKind::Mismatch), names an entry and the ranks, and leaves the world working.
///
/// ```
/// halay::testing::run(2, |world| {
///     let sampler = halay::training::Sampler::shuffled(100, world.rank() as u64);
///     let error = halay::training::check_replicas(world, &sampler).unwrap_err();
///     assert!(error.to_string().contains(r#""sampler" differs from rank 0's on rank 1"#));
/// });
/// ```
pub fn check_replicas(ranks: &ProcessSet, state: &(impl State + ?Sized)) -> Result<()> {
    let _label = ranks.0.label_calls("check_replicas");
    let (mut own, mut first) = (Snapshot::default(), Snapshot::default());
    agree(ranks, state.save(&mut own)).map_err(|error| error.during("check of the replicas"))?;
    let is_first = ranks.rank() == 0;
    if is_first { &mut own } else { &mut first }.broadcast(ranks, 0)?;
    let difference = if is_first { None } else { first_difference(&own, &first) };

    let differences = ranks.allgather_values(&difference)?;
    let Some(name) = differences.iter().flatten().min() else { return Ok(()) };
    let odd: Vec<_> =
        (0..ranks.size()).filter(|&r| differences[r].as_ref() == Some(name)).collect();
    let context = ranks.context();
    let who = match odd[..] {
        [rank] => context.label(context.global(rank)),
        _ => context.globals(odd.iter().copied()).to_string(),
    };
    let message = format!(
        "the replicas have drifted apart: {name:?} differs from rank {}'s on {who}; broadcast the \
         state before the first step, and change it only by what all ranks have reduced",
        context.global(0),
    );
    let error = Error::new(ErrorKind::Mismatch, message);
    Err(if let [rank] = odd[..] { error.blaming(context.global(rank)) } else { error })
}

fn first_difference(one: &Snapshot, other: &Snapshot) -> Option<String> {
    fn by_name(snapshot: &Snapshot) -> BTreeMap<&str, (Option<DType>, &[u8])> {
        let entries = snapshot.entries().zip(snapshot.contents());
        entries.map(|((name, dtype), bytes)| (name, (dtype, bytes))).collect()
    }
    let (one, other) = (by_name(one), by_name(other));
    let names = one.keys().chain(other.keys().filter(|name| !one.contains_key(*name)));
    names.filter(|name| one.get(*name) != other.get(*name)).min().map(|name| name.to_string())
}

/// Gives all ranks the error of the lowest that has one, so that none goes on alone.
fn agree(ranks: &ProcessSet, outcome: Result<()>) -> Result<()> {
    let context = ranks.context();
    let own =
        |error: Error| error.during(context.own_label()).blaming(context.global(context.rank));
    ranks.allgather_values(&outcome.map_err(own))?.into_iter().collect()
}
