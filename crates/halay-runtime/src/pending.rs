//! Calls that return at once, and the handle that keeps their buffers alive and out of reach.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute};
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use halay_core::loans::Loan;
use halay_core::{Error, Result};
use halay_engine::Kind;
use parking_lot::Mutex;

use crate::call::{Call, Collective, Handover, Operand, attach_residuals, attribute};
use crate::engine::AfterSubmit;
use crate::failed::Failed;
use crate::messages::{Description, Envelope};
use crate::named::{Naming, about};
use crate::residuals::Residual;
use crate::set::Set;
use crate::streams::Streams;
use crate::ticket::{Held, Orphan, Ticket};

/// How ranks match a call that returns at once.
pub enum Matching {
    Name(Naming),
    /// By its place among the set's ordered calls.
    Order,
    /// It is a send or a receive.
    Envelope(Envelope),
}

/// A call that waits for its collective, and for buffers that live for `'b`.
#[must_use]
pub struct Submission<'a, 'b> {
    set: &'a Set,
    pub matching: Matching,
    /// Whether the caller waits for it or polls it next, so that no other thread need wake yet.
    pub is_awaited: bool,
    /// A binding's hold on the buffers, if that is to end with the call.
    pub loans: Vec<Loan>,
    /// One for each operand of a quantised call, or none. They replace those of its name.
    pub residuals: Vec<Residual>,
    scope: Option<&'a Tickets>,
    /// A shorter `'b` would admit buffers that die before their call does.
    invariant: PhantomData<&'b mut &'b ()>,
}

/// Where a call waits.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Named,
    Started,
    Messages(Description),
}

/// A call in flight. Get its buffer back with [`wait`](Self::wait), or with `.await` on any
/// runtime.
///
/// Dropping it does not cancel the call, since other ranks count on it: the buffer is freed once the
/// call is done. Forgetting it leaks the buffer and this rank's handle on the job, so call
/// `world.shutdown()` before the process ends.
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
    set: Set,
    queue: Queue,
    ticket: Arc<Ticket>,
    /// Until it is given back.
    buffer: Option<Held<B>>,
    /// Makes the buffer something that the ticket can keep.
    into_orphan: fn(Held<B>) -> Orphan,
}

/// The calls of a scope.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<Vec<(Queue, Arc<Ticket>)>>);

impl Tickets {
    /// Returns the buffers of earlier calls that are over, for the caller to drop.
    fn add(&self, queue: Queue, ticket: Arc<Ticket>) -> Vec<Orphan> {
        let (mut tickets, mut spent) = (self.0.lock(), Vec::new());
        if tickets.len() == tickets.capacity() {
            // A scope around a whole training run must not grow with it.
            let done =
                tickets.extract_if(.., |(_, ticket)| ticket.is_done() && !ticket.has_error());
            spent.extend(done.filter_map(|(_, ticket)| ticket.take_orphan()));
            let kept = tickets.len();
            tickets.reserve(kept);
        }
        tickets.push((queue, ticket));
        spent
    }

    pub fn take(&self) -> Vec<(Queue, Arc<Ticket>)> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Set {
    #[inline]
    pub fn submission(&self, matching: Matching) -> Submission<'_, 'static> {
        Submission::new(self, matching, None)
    }
}

impl<'a, 'b> Submission<'a, 'b> {
    /// Without a `scope`, `'b` must be `'static`.
    #[inline]
    pub(crate) fn new(set: &'a Set, matching: Matching, scope: Option<&'a Tickets>) -> Self {
        let (is_awaited, loans, residuals, invariant) = Default::default();
        Submission { set, matching, is_awaited, loans, residuals, scope, invariant }
    }

    /// Submits a collective on the `operands` that it finds in `buffers`, as one call.
    pub fn call<B: Send + 'b>(
        self,
        collective: Collective,
        buffers: B,
        operands: impl for<'c> FnOnce(&'c mut B) -> Result<Vec<Operand<'c>>>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.launch(collective.kind, buffers, |streams, call, buffers| {
            call.fill_group(
                streams.context(),
                streams.device_buffers(),
                collective,
                operands(buffers)?,
            )
        })
    }

    /// The same for one operand, which needs no list.
    #[inline(always)]
    pub fn call_one<B: Send + 'b>(
        self,
        collective: Collective,
        buffers: B,
        operand: impl for<'c> FnOnce(&'c mut B) -> Result<Operand<'c>>,
    ) -> Result<Pending<B>, Failed<B>> {
        self.launch(collective.kind, buffers, |streams, call, buffers| {
            call.fill(streams.context(), || streams.device_buffers(), collective, operand(buffers)?)
        })
    }

    /// `'b` is `'static`, or else the lifetime of a scope. Before that ends, even by unwinding, the
    /// scope waits for every ticket and drops its orphan.
    fn launch<B: Send + 'b>(
        self,
        kind: Kind,
        buffer: B,
        fill: impl for<'c> FnOnce(&Streams, &mut Call<'c>, &'c mut B) -> Result<()>,
    ) -> Result<Pending<B>, Failed<B>> {
        let Submission { set, matching, is_awaited, loans, residuals, scope, .. } = self;
        let mut held = Held(NonNull::from(Box::leak(Box::new(buffer))));
        let mut call = Call::empty(kind);
        // SAFETY: the box is alive, and is not touched again until the ticket is done, by when the
        // engine has dropped the call. The box is freed only after that, or leaks with a forgotten
        // handle. What it borrows lives for `'b`, and the ticket is done before that ends.
        let filled = unsafe {
            let call = transmute::<&mut Call<'static>, &mut Call<'_>>(&mut call);
            fill(set.streams(), call, held.0.as_mut())
        };
        attach_residuals(&mut call.tensors, residuals);
        let handover = call.handover().filter(|_| filled.is_ok()).cloned();
        let ticket = Arc::new(Ticket::new(scope.is_some(), handover, loans));
        let into_orphan = |held: Held<B>| {
            let erased: NonNull<dyn Send + 'b> = ManuallyDrop::new(held).0;
            // SAFETY: a ticket takes an orphan only before it is done, and it is dropped within `'b`.
            Held(unsafe { transmute::<NonNull<dyn Send + 'b>, NonNull<dyn Send>>(erased) })
        };
        let queue = match &matching {
            Matching::Name(_) => Queue::Named,
            Matching::Order => Queue::Started,
            Matching::Envelope(envelope) => Queue::Messages(envelope.describe(set.context(), kind)),
        };
        // Entering a queue can run the program's destructors, so the buffer is first made safe from
        // their panics.
        let mut pending =
            Pending { set: set.clone(), queue, ticket, buffer: Some(held), into_orphan };
        let spent = scope.map(|tickets| tickets.add(queue, pending.ticket.clone()));
        let entered =
            filled.and_then(|()| enter(set, &matching, is_awaited, &mut call, &pending.ticket));
        call.tensors.clear();
        let outcome = match entered {
            Ok(()) => Ok(pending),
            Err(error) => {
                pending.ticket.finish(None);
                let error = refusal(set, kind, &matching, error);
                Err(Failed::new(error, pending.take_buffer()))
            }
        };
        drop(spent);
        outcome
    }
}

/// A queue takes the `call` unless it has ended or is refused.
#[inline(always)]
fn enter(
    set: &Set,
    matching: &Matching,
    is_awaited: bool,
    call: &mut Call<'static>,
    ticket: &Arc<Ticket>,
) -> Result<()> {
    // One pass sends a small call on its way.
    let (streams, then) =
        (set.streams(), if is_awaited { AfterSubmit::Wait } else { AfterSubmit::Drive(1) });
    match matching {
        Matching::Name(naming) => {
            streams.named.submit(naming, &streams.device, call.take(), ticket.clone(), is_awaited)
        }
        Matching::Order => streams.started()?.start(&streams.ordered, call, ticket, then),
        Matching::Envelope(envelope) => {
            streams.messages()?.post(*envelope, call.take(), ticket.clone(), then)
        }
    }
}

/// As [`Pending::is_done`], but it sets no thread to work.
#[inline]
pub fn has_ended<B>(pending: &Pending<B>) -> bool {
    pending.ticket.is_done()
}

/// That of a call's buffers, if they are on a device.
pub fn handover_of<B>(pending: &Pending<B>) -> Option<Arc<dyn Handover>> {
    pending.ticket.handover.clone()
}

#[cold]
fn refusal(set: &Set, kind: Kind, matching: &Matching, error: Error) -> Error {
    let (context, error) = (set.context(), attribute(set.context(), error));
    match matching {
        Matching::Name(naming) => about(kind, &naming.name, error),
        Matching::Order => {
            set.note_refusal(kind);
            context.about(kind, error)
        }
        Matching::Envelope(envelope) => context.about(envelope.describe(context, kind), error),
    }
}

impl Queue {
    /// Does the queue's work on this thread until `ticket` is done, or until the `deadline`.
    #[inline]
    pub fn wait(self, set: &Set, ticket: &Arc<Ticket>, deadline: Option<Instant>) {
        if is_done(set, ticket) {
            return;
        }
        let (streams, is_done) = (set.streams(), || ticket.is_done());
        match self {
            Queue::Named => streams.named.drive_until(is_done, deadline),
            Queue::Started => _ = streams.started().map(|to| to.drive_until(is_done, deadline)),
            Queue::Messages(description) => {
                _ = streams.messages().map(|to| {
                    to.note_wait(description, ticket);
                    to.drive_until(|| is_done() || ticket.forwarded.get().is_some(), deadline);
                });
                if let Some(started) = streams.device_messages.queue_of(ticket) {
                    started.drive_until(is_done, deadline);
                }
            }
        }
    }

    fn hurry(self, streams: &Streams) {
        match self {
            Queue::Named => streams.named.hurry(),
            Queue::Started => _ = streams.started().map(|to| to.hurry()),
            Queue::Messages(_) => _ = streams.messages().map(|to| to.hurry()),
        }
    }
}

/// In a forked child nothing drives, so a call that was pending fails.
#[inline]
fn is_done(set: &Set, ticket: &Ticket) -> bool {
    let fail = |error: &Error| drop(ticket.finish(Some(error.clone())));
    ticket.is_done() || set.job().check_process().inspect_err(fail).is_err()
}

impl<B> Pending<B> {
    /// Blocks until the call is done, and meanwhile does the engine's work on this thread.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.queue.wait(&self.set, &self.ticket, None);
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
        if !timeout.is_zero() {
            self.queue.wait(&self.set, &self.ticket, Instant::now().checked_add(timeout));
        }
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
        let done = is_done(&self.set, &self.ticket);
        if !done {
            self.queue.hurry(self.set.streams());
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

    fn take_buffer(&mut self) -> B {
        assert!(self.ticket.is_done());
        self.buffer.take().expect("a Pending was polled after it had completed").into_inner()
    }

    fn take_outcome(&mut self) -> Result<B, Failed<B>> {
        let (handed_over, buffer) = (self.ticket.hand_over(), self.take_buffer());
        match self.ticket.take_error().or(handed_over.err()) {
            None => Ok(buffer),
            Some(error) => Err(Failed::new(error, buffer)),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !is_done(&self.set, &self.ticket) && self.ticket.wake_when_done(context.waker()) {
            self.queue.hurry(self.set.streams());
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

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.ticket.is_done()).finish_non_exhaustive()
    }
}
