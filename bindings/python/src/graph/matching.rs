//! Making sure, as a graph runs, that the calls which share a name are one call.

use halay::{Error, ErrorKind, Op};
use halay_runtime::call::{Collective, Kind, Memory, Operand};
use halay_runtime::{Matching, Naming};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::sets::Members;
use crate::failure::raise;

const THREADS: &str = "a graph's calls match by name, so run it in one thread at a time and in the \
                       same order on all ranks, or give each thread a process set or names of its own";
const REFUSED: &str = "correct the arguments on all ranks";

/// Who runs a call, as `halay/tensorflow/_callers.py` describes that.
#[derive(Clone, Copy)]
pub struct Caller {
    /// 0 for the main one.
    pub thread: i64,
    /// Whether another thread has the same description.
    pub is_shared: i64,
    pub refusals: i64,
}

/// Makes `call` once this rank's other runs are through with `name`, and the ranks agree on who
/// makes it. If it `blocks`, it waits on this thread.
pub async fn matched<T>(
    members: &Members,
    name: &str,
    mut caller: Caller,
    blocks: bool,
    call: impl Future<Output = PyResult<T>>,
) -> PyResult<T> {
    let lock = members.refusals.lock().entry(name.into()).or_default().clone();
    let mut refusals = if blocks { lock.blocking_lock() } else { lock.lock().await };
    caller.refusals = caller.refusals.wrapping_add(*refusals);
    if caller.thread != 0 || caller.refusals != 0 {
        compare(members, name, caller, blocks).await.map_err(raise)?;
        *refusals = 0;
    }
    call.await.inspect_err(|error| {
        let is_refusal = Python::try_attach(|py| error.is_instance_of::<PyValueError>(py));
        *refusals += i64::from(is_refusal == Some(true));
    })
}

/// It goes under the call's own name, so a rank with nothing to compare gets a mismatch.
async fn compare(members: &Members, name: &str, own: Caller, blocks: bool) -> halay::Result<()> {
    let (place, size) = (members.set.context().rank, members.ranks.len() as i64);
    let mismatch = |cause| Err(Error::new(ErrorKind::Mismatch, format!("{name:?}: {cause}")));
    // Each is a number with a rank in its low digit, so the greatest says whose it is.
    let mark = |number: i64| number.wrapping_mul(size).wrapping_add(place as i64);
    let marks = [own.thread, own.refusals, own.is_shared]
        .map(|number| [number, number.wrapping_neg()].map(mark));
    let mut submission = members.set.submission(Matching::Name(Naming::new(name.into())));
    submission.is_awaited = true;
    let pending =
        submission.call_one(Collective::new(Kind::Allreduce).by(Op::Max), marks, |marks| {
            Ok(Operand::in_place(Memory::of_mut(marks.as_flattened_mut(), Some(vec![3, 2, 1]))))
        })?;
    let greatest = match if blocks { pending.wait() } else { pending.await }.map_err(Error::from) {
        Err(error) if error.kind() == ErrorKind::Mismatch => {
            let rank = members.ranks[place];
            return mismatch(match own.refusals {
                0 => format!(
                    "rank {rank} made it in a thread, and others in the main one; {THREADS}"
                ),
                _ => format!(
                    "rank {rank} went on after a call was refused, and others did not; {REFUSED}"
                ),
            });
        }
        outcome => outcome?,
    };
    let split = |mark: i64| (mark.div_euclid(size), members.ranks[mark.rem_euclid(size) as usize]);
    let [threads, refusals, [(is_shared, sharer), _]] = greatest.map(|pair| pair.map(split));
    for ([(most, one), (least, other)], problem, fix) in [
        (threads, "made it in different threads", THREADS),
        (refusals, "had different calls refused before it", REFUSED),
    ] {
        if most != least.wrapping_neg() {
            let (first, second) = (one.min(other), one.max(other));
            return mismatch(format!("ranks {first} and {second} {problem}; {fix}"));
        }
    }
    if is_shared != 0 {
        let cause = "made it in one of several like tasks of a pool";
        return mismatch(format!("rank {sharer} {cause}; {THREADS}"));
    }
    Ok(())
}
