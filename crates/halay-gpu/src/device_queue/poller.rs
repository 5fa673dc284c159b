//! The thread that asks the driver which work has finished, and NCCL whether any has failed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use halay_core::Result;
use parking_lot::MutexGuard;

use super::{Connected, DeviceQueue, Enqueued, State};

const PERIOD: Duration = Duration::from_millis(2);
/// While a thread waits for an event.
const SHORT_PERIOD: Duration = Duration::from_micros(100);
/// It goes on for this long with no work, so that a run of calls never has to wake it.
const LINGER: Duration = Duration::from_millis(200);

impl DeviceQueue {
    pub(super) fn run_poller(&self) {
        self.device.driver().ignore_captures();
        let (mut state, mut last_work) = (self.state.lock(), Instant::now());
        while !state.is_stopping {
            if !state.is_active {
                self.to_poller.wait(&mut state);
                continue;
            }
            if state.has_work() {
                MutexGuard::unlocked(&mut state, || {
                    self.sound_alarms();
                    self.look();
                });
                last_work = Instant::now();
            }
            state.is_active = state.has_work() || last_work.elapsed() < LINGER;
            let is_awaited = !state.alarms.is_empty() || state.synchronizing > 0;
            if !state.is_stopping {
                self.to_poller.wait_for(&mut state, if is_awaited { SHORT_PERIOD } else { PERIOD });
            }
        }
    }

    /// Has this thread and the watch look at the work that `state` now has.
    pub(super) fn activate(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_active, true) {
            self.to_poller.notify_one();
            self.to_watch.notify_one();
        }
    }

    fn sound_alarms(&self) {
        let mut alarms = std::mem::take(&mut self.state.lock().alarms);
        let due = alarms.extract_if(.., |(event, _)| event.has_passed() != Ok(false));
        if let Some(context) = due.filter_map(|(_, context)| context.upgrade()).last() {
            context.job.session.wake_sleepers();
        }
        self.state.lock().alarms.append(&mut alarms);
    }

    fn look(&self) {
        let state = self.state.lock();
        let (mut enqueued, oldest) = (state.enqueued.clone(), state.oldest());
        let communicators: Vec<_> = state.communicators.values().cloned().collect();
        drop(state);

        let mut health = Ok(());
        enqueued.retain(|work| {
            work.done.has_passed().map_err(|error| health = Err(error)).unwrap_or(true)
        });
        // A kernel can end because of an error, so that is looked for before its work counts as done.
        let health = health.and_then(|()| communicators.iter().try_for_each(|one| self.ask(one)));
        if let Err(error) = health
            && let Some(context) = oldest.and_then(|origin| origin.context.upgrade())
            && self.check_health().is_ok()
        {
            self.fail(&context, error);
        }
        self.retire(enqueued);
    }

    /// A communicator whose set has just been closed has no errors to give.
    fn ask(&self, Connected { communicator, .. }: &Connected) -> Result<()> {
        let is_it = |open: &Connected| Arc::ptr_eq(&open.communicator, communicator);
        let is_open = || self.state.lock().communicators.values().any(is_it);
        communicator
            .is_idle()
            .map(drop)
            .or_else(|error| if is_open() { Err(error) } else { Ok(()) })
    }

    fn retire(&self, mut finished: Vec<Arc<Enqueued>>) {
        if finished.is_empty() {
            return;
        }
        for work in &finished {
            self.spare_pinned.lock().append(&mut work.pinned.lock());
        }
        let mut state = self.state.lock();
        let mut next = finished.iter().peekable();
        state.enqueued.retain(|work| next.next_if(|over| Arc::ptr_eq(over, work)).is_none());
        state.retired.append(&mut finished);
        self.to_issuer.notify_one();
        self.changed.notify_all();
    }
}
