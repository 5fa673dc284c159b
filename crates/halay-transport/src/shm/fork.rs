//! Makes an arena's buffers private in a forked child, whose writes would otherwise change its
//! parent's tensors.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{io, process, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

/// Some mapped pages of a file.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: usize,
    pub bytes: usize,
    pub file: RawFd,
    pub offset: u64,
}

type Extents = BTreeMap<usize, Extent>;

/// The standard library's lock can be released in a child, and `parking_lot`'s cannot.
static SHARED: Mutex<Extents> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Held across a fork, so that the child finds the table whole.
    static FORKING: Cell<Option<MutexGuard<'static, Extents>>> = const { Cell::new(None) };
}

impl Extent {
    /// Replaces the mapping, at one stroke, with a private one of the same contents.
    ///
    /// # Safety
    ///
    /// The pages must be mapped as it says, and the file open.
    pub unsafe fn make_private(self) -> io::Result<()> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        let start = ptr::without_provenance_mut(self.address);
        // SAFETY: the caller vouches for both, so nothing is replaced but these pages.
        unsafe {
            mm::mmap(
                start,
                self.bytes,
                access,
                flags,
                BorrowedFd::borrow_raw(self.file),
                self.offset,
            )
        }?;
        Ok(())
    }

    /// Has it made private in every child that is forked before [`forget`].
    ///
    /// # Safety
    ///
    /// It must be fit for [`make_private`](Self::make_private) until then.
    pub unsafe fn withhold_from_children(self) {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the child's handler makes only system calls, and frees memory as libc allows.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        shared().insert(self.address, self);
    }
}

pub fn forget(address: usize) {
    shared().remove(&address);
}

fn shared() -> MutexGuard<'static, Extents> {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    _ = FORKING.try_with(|held| held.set(Some(shared())));
}

extern "C" fn in_parent() {
    _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut extents)) = FORKING.try_with(Cell::take) else { return };
    // A second mapping, in a grandchild, would discard what this child has written.
    for extent in std::mem::take(&mut *extents).into_values() {
        // SAFETY: `withhold_from_children` was promised so.
        if unsafe { extent.make_private() }.is_err() {
            process::abort();
        }
    }
}
