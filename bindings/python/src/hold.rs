//! Keeping a PyTorch storage's memory in place. `halay/torch/_storage.py` explains how.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// For each storage that is held: by how many, and whether it was resizable. It is locked only
/// with the GIL, and never while Python code can run.
static HELD: Mutex<BTreeMap<usize, (usize, u8)>> = Mutex::new(BTreeMap::new());

/// Makes holds.
#[pyclass(frozen, module = "halay._native")]
pub struct StorageHolder {
    /// Where the flag lies in a storage.
    flag_offset: Option<usize>,
    sharing_locks: Py<PyDict>,
    /// What stands in those for a storage that is held.
    refusal: Py<PyAny>,
}

#[pyclass(frozen, module = "halay._native")]
pub struct StorageHold {
    holder: Py<StorageHolder>,
    address: usize,
    _storage: Py<PyAny>,
}

#[pymethods]
impl StorageHolder {
    #[new]
    fn new(flag_offset: Option<usize>, sharing_locks: Py<PyDict>, refusal: Py<PyAny>) -> Self {
        StorageHolder { flag_offset, sharing_locks, refusal }
    }

    pub fn hold(holder: &Bound<'_, Self>, storage: Bound<'_, PyAny>) -> PyResult<StorageHold> {
        let (py, own) = (holder.py(), holder.get());
        let address = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        own.sharing_locks.bind(py).set_item(address, &own.refusal)?;
        HELD.lock().entry(address).or_insert_with(|| (0, own.swap_flag(address, 0))).0 += 1;
        Ok(StorageHold { holder: holder.clone().unbind(), address, _storage: storage.unbind() })
    }
}

impl StorageHolder {
    fn swap_flag(&self, storage: usize, value: u8) -> u8 {
        // SAFETY: the caller keeps the storage alive, and a probe found the flag at this offset.
        let swap = |offset| unsafe { ((storage + offset) as *mut u8).replace(value) };
        self.flag_offset.map_or(value, swap)
    }
}

/// Python drops it, and so has the GIL.
impl Drop for StorageHold {
    fn drop(&mut self) {
        let (holder, mut held) = (self.holder.get(), HELD.lock());
        let Some((holds, was_resizable)) = held.get_mut(&self.address) else { return };
        *holds -= 1;
        if *holds == 0 {
            holder.swap_flag(self.address, *was_resizable);
            held.remove(&self.address);
            drop(held);
            Python::try_attach(|py| _ = holder.sharing_locks.bind(py).del_item(self.address));
        }
    }
}
