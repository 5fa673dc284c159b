//! A rank's business with its neighbours in the control tree, whatever its program is doing: the
//! job's clock, the census of stalled calls, the timeline, and its status.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use halay_bootstrap::{ControlHandler, ControlSender, Delivery, Session, Topology};
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Result};
use halay_engine::census::{Census, CensusMessage, Findings};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::status::{Postmortem, Registry};
use crate::timeline::{Event, Writer};

/// A frozen rank holds a census up until it counts as lost.
const CENSUS_TIMEOUT: Duration = Duration::from_secs(2);
/// Events leave a rank with each heartbeat, or once there are this many.
const EVENTS_HELD: usize = 1024;

pub struct Diagnostics {
    rank: usize,
    pub registry: Registry,
    postmortem: Arc<Postmortem>,
    control_sender: ControlSender,
    /// The job's clock is rank 0's, in nanoseconds. It read `origin_ns` at `origin`.
    origin: Instant,
    origin_ns: AtomicU64,
    recording: AtomicBool,
    /// Whether ranks below may hold events, as they can after recording has been switched off.
    has_recorded: AtomicBool,
    state: Mutex<State>,
    /// Signals the end of a census.
    concluded: Condvar,
}

struct State {
    census: Census,
    /// The latest result, and how many there have been.
    findings: (Arc<Findings>, u64),
    events: Vec<Event>,
    /// On rank 0 alone.
    writer: Option<Writer>,
}

#[derive(Serialize, Deserialize)]
enum ControlMessage {
    /// `asked_ns` is on the asker's own clock.
    TimeAsked {
        asked_ns: u64,
    },
    TimeTold {
        asked_ns: u64,
        told_ns: u64,
    },
    Census(CensusMessage),
    Record(bool),
    Events(usize, Vec<Event>),
}

impl Diagnostics {
    pub fn new(session: &Session, settings: &Settings) -> Self {
        let (rank, size) = (session.topology().rank(), session.topology().size());
        let (origin, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let state = State {
            census: Census::new(rank, size),
            findings: Default::default(),
            events: Vec::new(),
            writer: None,
        };
        let diagnostics = Diagnostics {
            rank,
            registry: Registry::new(session),
            postmortem: Postmortem::new(session, settings).into(),
            control_sender: session.control_sender(),
            origin,
            origin_ns: AtomicU64::new(wall.as_nanos() as u64),
            recording: AtomicBool::new(false),
            has_recorded: AtomicBool::new(false),
            state: Mutex::new(state),
            concluded: Condvar::new(),
        };
        diagnostics.ask_the_time();
        diagnostics
    }

    /// This rank's own clock. The job's can jump when it is corrected, so only what leaves the rank
    /// is on that.
    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    #[inline]
    pub fn to_job_clock(&self, own_ns: u64) -> u64 {
        self.origin_ns.load(Ordering::Relaxed).wrapping_add(own_ns)
    }

    #[inline]
    pub fn to_own_clock(&self, job_ns: u64) -> u64 {
        job_ns.saturating_sub(self.origin_ns.load(Ordering::Relaxed))
    }

    /// Leaves a record of this rank's last calls, for the first `failure` alone.
    #[cold]
    pub fn write_postmortem(&self, failure: &Error) {
        let now_ns = self.now_ns();
        let record = || self.registry.record(now_ns, Some(failure));
        self.postmortem.write(failure, self.to_job_clock(now_ns), record);
        if failure.kind() == ErrorKind::Timeout {
            self.postmortem.wait_for_hung_ranks();
        }
    }

    /// The same for a rank whose program may never make another call. A disk can block, so
    /// another thread writes.
    fn start_postmortem(&self, failure: Error) {
        let (postmortem, now_ns) = (self.postmortem.clone(), self.now_ns());
        let (record, time_ns) =
            (self.registry.record(now_ns, Some(&failure)), self.to_job_clock(now_ns));
        let write = move || postmortem.write(&failure, time_ns, || record);
        let _ = thread::Builder::new().name("halay-record".into()).spawn(write);
    }

    /// What all ranks are waiting for, unless they take too long to say.
    pub fn take_census(&self) -> Option<Arc<Findings>> {
        let mut state = self.state.lock();
        let before = state.findings.1;
        self.hear_census(&mut state, self.rank, CensusMessage::Wanted);
        self.concluded.wait_while_for(
            &mut state,
            |state| state.findings.1 == before,
            CENSUS_TIMEOUT,
        );
        (state.findings.1 > before).then(|| state.findings.0.clone())
    }

    #[inline]
    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed)
    }

    /// The `events` are on this rank's own clock.
    pub fn record(&self, events: impl IntoIterator<Item = Event>) {
        let mut state = self.state.lock();
        for event in events {
            state.events.push(event.retimed(|own_ns| self.to_job_clock(own_ns)));
            if state.events.len() == EVENTS_HELD {
                self.send_events(&mut state);
            }
        }
    }

    /// Only rank 0 opens `path`, and has the other ranks record.
    pub fn start_timeline(
        &self,
        topology: &Topology,
        settings: &Settings,
        path: &Path,
    ) -> Result<()> {
        if self.rank == 0 {
            self.stop_timeline()?;
            self.state.lock().writer =
                Some(Writer::start(topology, settings, path, self.to_job_clock(self.now_ns()))?);
        }
        self.switch_recording(&self.state.lock(), true, self.rank == 0);
        Ok(())
    }

    /// Sends on what this rank's subtree has recorded. On rank 0, it also finishes the file.
    pub fn stop_timeline(&self) -> Result<()> {
        if self.has_recorded.swap(false, Ordering::Relaxed) {
            self.switch_recording(&self.state.lock(), false, self.rank == 0);
            // Events go ahead of a rank's answer. One census may have been under way already.
            let has_children = !self.state.lock().census.children().is_empty();
            if has_children {
                let _ = self.take_census().and_then(|_| self.take_census());
            }
        }
        let mut state = self.state.lock();
        self.send_events(&mut state);
        let writer = state.writer.take();
        drop(state);
        writer.map_or(Ok(()), Writer::finish)
    }

    fn switch_recording(&self, state: &State, on: bool, below_too: bool) {
        self.recording.store(on, Ordering::Relaxed);
        self.has_recorded.fetch_or(on, Ordering::Relaxed);
        for &child in state.census.children().iter().filter(|_| below_too) {
            self.post(child, &ControlMessage::Record(on));
        }
    }

    fn send_events(&self, state: &mut State) {
        if !state.events.is_empty() {
            let events = std::mem::take(&mut state.events);
            self.pass_events(state, self.rank, events);
        }
    }

    fn pass_events(&self, state: &mut State, rank: usize, events: Vec<Event>) {
        match (state.census.parent(), &mut state.writer) {
            (Some(parent), _) => self.post(parent, &ControlMessage::Events(rank, events)),
            (None, Some(writer)) if writer.has_room() => writer.write(rank, events),
            (None, _) => self.switch_recording(state, false, true),
        }
    }

    fn hear_census(&self, state: &mut State, from: usize, message: CensusMessage) {
        self.send_events(state);
        let waits = || self.registry.queues().into_iter().flat_map(|queue| queue.waits());
        state.census.handle_message(from, message, || Findings::of(self.rank, waits()));
        self.follow_census(state);
    }

    fn follow_census(&self, state: &mut State) {
        while let Some((to, message)) = state.census.poll_message() {
            self.post(to, &ControlMessage::Census(message));
        }
        if let Some(findings) = state.census.poll_result() {
            state.findings = (Arc::new(findings), state.findings.1 + 1);
            self.concluded.notify_all();
        }
    }

    fn ask_the_time(&self) {
        if let Some(parent) = self.state.lock().census.parent() {
            self.post(parent, &ControlMessage::TimeAsked { asked_ns: self.now_ns() });
        }
    }

    /// The parent read its clock between the question and now. This one moves only as far as it
    /// must to agree, so a slow answer does no harm.
    fn set_clock(&self, asked_ns: u64, told_ns: u64) {
        let nearest_ns =
            told_ns.max(self.to_job_clock(asked_ns)).min(self.to_job_clock(self.now_ns()));
        self.origin_ns.fetch_add(told_ns.wrapping_sub(nearest_ns), Ordering::Relaxed);
    }

    fn read(&self, from: usize, message: ControlMessage) {
        match message {
            ControlMessage::TimeAsked { asked_ns } => {
                self.post(
                    from,
                    &ControlMessage::TimeTold {
                        asked_ns,
                        told_ns: self.to_job_clock(self.now_ns()),
                    },
                );
            }
            ControlMessage::TimeTold { asked_ns, told_ns } => self.set_clock(asked_ns, told_ns),
            ControlMessage::Census(message) => {
                self.hear_census(&mut self.state.lock(), from, message)
            }
            ControlMessage::Record(on) => self.switch_recording(&self.state.lock(), on, true),
            ControlMessage::Events(rank, events) => {
                self.pass_events(&mut self.state.lock(), rank, events)
            }
        }
    }

    fn post(&self, neighbour: usize, message: &ControlMessage) {
        if let Ok(bytes) = postcard::to_stdvec(message) {
            self.control_sender.post(neighbour, bytes);
        }
    }
}

impl ControlHandler for Diagnostics {
    fn attend(&self, delivery: Delivery) {
        match delivery {
            // No sum rests on a message, so one that makes no sense can be dropped.
            Delivery::Message(from, bytes) => {
                if let Ok(message) = postcard::from_bytes(&bytes) {
                    self.read(from, message);
                }
            }
            Delivery::Loss(neighbour) => {
                let mut state = self.state.lock();
                state.census.handle_loss(neighbour);
                self.follow_census(&mut state);
            }
            Delivery::Attachment(neighbour) => {
                self.state.lock().census.handle_attachment(neighbour)
            }
            Delivery::Failure(failure) => self.start_postmortem(failure),
            Delivery::Tick => {
                self.registry.set_coarse_time(self.now_ns());
                self.ask_the_time();
                self.send_events(&mut self.state.lock());
            }
        }
    }

    fn status(&self, failure: Option<&Error>) -> Vec<u8> {
        serde_json::to_vec(&self.registry.record(self.now_ns(), failure)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_clock_moves_only_when_the_parents_cannot_be_the_same() {
        const HOUR_NS: u64 = 3_600_000_000_000;
        let settings = Settings::default();
        let diagnostics =
            Diagnostics::new(&Session::join(None, &settings, None).unwrap(), &settings);
        let (asked_ns, start_ns) = (diagnostics.now_ns(), diagnostics.to_job_clock(0));
        diagnostics.set_clock(asked_ns, diagnostics.to_job_clock(diagnostics.now_ns()));
        assert_eq!(diagnostics.to_job_clock(0), start_ns);
        for told_ns in [start_ns + HOUR_NS, start_ns - HOUR_NS] {
            diagnostics.set_clock(asked_ns, told_ns);
            assert!((asked_ns..=diagnostics.now_ns()).contains(&diagnostics.to_own_clock(told_ns)));
            assert!(diagnostics.now_ns() < HOUR_NS);
        }
    }
}
