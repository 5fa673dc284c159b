//! The thread that drives the engine while no thread waits.
//!
//! With a core to spare it starts on a tensor at once. Otherwise any time that it takes comes out
//! of training, and so does waking it. It then looks in once a tick, and takes over only work that
//! has lain for a whole tick; a program that waits sooner does all the work on its own thread.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use halay_bootstrap::Topology;
use halay_core::{Error, ErrorKind, Result};
use halay_transport::{Pacer, WaitMode};

use super::{Driver, Engine, State};

const TICK: Duration = Duration::from_millis(2);

pub struct Background {
    thread: Option<JoinHandle<()>>,
    has_spare_core: bool,
    /// It sleeps with no timer, so new work must wake it.
    parked: bool,
    /// Since it last looked: work came; a waiter drove; somebody who does not block asked.
    stirred: bool,
    attended: bool,
    hurried: bool,
    /// A call is awaited by a program that lends no thread, so this one waits as that would.
    awaited: bool,
}

impl Background {
    pub fn new(topology: &Topology) -> Self {
        let has_spare_core = topology.core_share() > 1;
        Background {
            thread: None,
            has_spare_core,
            parked: false,
            stirred: false,
            attended: false,
            hurried: false,
            awaited: false,
        }
    }

    pub fn note_waiter(&mut self) {
        (self.attended, self.awaited) = (true, false);
    }

    pub fn note_awaited(&mut self) {
        self.awaited = true;
    }
}

impl<D: Driver> Engine<D> {
    /// Has the background thread start at once, for a caller that will not wait.
    pub fn hurry(&self) {
        self.state.lock().background.hurried = true;
        self.summons.notify_one();
    }

    /// Tells the background thread that there is work which nobody may be doing.
    pub(super) fn summon(&self, state: &mut State<D>) {
        state.background.stirred = true;
        if state.background.parked {
            self.summons.notify_one();
        }
    }

    /// A program that makes no call in a queue gets no thread for it.
    #[inline(always)]
    pub(super) fn start_background(self: &Arc<Self>, state: &mut State<D>) -> Result<()> {
        if state.background.thread.is_none() {
            let engine = self.clone();
            let thread =
                thread::Builder::new().name("halay-engine".into()).spawn(move || engine.attend());
            let refused =
                |error| Error::new(ErrorKind::System, format!("cannot start a thread: {error}"));
            state.background.thread = Some(thread.map_err(refused)?);
        }
        Ok(())
    }

    /// Lets pending calls finish or fail. The context must be closing.
    pub fn stop_background(&self) {
        let thread = self.state.lock().background.thread.take();
        self.summons.notify_one();
        // A waker or a buffer that the thread drops may have held the last handle to the world.
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }

    fn attend(&self) {
        let mut state = self.state.lock();
        let spare = state.background.has_spare_core;
        let pacer = Pacer::new(if spare { WaitMode::Spin } else { WaitMode::Sleep }, None);
        let mut overdue = false;
        loop {
            let (closing, has_work) = (self.context.is_closing(), self.has_work(&state));
            if closing && !has_work {
                return;
            }
            let unattended = has_work && !self.has_waiters();
            let background = &mut state.background;
            let hurried = std::mem::take(&mut background.hurried);
            if unattended && (spare || closing || hurried || overdue) {
                let is_awaited = std::mem::take(&mut background.awaited);
                let pacer = if is_awaited { self.context.job.pacer } else { pacer };
                self.drive(&mut state, Some(pacer), None, || self.has_waiters());
                overdue = false;
            } else if !spare && !closing && (std::mem::take(&mut background.stirred) || unattended)
            {
                background.attended = false;
                self.summons.wait_for(&mut state, TICK);
                overdue = unattended && !state.background.attended;
            } else {
                background.parked = true;
                self.summons.wait(&mut state);
                (state.background.parked, overdue) = (false, false);
            }
        }
    }
}
