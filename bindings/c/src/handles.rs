//! Handles are numbers that are never used twice, so a spent one finds nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::status::{Failure, HALAY_ERROR_HANDLE, Result};

/// All kinds share it, and it starts beyond any rank or constant that could be passed by mistake.
static NEXT: AtomicU64 = AtomicU64::new(1 << 32);

/// The live handles of one kind. Nothing may block while it has the lock.
pub(crate) struct Handles<T> {
    live: RwLock<BTreeMap<u64, T>>,
    kind: &'static str,
    spent_by: &'static str,
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str, spent_by: &'static str) -> Self {
        Handles { live: RwLock::new(BTreeMap::new()), kind, spent_by }
    }

    pub fn add(&self, object: T) -> u64 {
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.live.write().insert(handle, object);
        handle
    }

    pub fn read<R>(&self, handle: u64, look: impl FnOnce(&T) -> R) -> Result<R> {
        self.live.read().get(&handle).map(look).ok_or_else(|| self.unknown(handle))
    }

    /// Of threads that spend one handle at once, one gets the object.
    pub fn spend(&self, handle: u64) -> Result<T> {
        self.live.write().remove(&handle).ok_or_else(|| self.unknown(handle))
    }

    pub fn spend_all(&self, is_chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let mut live = self.live.write();
        live.extract_if(.., |_, object| is_chosen(object)).map(|(_, object)| object).collect()
    }

    #[cold]
    fn unknown(&self, handle: u64) -> Failure {
        let Handles { kind, spent_by, .. } = self;
        let message = format!("{handle:#x} is not the handle of {kind}, or {spent_by} spent it");
        Failure::Interface(HALAY_ERROR_HANDLE, message)
    }
}
