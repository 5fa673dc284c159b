//! Calls that borrow their buffers. Their safety rests on [`Scope::run`] waiting for them.

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};

use halay_core::Result;

use crate::pending::{Matching, Submission, Tickets};
use crate::set::Set;

/// How much of a panic's text other ranks are told.
const MOST_CHARACTERS: usize = 500;

pub struct Scope<'scope, 'env: 'scope> {
    set: &'env Set,
    tickets: Tickets,
    /// Neither lifetime may be shortened, or a call could borrow what dies before the scope does.
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    #[inline]
    pub fn submission(&'scope self, matching: Matching) -> Submission<'scope, 'scope> {
        Submission::new(self.set, matching, Some(&self.tickets))
    }

    /// Runs `work`, and then waits for all its calls.
    pub fn run<R>(
        set: &'env Set,
        work: impl for<'s> FnOnce(&'s Scope<'s, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { set, tickets: Tickets::default(), invariant: PhantomData };
        let mut outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&scope)));
        if let Err(panic) = &outcome {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let quote = |text: &str| {
                format!(" with {:?}", String::from_iter(text.chars().take(MOST_CHARACTERS)))
            };
            let quoted = text.or(panic.downcast_ref::<&str>().copied()).map(quote);
            set.fail_job(&format!("panicked{}; see its output", quoted.unwrap_or_default()));
        }
        let mut failure = None;
        // Dropping a buffer runs the program's code, which may submit more, or panic.
        while let tickets @ [_, ..] = &scope.tickets.take()[..] {
            for (queue, ticket) in tickets {
                queue.wait(set, ticket, None);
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
