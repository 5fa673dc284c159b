//! The handle of a named call, which keeps its buffer alive and out of reach.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use halay_core::{DType, Op, Region, Result};

use super::Failed;
use super::ticket::Ticket;
use crate::World;

/// A named call in flight. Get its buffer back with [`wait`](Self::wait), or with `.await` on any
/// runtime.
///
/// Dropping it does not cancel the call, since other ranks count on it.
pub struct Pending<B> {
    world: World,
    ticket: Arc<Ticket>,
    /// Until it is given back.
    buffer: Option<Held<B>>,
    /// Makes the buffer something that the ticket can keep. A scope's references need no keeping.
    into_orphan: Option<IntoOrphan<B>>,
}

type IntoOrphan<B> = fn(Held<B>) -> Box<dyn Send>;

/// A box that the engine may point into. Moving a real `Box` would claim that nothing does.
pub(super) struct Held<B>(NonNull<B>);

/// What a call does with its buffer.
pub(super) struct Work<B> {
    pub dtype: DType,
    pub op: Op,
    pub region: for<'a> fn(&'a mut B) -> Result<Region<'a>>,
}

// SAFETY: it owns its contents as a box would.
unsafe impl<B: Send> Send for Held<B> {}
// SAFETY: a shared reference gives no access to the contents.
unsafe impl<B> Sync for Held<B> {}

impl<B> Pending<B> {
    /// Blocks until the call is done, and meanwhile does the engine's work on this thread.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.world.engine().wait(&self.ticket);
        self.take_outcome()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let done = self.ticket.is_done();
        if !done {
            self.world.engine().hurry();
        }
        done
    }

    pub(super) fn owning(
        world: &World,
        name: String,
        buffer: B,
        work: Work<B>,
    ) -> Result<Self, Failed<B>>
    where
        B: Send + 'static,
    {
        // SAFETY: the buffer borrows nothing. It is freed only once the ticket is done, whether the
        // handle is waited for or dropped; if the handle is forgotten, it leaks.
        unsafe { Pending::start(world, name, buffer, work, Some(|held| Box::new(held))) }
    }

    /// # Safety
    /// The memory that `work` picks must stay valid and unused until the ticket is done, even if
    /// the handle is forgotten or, with no `into_orphan`, dropped.
    pub(super) unsafe fn start(
        world: &World,
        name: String,
        buffer: B,
        work: Work<B>,
        into_orphan: Option<IntoOrphan<B>>,
    ) -> Result<Self, Failed<B>> {
        let mut held = Held(NonNull::from(Box::leak(Box::new(buffer))));
        // SAFETY: the box is alive, and is not touched again while the engine has the region. The
        // caller answers for the memory behind it.
        let region = unsafe { (work.region)(held.0.as_mut()).map(|region| region.detach()) };
        match world.engine().submit(name, work.dtype, work.op, region) {
            Ok(ticket) => {
                Ok(Pending { world: world.clone(), ticket, buffer: Some(held), into_orphan })
            }
            Err(error) => Err(Failed::new(error, held.into_inner())),
        }
    }

    pub(super) fn ticket(&self) -> &Arc<Ticket> {
        &self.ticket
    }

    fn take_outcome(&mut self) -> Result<B, Failed<B>> {
        assert!(self.ticket.is_done());
        let held = self.buffer.take().expect("a Pending was polled after it had completed");
        let buffer = held.into_inner();
        match self.ticket.take_error() {
            None => Ok(buffer),
            Some(error) => Err(Failed::new(error, buffer)),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.ticket.wake_when_done(context.waker()) {
            self.world.engine().hurry();
            Poll::Pending
        } else {
            Poll::Ready(self.take_outcome())
        }
    }
}

impl<B> Unpin for Pending<B> {}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        if let (Some(held), Some(into_orphan)) = (self.buffer.take(), self.into_orphan) {
            self.ticket.drop_when_done(into_orphan(held));
        }
    }
}

impl<B> Held<B> {
    fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, which is not freed a second time.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Held<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.ticket.is_done()).finish_non_exhaustive()
    }
}
