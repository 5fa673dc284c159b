//! Ordered calls that were started and have returned. The engine's driver runs them in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use halay_core::{Error, Result};
use halay_transport::{Channel, Progress};

use super::{NumberedCall, Ordered};
use crate::backend::Backend;
use crate::call::Call;
use crate::named::Ticket;
use crate::waiter::Waiter;

/// A blocking call that another thread made first has the links, and signals nobody when it ends.
const RETRY: Duration = Duration::from_millis(1);

pub struct Started {
    call: Call<'static>,
    ticket: Arc<Ticket>,
    /// The refusals that came just before it.
    refused: u32,
}

pub struct Queue {
    stream: Arc<Ordered>,
    calls: VecDeque<Started>,
    /// Once the first of them is on the links.
    begun: Option<NumberedCall>,
    /// Those that have ended since the engine last took them.
    pub outcomes: Vec<(Arc<Ticket>, Option<Error>)>,
}

impl Ordered {
    /// Gives a call its place: blocking calls now wait until it is [released](Self::release).
    pub(crate) fn reserve(&self, call: Call<'static>, ticket: Arc<Ticket>) -> Started {
        self.started.fetch_add(1, Ordering::Relaxed);
        Started { call, ticket, refused: self.take_refusals() }
    }

    pub fn release(&self) {
        self.started.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Queue {
    pub fn new(stream: Arc<Ordered>) -> Self {
        Queue { stream, calls: VecDeque::new(), begun: None, outcomes: Vec::new() }
    }

    pub fn push(&mut self, call: Started) {
        self.calls.push_back(call);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Makes one pass over the first call. Returns whether anything moved.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(first) = self.calls.front_mut() else { return Ok(false) };
        let Some(backend) = self.stream.backend.try_lock() else { return Ok(false) };
        let is_new = self.begun.is_none();
        let begun =
            *self.begun.get_or_insert_with(|| self.stream.begin(&first.call, first.refused));
        let mut turn = self.stream.turn(backend, &mut first.call, begun);
        let outcome = if is_new { turn.start() } else { Ok(()) }.and_then(|()| turn.advance());
        drop(turn);
        match outcome {
            Ok(Progress::Done) => self.finish_first(None),
            Ok(progress) => return Ok(is_new || progress == Progress::Moved),
            Err(error) => {
                self.finish_first(Some(error.clone()));
                return self.stream.context.check_open().and(Err(error));
            }
        }
        Ok(true)
    }

    /// Has `sleep` wait on the first call's links, if there is one, for as long as that call may.
    pub fn sleep(
        &mut self,
        waiter: &mut Waiter,
        idle: Duration,
        sleep: impl FnOnce(Option<&mut Channel>, Duration),
    ) -> Result<()> {
        match (self.begun, self.stream.backend.try_lock()) {
            (Some(NumberedCall { signature, .. }), Some(mut backend)) => {
                let channel = backend.blocked_on();
                let limit = self.stream.allow_sleep(waiter, idle, signature, channel)?;
                sleep(Some(channel), limit);
            }
            _ => sleep(None, if self.is_empty() { Duration::MAX } else { RETRY }),
        }
        Ok(())
    }

    pub fn fail(&mut self, error: &Error) {
        if let Some((first, begun)) = self.calls.front_mut().zip(self.begun) {
            let mut turn = self.stream.turn(self.stream.backend.lock(), &mut first.call, begun);
            let error = turn.fail(error.clone());
            drop(turn);
            self.finish_first(Some(error));
        }
        while let Some(first) = self.calls.front() {
            self.finish_first(Some(error.clone().during(first.call.operation.kind)));
        }
    }

    fn finish_first(&mut self, error: Option<Error>) {
        self.begun = None;
        self.outcomes.extend(self.calls.pop_front().map(|first| (first.ticket, error)));
    }
}
