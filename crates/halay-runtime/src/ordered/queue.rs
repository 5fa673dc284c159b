//! Ordered calls that were started and have returned. An engine runs them in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use halay_core::{Error, Result};
use halay_transport::{Doorbell, Progress, sleep};

use super::{NumberedCall, Ordered};
use crate::backend::Backend;
use crate::call::{Call, Tensor};
use crate::context::Context;
use crate::engine::{AfterSubmit, Driver, Engine};
use crate::ticket::{Interested, Ticket};
use crate::waiter::Waiter;

/// A blocking call that another thread made first has the links, and signals nobody when it ends.
const RETRY: Duration = Duration::from_millis(1);

const SMALL_BYTES: usize = 64 << 10;
/// How often a small call looks for its peers' data before it queues, if its caller would wait anyway.
const AWAITED_PASSES: usize = 256;

pub type Started = Engine<Queue>;

pub struct StartedCall {
    call: Call<'static>,
    ticket: Arc<Ticket>,
    /// The refusals that came just before it.
    refused: u32,
    /// Once it is on the links, which only the first can be.
    begun: Option<NumberedCall>,
}

pub struct Queue {
    stream: Arc<Ordered>,
    calls: VecDeque<StartedCall>,
    /// Those that have ended since they were last published.
    outcomes: Vec<(Arc<Ticket>, Option<Error>)>,
}

impl Started {
    pub fn open(stream: &Arc<Ordered>) -> Result<Arc<Self>> {
        let (calls, outcomes) = Default::default();
        let queue = Queue { stream: stream.clone(), calls, outcomes };
        Engine::new(stream.context.clone(), queue, VecDeque::new())
    }

    /// Gives a call its place on `stream`. Blocking calls now wait until it has ended.
    ///
    /// A small call with none ahead of it begins here, since it may well be done in less time than
    /// passing through the queue takes. One on a device is only enqueued, and so counts as small.
    #[inline]
    pub fn start(
        self: &Arc<Self>,
        stream: &Ordered,
        call: &mut Call<'static>,
        ticket: &Arc<Ticket>,
        mut then: AfterSubmit,
    ) -> Result<()> {
        self.admit(|inbox| {
            let (refused, mut begun) = (stream.take_refusals(), None);
            let is_small = !call.operation.uneven
                && (call.operation.on_gpu
                    || call.tensors.iter().map(Tensor::bytes).sum::<usize>() <= SMALL_BYTES);
            let backend = (is_small && !stream.has_started()).then(|| stream.backend.try_lock());
            let mut backend = backend.flatten();
            if let Some(backend) = &mut backend {
                let numbered = *begun.insert(stream.begin(call, refused));
                let passes =
                    if then == AfterSubmit::Wait { AWAITED_PASSES } else { stream.brief_passes };
                let outcome = stream.turn(backend, call, numbered).try_to_finish(passes);
                if !matches!(outcome, Ok(false)) {
                    call.tensors.clear();
                    ticket.finish(outcome.err());
                    return Ok(AfterSubmit::Nothing);
                }
                then = if then == AfterSubmit::Wait { then } else { AfterSubmit::Leave };
            }
            // This comes before the back end is unlocked, so that no blocking call slips in.
            let (call, ticket) = (call.take(), ticket.clone());
            push(inbox, stream, StartedCall { call, ticket, refused, begun });
            Ok(then)
        })
    }

    /// Takes over a call that has waited in another queue.
    pub fn adopt(
        self: &Arc<Self>,
        stream: &Ordered,
        call: Call<'static>,
        ticket: &Arc<Ticket>,
    ) -> Result<()> {
        self.admit(|inbox| {
            push(
                inbox,
                stream,
                StartedCall { call, ticket: ticket.clone(), refused: 0, begun: None },
            );
            Ok(AfterSubmit::Leave)
        })?;
        self.hurry();
        Ok(())
    }
}

#[inline(always)]
fn push(inbox: &mut VecDeque<StartedCall>, stream: &Ordered, call: StartedCall) {
    stream.started.store(stream.started.load(Relaxed) + 1, Relaxed);
    inbox.push_back(call);
}

impl Driver for Queue {
    type Shared = VecDeque<StartedCall>;

    #[inline]
    fn take_calls(&mut self, _: &Context, inbox: &mut Self::Shared) {
        match self.calls.is_empty() {
            true => std::mem::swap(&mut self.calls, inbox),
            false => self.calls.extend(inbox.drain(..)),
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    fn advance(&mut self, context: &Context, waiter: &mut Waiter, _: &Doorbell) -> Result<bool> {
        let Some(first) = self.calls.front_mut() else { return Ok(false) };
        let Some(mut backend) = self.stream.backend.try_lock() else { return Ok(false) };
        let is_new = first.begun.is_none();
        let begun =
            *first.begun.get_or_insert_with(|| self.stream.begin(&first.call, first.refused));
        waiter.note_transfer(&begun.signature);
        let mut turn = self.stream.turn(&mut backend, &mut first.call, begun);
        let outcome = if is_new { turn.start() } else { Ok(()) }.and_then(|()| turn.advance());
        drop(turn);
        drop(backend);
        match outcome {
            Ok(Progress::Done) => self.finish_first(None),
            Ok(progress) => return Ok(is_new || progress == Progress::Moved),
            Err(error) => {
                self.finish_first(Some(error.clone()));
                return context.check_open().and(Err(error));
            }
        }
        Ok(true)
    }

    #[cold]
    fn sleep(
        &mut self,
        _: &Context,
        waiter: &mut Waiter,
        bell: &Doorbell,
        idle: Duration,
        limit: Duration,
    ) -> Result<()> {
        match (self.calls.front().and_then(|first| first.begun), self.stream.backend.try_lock()) {
            (Some(NumberedCall { signature, .. }), Some(mut backend)) => {
                let channel = backend.blocked_on();
                let allowed = self.stream.allow_sleep(waiter, idle, signature, channel)?;
                sleep(&mut [channel], bell, allowed.min(limit));
            }
            _ => sleep(&mut [], bell, RETRY.min(limit)),
        }
        Ok(())
    }

    fn fail(&mut self, error: &Error) {
        if let Some(StartedCall { call, begun: Some(begun), .. }) = self.calls.front_mut() {
            let error =
                self.stream.turn(&mut self.stream.backend.lock(), call, *begun).fail(error.clone());
            self.finish_first(Some(error));
        }
        while let Some(first) = self.calls.front() {
            let kind = first.call.operation.kind;
            self.finish_first(Some(self.stream.context.about(kind, error.clone())));
        }
    }

    #[inline]
    fn has_outcomes(&self) -> bool {
        !self.outcomes.is_empty()
    }

    #[inline]
    fn publish(&mut self, _: &mut Self::Shared, interested: &mut Vec<Interested>) {
        let started = &self.stream.started;
        started.store(started.load(Relaxed) - self.outcomes.len(), Relaxed);
        for (ticket, error) in self.outcomes.drain(..) {
            interested.extend(ticket.finish(error));
        }
    }

    /// The links are the stream's.
    fn close(&mut self) {}
}

impl Queue {
    #[inline]
    fn finish_first(&mut self, error: Option<Error>) {
        self.outcomes.extend(self.calls.pop_front().map(|first| (first.ticket, error)));
    }
}
