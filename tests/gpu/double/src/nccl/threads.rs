//! What older releases keep of a non-blocking call in the thread that made it.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use super::{Comm, IN_PROGRESS, version};
use crate::violation;

struct LastCall(Cell<Option<&'static Comm>>);

thread_local! {
    static LAST_CALL: LastCall = const { LastCall(Cell::new(None)) };
}

pub fn note_call(comm: &'static Comm) {
    let last = LAST_CALL.with(|last| last.0.replace(Some(comm)));
    if version() < 22_602 && last.is_some_and(|last| !ptr::eq(last, comm)) {
        violation("this release crashes when a thread goes on to another communicator");
    }
}

impl Drop for LastCall {
    fn drop(&mut self) {
        let is_in_progress = |comm: &Comm| comm.state.load(SeqCst) == IN_PROGRESS;
        if version() < 22_700 && self.0.get().is_some_and(is_in_progress) {
            violation("this release still uses the memory of a thread that has ended");
        }
    }
}
