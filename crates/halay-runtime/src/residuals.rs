//! What quantisation has dropped from a tensor, kept for its next call.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use halay_core::DType;
use halay_engine::Kind;
use halay_kernels::{Block, Staleness};
use parking_lot::{Mutex, MutexGuard};

/// For the names that have been used once, since a program may never use one again.
const MOST_UNREPEATED_BYTES: usize = 256 << 20;
/// Such a name is forgotten after so many calls.
const MOST_UNREPEATED_CALLS: u64 = 1 << 16;
/// Any other is forgotten after this many times its longest pause.
const MOST_PAUSES: u64 = 16;

/// One tensor's. It starts empty, and clones share it.
#[derive(Clone, Default)]
pub struct Residual(Arc<Mutex<Dropped>>);

#[derive(Default)]
pub(crate) struct Dropped {
    pub of: Option<Purpose>,
    /// For each block that this rank collects, where it starts in `values`.
    pub starts: Vec<usize>,
    pub values: Vec<Block>,
    /// As the last call found it.
    pub staleness: Staleness,
}

/// A residual means nothing to a call that differs in any of these.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Purpose {
    pub set: u64,
    pub kind: Kind,
    pub dtype: DType,
    pub bytes: usize,
    /// Where they decide the blocks.
    pub rows: Option<usize>,
}

/// Those of a process set's named calls.
pub struct Residuals {
    /// No other set of this process has it, in this world or a later one.
    pub(crate) set: u64,
    by_name: HashMap<String, Use>,
    /// Counts calls as they are submitted, so that timing does not decide what is forgotten.
    calls: u64,
    unrepeated_bytes: usize,
}

struct Use {
    residuals: Vec<Residual>,
    last_call: u64,
    /// 0 until the second call.
    longest_pause: u64,
    unrepeated_bytes: usize,
}

impl Residual {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Dropped> {
        self.0.lock()
    }
}

impl Default for Residuals {
    fn default() -> Self {
        static SETS: AtomicU64 = AtomicU64::new(0);
        let set = SETS.fetch_add(1, Ordering::Relaxed);
        Residuals { set, by_name: HashMap::new(), calls: 0, unrepeated_bytes: 0 }
    }
}

impl Residuals {
    /// One for each of a call's `tensors`, which need so many `bytes`, or none at all.
    pub(crate) fn find(&mut self, name: &str, tensors: usize, bytes: usize) -> Vec<Residual> {
        self.calls += 1;
        let fresh = || Vec::from_iter((0..tensors).map(|_| Residual::default()));
        let Some(known) = self.by_name.get_mut(name) else {
            if self.unrepeated_bytes + bytes <= MOST_UNREPEATED_BYTES
                || self.by_name.len() as u64 >= 2 * MOST_UNREPEATED_CALLS
            {
                self.forget_unused();
            }
            let fits = self.unrepeated_bytes + bytes <= MOST_UNREPEATED_BYTES;
            let (residuals, unrepeated_bytes) = if fits { (fresh(), bytes) } else { (vec![], 0) };
            self.unrepeated_bytes += unrepeated_bytes;
            let (last_call, given) = (self.calls, residuals.clone());
            let first = Use { residuals, last_call, longest_pause: 0, unrepeated_bytes };
            self.by_name.insert(name.into(), first);
            return given;
        };
        let is_second = known.longest_pause == 0;
        self.unrepeated_bytes -= std::mem::take(&mut known.unrepeated_bytes);
        known.longest_pause = known.longest_pause.max(self.calls - known.last_call);
        known.last_call = self.calls;
        known.residuals.resize_with(tensors, Residual::default);
        let given = known.residuals.clone();
        if is_second {
            self.forget_unused();
        }
        given
    }

    /// Only a name's first two calls can add to the memory, so only they call this.
    fn forget_unused(&mut self) {
        self.by_name.retain(|_, known| {
            let limit = match known.longest_pause {
                0 => MOST_UNREPEATED_CALLS,
                pause => MOST_PAUSES * pause,
            };
            let is_kept = self.calls - known.last_call <= limit;
            self.unrepeated_bytes -= if is_kept { 0 } else { known.unrepeated_bytes };
            is_kept
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(table: &Residuals) -> usize {
        table.by_name.values().map(|known| known.residuals.len()).sum()
    }

    #[test]
    fn names_that_never_return_hold_little() {
        for uses in 1..4 {
            let mut table = Residuals::default();
            for step in 0..1000 {
                (0..uses).for_each(|_| drop(table.find(&format!("step {step}"), 1, 64 << 20)));
                assert!(kept(&table) <= 10, "{uses} uses");
            }
        }
    }

    #[test]
    fn a_large_model_has_all_its_residuals_from_the_second_step() {
        let mut table = Residuals::default();
        let mut step =
            || Vec::from_iter((0..500).flat_map(|n| table.find(&n.to_string(), 1, 64 << 20)));
        let [first, second, third] = [(); 3].map(|()| step());
        assert_eq!([first.len(), second.len()], [4, 500]);
        assert!(second.iter().zip(&third).all(|(a, b)| Arc::ptr_eq(&a.0, &b.0)));
    }
}
