//! The handle of a named call, which keeps its buffer alive and out of reach.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::{ManuallyDrop, transmute};
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use halay_core::Result;
use halay_engine::Kind;

use super::batch::about;
use super::ticket::Ticket;
use super::{Failed, Submission};
use crate::ProcessSet;
use crate::call::{Call, Collective, Operand, attribute};
use crate::context::Context as SetContext;

/// A call in flight. Get its buffer back with [`wait`](Self::wait), or with `.await` on any
/// runtime.
///
/// Dropping it does not cancel the call, since other ranks count on it: the buffer is freed once the
/// call is done. Forgetting it leaks the buffer and this rank's handle on the job, so call
/// [`shutdown`](crate::World::shutdown) before the process ends.
///
/// ```
/// async fn mean_loss(world: &halay::World, loss: f32) -> halay::Result<f32> {
///     Ok(world.submit("loss").allreduce(loss, halay::Op::Average)?.await?)
/// }
///
/// let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
/// assert_eq!(runtime.block_on(mean_loss(&halay::init()?, 0.25))?, 0.25);
/// # Ok::<(), halay::Error>(())
/// ```
///
/// Until it is given back, the buffer is out of the program's reach:
///
/// ```compile_fail,E0382
/// let mut gradient = vec![0.5f32; 10];
/// drop(halay::init()?.submit("bias").allreduce(gradient, halay::Op::Sum)?);
/// gradient[0] = 1.0;
/// # Ok::<(), halay::Error>(())
/// ```
pub struct Pending<B> {
    set: ProcessSet,
    ticket: Arc<Ticket>,
    /// Until it is given back.
    buffer: Option<Held<B>>,
    /// Makes the buffer something that the ticket can keep.
    into_orphan: fn(Held<B>) -> Orphan,
}

/// A box that the engine may point into. Moving a real `Box` would claim that nothing does.
pub(super) struct Held<B: ?Sized>(NonNull<B>);

/// The buffer of a call whose handle was dropped.
pub(super) type Orphan = Held<dyn Send>;

// SAFETY: it owns its contents as a box would.
unsafe impl<B: Send + ?Sized> Send for Held<B> {}
// SAFETY: a shared reference gives no access to the contents.
unsafe impl<B> Sync for Held<B> {}

impl<'b> Submission<'_, 'b> {
    /// Submits a collective on the `operands` that it finds in `buffers`, as one call.
    #[doc(hidden)]
    pub fn call<B: Send + 'b>(
        self,
        collective: Collective,
        buffers: B,
        operands: impl for<'a> FnOnce(&'a mut B) -> Result<Vec<Operand<'a>>>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.launch(collective.kind, buffers, |context, call, buffers| {
            call.fill_group(context, collective, operands(buffers)?)
        })
    }

    /// The same for one operand, which needs no list.
    #[inline(always)]
    pub(crate) fn call_one<B: Send + 'b>(
        self,
        collective: Collective,
        buffers: B,
        operand: impl for<'a> FnOnce(&'a mut B) -> Result<Operand<'a>>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.launch(collective.kind, buffers, |context, call, buffers| {
            call.fill(context, collective, operand(buffers)?)
        })
    }

    /// `'b` is `'static`, or else the lifetime of a scope. Before that ends, even by unwinding, the
    /// scope waits for every ticket and drops its orphan.
    fn launch<B: Send + 'b>(
        self,
        kind: Kind,
        buffer: B,
        fill: impl for<'a> FnOnce(&SetContext, &mut Call<'a>, &'a mut B) -> Result<()>,
    ) -> Result<Pending<B>, Failed<B>> {
        let mut held = Held(NonNull::from(Box::leak(Box::new(buffer))));
        // SAFETY: the box is alive, and is not touched again until the ticket is done, by when the
        // engine has dropped the call. The box is freed only after that, or leaks with a forgotten
        // handle. What it borrows lives for `'b`, and the ticket is done before that ends.
        let (call, filled) = unsafe {
            let mut call = Call::empty(kind);
            let filled = fill(self.set.context(), &mut call, held.0.as_mut());
            (transmute::<Call<'_>, Call<'static>>(call), filled)
        };
        let call = filled.map(|()| call).map_err(|error| attribute(self.set.context(), error));
        let handover = call.as_ref().ok().and_then(Call::handover).cloned();
        let ticket = Arc::new(Ticket::new(self.scope.is_some(), handover));
        let engine = self.set.engine();
        let submitted = match &self.name {
            Some(name) => (call.and_then(|call| {
                engine.submit(name, call, self.priority, self.origin, ticket.clone())
            }))
            .map_err(|error| about(kind, name, error)),
            None => (call.inspect_err(|_| self.set.note_refusal(kind)))
                .and_then(|call| engine.start(call, ticket.clone()).map(|()| false))
                .map_err(|error| error.during(kind)),
        };
        let wants_nudge = match submitted {
            Ok(wants_nudge) => wants_nudge,
            Err(error) => return Err(Failed::new(error, held.into_inner())),
        };
        let into_orphan = |held: Held<B>| {
            let erased: NonNull<dyn Send + 'b> = ManuallyDrop::new(held).0;
            // SAFETY: a ticket takes an orphan only before it is done, and it is dropped within `'b`.
            Held(unsafe { transmute::<NonNull<dyn Send + 'b>, NonNull<dyn Send>>(erased) })
        };
        let pending = Pending { set: self.set.clone(), ticket, buffer: Some(held), into_orphan };
        self.scope.inspect(|tickets| tickets.add(pending.ticket.clone()));
        // This can run the program's destructors, so it waits until the buffer is safe from a panic.
        if wants_nudge {
            engine.nudge();
        }
        Ok(pending)
    }
}

impl<B> Pending<B> {
    /// Blocks until the call is done, and meanwhile does the engine's work on this thread.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.set.engine().wait(&self.ticket);
        self.take_outcome()
    }

    /// Waits as [`wait`](Self::wait) does, but for at most `timeout`, and returns whether the call is
    /// done. If it is not, it goes on.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("examples").allreduce(64u32, halay::Op::Sum)?;
    /// while !pending.wait_timeout(std::time::Duration::from_secs(5)) {
    ///     eprintln!("still waiting");
    /// }
    /// assert_eq!(pending.wait()?, 64);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.set.engine().wait_until(&self.ticket, Instant::now().checked_add(timeout));
        self.is_done()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("examples").allreduce(64u32, halay::Op::Sum)?;
    /// while !pending.is_done() {
    ///     std::thread::yield_now(); // or prepare the next batch
    /// }
    /// assert_eq!(pending.wait()?, 64);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn is_done(&self) -> bool {
        let done = self.set.engine().is_done(&self.ticket);
        if !done {
            self.set.engine().hurry();
        }
        done
    }

    /// Calls `callback` once [`wait`](Self::wait) would return at once, whether or not the call
    /// failed: now if that is so, and otherwise on the thread that finishes the call. It must not
    /// block, since other calls wait meanwhile. It is called even if this is dropped.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let (done, news) = std::sync::mpsc::channel();
    /// let pending = world.start().allreduce(64u32, halay::Op::Sum)?;
    /// pending.when_done(move || _ = done.send("examples"));
    /// assert_eq!(news.recv(), Ok("examples"));
    /// assert_eq!(pending.wait()?, 64);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn when_done(&self, callback: impl FnOnce() + Send + 'static) {
        // Asking sets the background thread to work, as nobody may ever wait.
        self.is_done();
        self.ticket.call_when_done(Box::new(callback));
    }

    fn take_outcome(&mut self) -> Result<B, Failed<B>> {
        assert!(self.ticket.is_done());
        let held = self.buffer.take().expect("a Pending was polled after it had completed");
        let (handed_over, buffer) = (self.ticket.hand_over(), held.into_inner());
        match self.ticket.take_error().or(handed_over.err()) {
            None => Ok(buffer),
            Some(error) => Err(Failed::new(error, buffer)),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.set.engine().is_done(&self.ticket) && self.ticket.wake_when_done(context.waker()) {
            self.set.engine().hurry();
            Poll::Pending
        } else {
            Poll::Ready(self.take_outcome())
        }
    }
}

impl<B> Unpin for Pending<B> {}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(held) = self.buffer.take() {
            self.ticket.drop_when_done((self.into_orphan)(held));
        }
    }
}

impl<B> Held<B> {
    fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, which is not freed a second time.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B: ?Sized> Drop for Held<B> {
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
