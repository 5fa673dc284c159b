//! Named and started calls in flight.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use halay_core::loans::Loan;
use halay_runtime::call::Kind;

use crate::buffer::{Block, halay_buffer};
use crate::caller::Caller;
use crate::handles::Handles;
use crate::span::Buffers;
use crate::status::{Result, guard, halay_status, invalid};
use crate::world::Job;

/// The handle of a named call. Each must be given to `halay_wait`. 0 is never one.
pub type halay_pending = u64;

/// Blocks until a named call is done, and returns its outcome. Its buffers are then the program's
/// again, whether or not it failed.
///
/// `result_count` must be the number of results that the call allocates: null and 0 for most. The
/// handle is spent as the wait begins, unless these two are refused with `HALAY_ERROR_INVALID_CALL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_wait(
    pending: halay_pending,
    results: *mut halay_buffer,
    result_count: u64,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_wait") }.run(|caller| {
        let due = PENDING.read(pending, |pending| pending.results)?;
        if result_count != due as u64 {
            return Err(invalid(format!("result_count is {result_count}, but must be {due}")));
        }
        let outs = caller.outs("results", results, due)?;
        let blocks = PENDING.spend(pending)?.wait()?;
        outs.into_iter().zip(blocks).for_each(|(out, block)| out.put(block.hand_over()));
        Ok(())
    })
}

/// Whether `halay_wait` would return at once. It neither blocks nor spends the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_is_done(pending: halay_pending, done: *mut bool) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_is_done") }.run(|caller| {
        let out = caller.out("done", done)?;
        out.put(PENDING.read(pending, |pending| pending.inner.is_done())?);
        Ok(())
    })
}

/// A function of the program's, which is given the `context` that came with it.
pub type halay_callback =
    Option<unsafe extern "C" fn(pending: halay_pending, context: *mut c_void)>;

/// Calls `callback` once, when `halay_wait` would return at once: before this returns if that is so
/// already, and otherwise on any thread. It may call `halay_wait` on `pending`, which something must
/// still do, and may submit calls. It must not block, throw or jump.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_when_done(
    pending: halay_pending,
    callback: halay_callback,
    context: *mut c_void,
) -> halay_status {
    guard("halay_when_done", || {
        let function = callback.ok_or_else(|| invalid("callback is null"))?;
        let context = context.expose_provenance();
        // This thread's share outlasts the lock on the handles, which the callback may need.
        let share = PENDING.read(pending, |Pending { inner, .. }| {
            let callback = Arc::new(Callback { function, pending, context });
            let share = callback.clone();
            inner.when_done(move || drop(callback));
            share
        });
        share.map(drop)
    })
}

/// It is called when dropped.
struct Callback {
    function: unsafe extern "C" fn(halay_pending, *mut c_void),
    pending: halay_pending,
    context: usize,
}

impl Drop for Callback {
    fn drop(&mut self) {
        // SAFETY: the program gave both, to be called on any thread.
        unsafe { (self.function)(self.pending, ptr::with_exposed_provenance_mut(self.context)) }
    }
}

static PENDING: Handles<Pending> = Handles::new("a pending call", "halay_wait or halay_shutdown");

/// It must be waited for, not dropped, since its buffers are the program's.
struct Pending {
    inner: halay::Pending<Vec<Buffers>>,
    kind: Kind,
    results: usize,
    loans: Vec<Loan>,
    job: Arc<Job>,
}

impl Pending {
    fn wait(self) -> Result<Vec<Block>> {
        let outcome = self.inner.wait();
        drop(self.loans);
        Ok(outcome?
            .into_iter()
            .filter_map(|buffers| Block::result_of(self.kind, buffers))
            .collect())
    }
}

pub(crate) fn add(
    inner: halay::Pending<Vec<Buffers>>,
    (kind, results): (Kind, usize),
    loans: Vec<Loan>,
    job: &Arc<Job>,
) -> halay_pending {
    let handle = PENDING.add(Pending { inner, kind, results, loans, job: job.clone() });
    job.catch_up();
    handle
}

/// For a job that has shut down, so that none of its calls blocks for long.
pub(crate) fn spend_all(job: &Arc<Job>) {
    for pending in PENDING.spend_all(|pending| Arc::ptr_eq(&pending.job, job)) {
        drop(pending.wait());
    }
}
