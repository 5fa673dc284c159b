//! Named calls that borrow their buffers. Their safety rests on [`Scope::run`] waiting for them.

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use halay_core::Result;
use parking_lot::Mutex;

use super::Submission;
use super::ticket::Ticket;
use crate::ProcessSet;

/// Lets named calls borrow their buffers. [`ProcessSet::scope`] has an example.
///
/// A buffer must outlive the scope, even if its [`Pending`](crate::Pending) is forgotten:
///
/// ```compile_fail,E0597
/// halay::init()?.scope(|scope| {
///     let mut gradient = [0.5f32; 10];
///     std::mem::forget(scope.submit("bias").allreduce(&mut gradient, halay::Op::Sum)?);
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// It cannot be lent to two calls that write it:
///
/// ```compile_fail,E0499
/// let mut gradient = [0.5f32; 10];
/// halay::init()?.scope(|scope| {
///     std::mem::forget(scope.submit("one").allreduce(&mut gradient, halay::Op::Sum)?);
///     scope.submit("other").allreduce(&mut gradient, halay::Op::Sum)?;
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// Nor can it be freed while a call reads it:
///
/// ```compile_fail,E0506
/// let mut input = vec![0.5f32; 10];
/// halay::init()?.scope(|scope| {
///     drop(scope.submit("bias").allgather(&input)?);
///     input = Vec::new();
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// The scope cannot be kept, to submit to after it has waited:
///
/// ```compile_fail,E0521
/// let (world, mut kept) = (halay::init()?, None);
/// world.scope(|scope| Ok(kept = Some(scope)))?;
/// # Ok::<(), halay::Error>(())
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    set: &'env ProcessSet,
    tickets: Tickets,
    /// Neither lifetime may be shortened, or a call could borrow what dies before the scope does.
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
pub(crate) struct Tickets(Mutex<Vec<Arc<Ticket>>>);

impl<'scope, 'env> Scope<'scope, 'env> {
    /// As [`ProcessSet::submit`], for a buffer that borrows. The [`Pending`](crate::Pending) may be
    /// dropped, since the scope waits.
    pub fn submit(&'scope self, name: impl Into<String>) -> Submission<'scope, 'scope> {
        Submission::new(self.set, Some(name.into()), Some(&self.tickets))
    }

    /// As [`ProcessSet::start`], but the call may borrow its buffers for the scope.
    pub fn start(&'scope self) -> Submission<'scope, 'scope> {
        Submission::new(self.set, None, Some(&self.tickets))
    }

    pub(crate) fn run<R>(
        set: &'env ProcessSet,
        work: impl for<'s> FnOnce(&'s Scope<'s, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { set, tickets: Tickets::default(), invariant: PhantomData };
        let mut outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&scope)));
        if let Err(panic) = &outcome {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            set.engine().report_panic(text.or(panic.downcast_ref::<&str>().copied()));
        }
        let mut failure = None;
        // Dropping a buffer runs the program's code, which may submit more, or panic.
        while let tickets @ [_, ..] = &scope.tickets.take()[..] {
            for ticket in tickets {
                set.engine().wait(ticket);
                failure = failure.or(ticket.take_error());
                if let Err(panic) =
                    panic::catch_unwind(AssertUnwindSafe(|| drop(ticket.take_orphan())))
                {
                    outcome = Err(panic);
                }
            }
        }
        let value = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        failure.map_or(Ok(value), Err)
    }
}

impl Tickets {
    pub fn add(&self, ticket: Arc<Ticket>) {
        let mut tickets = self.0.lock();
        let mut spent = Vec::new();
        if tickets.len() == tickets.capacity() {
            // A scope around a whole training run must not grow with it.
            let done = tickets.extract_if(.., |ticket| ticket.is_done() && !ticket.has_error());
            spent.extend(done.filter_map(|ticket| ticket.take_orphan()));
            let kept = tickets.len();
            tickets.reserve(kept);
        }
        tickets.push(ticket);
        drop(tickets);
        drop(spent);
    }

    fn take(&self) -> Vec<Arc<Ticket>> {
        std::mem::take(&mut self.0.lock())
    }
}
