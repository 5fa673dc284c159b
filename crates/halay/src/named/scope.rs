//! Named calls that borrow their buffers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use halay_core::{Op, Result};
use parking_lot::Mutex;

use super::pending::Work;
use super::submission::{in_place, into_output};
use super::ticket::Ticket;
use super::{Failed, Pending, Submission};
use crate::{Buffer, BufferMut, World};

/// Lets named calls borrow their buffers. See [`World::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    world: &'env World,
    tickets: Mutex<Vec<Arc<Ticket>>>,
    /// Neither lifetime may be shortened, or a call could borrow what dies before the scope does.
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A name that waits for its collective. See [`Scope::submit`].
#[must_use = "nothing is submitted until a collective is chosen"]
pub struct ScopedSubmission<'scope> {
    submission: Submission<'scope>,
    tickets: &'scope Mutex<Vec<Arc<Ticket>>>,
    invariant: PhantomData<&'scope mut &'scope ()>,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// As [`World::submit`], for a borrowed buffer. The [`Pending`] may be dropped, since the
    /// scope waits.
    pub fn submit(&'scope self, name: impl Into<String>) -> ScopedSubmission<'scope> {
        ScopedSubmission {
            submission: self.world.submit(name),
            tickets: &self.tickets,
            invariant: PhantomData,
        }
    }

    pub(crate) fn run<R>(
        world: &'env World,
        work: impl for<'s> FnOnce(&'s Scope<'s, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { world, tickets: Mutex::default(), invariant: PhantomData };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&scope)));
        let tickets = std::mem::take(&mut *scope.tickets.lock());
        if outcome.is_err() {
            world.engine().report_panic();
        }
        tickets.iter().for_each(|ticket| world.engine().wait(ticket));
        let value = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        tickets.iter().find_map(|ticket| ticket.take_error()).map_or(Ok(value), Err)
    }
}

impl<'scope> ScopedSubmission<'scope> {
    /// As [`Submission::allreduce`].
    pub fn allreduce<B>(
        self,
        buffer: &'scope mut B,
        op: Op,
    ) -> Result<Pending<&'scope mut B>, Failed<&'scope mut B>>
    where
        B: BufferMut + ?Sized,
    {
        self.start(buffer, in_place(op))
    }

    /// As [`Submission::allreduce_into`].
    #[allow(clippy::type_complexity)]
    pub fn allreduce_into<I, O>(
        self,
        input: &'scope I,
        output: &'scope mut O,
        op: Op,
    ) -> Result<Pending<(&'scope I, &'scope mut O)>, Failed<(&'scope I, &'scope mut O)>>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.start((input, output), into_output(op))
    }

    /// `references` holds nothing but references that live for `'scope`.
    fn start<R>(self, references: R, work: Work<R>) -> Result<Pending<R>, Failed<R>> {
        let Submission { world, name } = self.submission;
        // SAFETY: the memory is borrowed for `'scope`, and `Scope::run` waits for this ticket
        // before that ends, also when unwinding.
        let pending = unsafe { Pending::start(world, name, references, work, None)? };
        let mut tickets = self.tickets.lock();
        if tickets.len() == tickets.capacity() {
            // A scope around a whole training run must not grow with it.
            tickets.retain(|ticket| !ticket.is_done() || ticket.has_error());
            let kept = tickets.len();
            tickets.reserve(kept);
        }
        tickets.push(pending.ticket().clone());
        Ok(pending)
    }
}
