//! What halay-candle and halay-burn have in common. It is no part of the public interface.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::ops::Range;

use fnv::FnvHasher;
use halay_core::{Error, ErrorKind, Op, Result};

use crate::ProcessSet;
use crate::checkpoint::{Snapshot, unlike};

/// Each tensor's name, with its type and shape in words.
pub type Forms = BTreeMap<String, String>;

/// With the default fusion size, smaller parts would travel as one batch anyway.
const LEAST_PART_BYTES: usize = 4 << 20;
const MOST_PARTS: usize = 8;
/// Of the entries that the adapters put in a snapshot.
const LAYOUT_VERSION: u32 = 1;

/// Takes each parameter's name, in sorted order, and whether this rank has a gradient for it.
/// Returns whether any rank has. It fails on all ranks if their names differ.
///
/// Its calls are named, so it works while other ranks have joined.
pub fn roll_call(ranks: &ProcessSet, prefix: &str, own: &[(&str, bool)]) -> Result<Vec<bool>> {
    let mut hasher = FnvHasher::default();
    own.iter().for_each(|(name, _)| std::hash::Hash::hash(name, &mut hasher));
    // The greatest of each byte and of its complement are both this rank's only if all agree.
    let digest = [hasher.finish(), !hasher.finish()].map(u64::to_le_bytes).concat();
    let mut roll = digest.clone();
    roll.extend(own.iter().map(|&(_, is_present)| u8::from(is_present)));

    let pending = ranks.submit(format!("{prefix}roll call")).allreduce(roll, Op::Max)?;
    match pending.wait().map_err(Error::from) {
        Ok(roll) if roll.starts_with(&digest) => {
            Ok(roll[digest.len()..].iter().map(|&is_present| is_present != 0).collect())
        }
        Err(error) if error.kind() != ErrorKind::Mismatch => Err(error),
        _ => Err(explain(ranks, prefix, own)?),
    }
}

/// Cuts tensors of these sizes into the runs that an optimizer takes while later ones travel.
pub fn parts(bytes: &[usize]) -> Vec<Range<usize>> {
    let least = LEAST_PART_BYTES.max(bytes.iter().sum::<usize>().div_ceil(MOST_PARTS));
    let (mut parts, mut start, mut held) = (Vec::new(), 0, 0);
    for (index, size) in bytes.iter().enumerate() {
        held += size;
        if held >= least || index + 1 == bytes.len() {
            parts.push(start..index + 1);
            (start, held) = (index + 1, 0);
        }
    }
    parts
}

/// Notes which tensors a model has saved.
pub fn save_forms(to: &mut Snapshot, prefix: &str, forms: &Forms) -> Result<()> {
    to.put_value(&format!("{prefix}layout version"), &LAYOUT_VERSION)?;
    to.put_value(&format!("{prefix}tensor index"), forms)
}

/// Fails unless a model has just the tensors that were saved.
pub fn check_forms(from: &Snapshot, prefix: &str, own: &Forms) -> Result<()> {
    let version: u32 = from.value(&format!("{prefix}layout version"))?;
    if version != LAYOUT_VERSION {
        let message = format!("the model was saved in layout {version}; use a later Halay");
        return Err(Error::new(ErrorKind::Value, message));
    }
    let saved: &Forms = &from.value(&format!("{prefix}tensor index"))?;
    let Some(name) = saved.keys().chain(own.keys()).find(|name| saved.get(*name) != own.get(*name))
    else {
        return Ok(());
    };
    let [saved, own] = [saved, own].map(|forms| forms.get(name).map_or("absent", String::as_str));
    Err(unlike(format!("{name:?} is {saved} in the saved state, and {own} in this model")))
}

/// Finds a parameter that only some ranks have.
fn explain(ranks: &ProcessSet, prefix: &str, own: &[(&str, bool)]) -> Result<Error> {
    let list: Vec<u8> = own.iter().flat_map(|(name, _)| name.bytes().chain([0])).collect();
    let (_, all) = ranks.submit(format!("{prefix}roll of names")).allgather(list)?.wait()?;
    let lists: Vec<BTreeSet<_>> =
        all.parts().map(|list| list.split(|&b| b == 0).collect()).collect();
    let odd = lists.iter().find_map(|list| list.symmetric_difference(&lists[0]).next());
    let odd = odd.copied().unwrap_or_default();
    let [with, without] = [true, false].map(|has| {
        ranks.context().globals((0..lists.len()).filter(|&rank| lists[rank].contains(odd) == has))
    });
    let name = String::from_utf8_lossy(odd);
    let message = format!(
        "ranks disagree on the parameters: {name:?} is on {with}, but not on {without}; build the \
         same model on all ranks"
    );
    Ok(Error::new(ErrorKind::Mismatch, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_all_tensors_and_are_neither_small_nor_many() {
        assert_eq!(parts(&[]), []);
        assert_eq!(parts(&[3 << 20, 1 << 20, 5 << 20, 8, 0]), [0..2, 2..3, 3..5]);
        assert_eq!(parts(&[5 << 20; 80]), Vec::from_iter((0..8).map(|n| n * 10..n * 10 + 10)));
    }
}
