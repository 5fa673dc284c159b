//! A rank's station from its first GPU buffer to its end. A rank that has none loads nothing.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Result};
use halay_cuda::Device;
use parking_lot::Mutex;

use super::{State, Station};
use crate::context::{Context, Job};

/// How long the end of a set waits for NCCL, or for work that has been aborted.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Port(Mutex<Option<Crew>>);

struct Crew {
    station: Arc<Station>,
    threads: Vec<JoinHandle<()>>,
}

impl Port {
    pub fn station(&self) -> Option<Arc<Station>> {
        self.0.lock().as_ref().map(|crew| crew.station.clone())
    }

    /// The station, which is made on GPU `number` if there is none.
    pub fn open(&self, context: &Context, number: usize) -> Result<Arc<Station>> {
        let mut crew = self.0.lock();
        if let Some(crew) = &*crew {
            return Ok(crew.station.clone());
        }
        let own =
            |error: Error| error.during(context.own_label()).blaming(context.global(context.rank));
        Ok(crew.insert(Crew::start(number).map_err(own)?).station.clone())
    }

    /// Waits for the work that `sets` now have on the GPU, unless that fails.
    pub fn synchronize(&self, sets: &[u64]) -> Result<()> {
        let Some(station) = self.station() else { return Ok(()) };
        let mut state = station.state.lock();
        let theirs = state.flights.iter().filter(|flight| sets.contains(&flight.origin.set));
        let awaited: Vec<_> = theirs.map(|flight| flight.done.clone()).collect();
        for done in awaited.iter().rev() {
            station.changed.wait_while(&mut state, |state| {
                state.failure.is_none()
                    && state.flights.iter().any(|flight| Arc::ptr_eq(&flight.done, done))
            });
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Other ranks count on the calls that this one has enqueued, so it may not leave before them.
    pub fn drain(&self, sets: &[u64]) {
        if let Some(station) = self.station().filter(|_| self.synchronize(sets).is_err()) {
            let is_busy = |state: &mut State| !state.flights.is_empty();
            station.changed.wait_while_for(&mut station.state.lock(), is_busy, PATIENCE);
        }
    }

    /// Ends the communicators of `sets`, which are drained. NCCL may wait for ranks that stay on,
    /// so that happens on threads that can be left to it.
    pub fn close(&self, job: &Job, sets: &[u64]) {
        let Some(station) = self.station() else { return };
        station.ids.lock().retain(|set, _| !sets.contains(set));
        let take = |set| station.state.lock().communicators.remove(set);
        let (has_failed, start) = (job.session.news().failure.is_some(), Instant::now());
        let (sender, closed) = mpsc::channel::<()>();
        for communicator in sets.iter().filter_map(take) {
            let sender = sender.clone();
            let _ = thread::Builder::new().name("halay-gpu-close".into()).spawn(move || {
                if has_failed {
                    communicator.abort()
                } else {
                    communicator.close(PATIENCE / 2)
                }
                drop((communicator, sender));
            });
        }
        drop(sender);
        let _ = closed.recv_timeout(PATIENCE.saturating_sub(start.elapsed()));
    }
}

impl Crew {
    fn start(number: usize) -> Result<Crew> {
        let station = Arc::new(Station::new(Device::open(number)?)?);
        let mut crew = Crew { station, threads: Vec::new() };
        let jobs: [(_, fn(&Station)); 2] =
            [("halay-gpu", Station::run_issuer), ("halay-gpu-watch", Station::run_watch)];
        for (name, run) in jobs {
            let station = crew.station.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || run(&station));
            let refused =
                |error| Error::new(ErrorKind::System, format!("cannot start a thread: {error}"));
            crew.threads.push(thread.map_err(refused)?);
        }
        Ok(crew)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let station = &self.station;
        station.state.lock().is_stopping = true;
        station.to_issuer.notify_one();
        station.to_watch.notify_one();
        // One of them may have dropped the last handle to the job.
        let own = thread::current().id();
        for thread in self.threads.drain(..).filter(|thread| thread.thread().id() != own) {
            let _ = thread.join();
        }
        // The GPU is stuck with work that it may yet do, so what that uses cannot be freed.
        if !station.state.lock().flights.is_empty() {
            std::mem::forget(station.clone());
        }
    }
}
