//! A rank's place in its job: the process sets that it has, and their end.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use halay_core::{Error, ErrorKind, Log, Result};
use parking_lot::Mutex;

use crate::call::invalid;
use crate::context::{Context, Job};
use crate::device::SharedDevice;
use crate::named::Named;
use crate::signature::{WORLD, fingerprint};
use crate::streams::Streams;

const MAX_SETS: usize = 1024;
/// Other members may still be finishing the last calls of sets that this rank has removed.
const REMOVED_CHANNELS_KEPT: usize = 384;

/// Dropping it leaves the job.
pub struct Membership {
    job: Arc<Job>,
    device: SharedDevice,
    sets: Mutex<Sets>,
}

#[derive(Default)]
struct Sets {
    live: Vec<Arc<Streams>>,
    /// How many sets were made of each list of ranks, by its fingerprint. The members count alike,
    /// so they need not talk to agree on a new set's identifier.
    made: HashMap<u64, u64>,
    removed: VecDeque<(u64, u64)>,
    is_closing: bool,
}

impl Membership {
    /// Also returns the set of all ranks.
    pub fn new(job: Job, device: SharedDevice) -> Result<(Arc<Streams>, Arc<Self>)> {
        let (size, job) = (job.session.topology().size(), Arc::new(job));
        let context = Context::new(job.clone(), WORLD, (0..size).collect());
        let world = Arc::new(Streams::new(context, device.clone())?);
        let sets = Sets { live: vec![world.clone()], ..Sets::default() };
        Ok((world, Arc::new(Membership { job, device, sets: sets.into() })))
    }

    /// `members` include this rank.
    pub fn add(&self, members: Arc<[usize]>) -> Result<Arc<Streams>> {
        self.job.check_process()?;
        let mut sets = self.sets.lock();
        if sets.is_closing {
            return Err(shut_down());
        }
        if sets.live.len() > MAX_SETS {
            return Err(invalid(format!(
                "this rank is in {MAX_SETS} sets, which is the limit; remove some"
            )));
        }
        let list = fingerprint(members.iter().map(|&rank| rank as u64));
        let made = sets.made.entry(list).or_default();
        *made += 1;
        let context = Context::new(self.job.clone(), fingerprint([list, *made]), members);
        let streams = Arc::new(Streams::new(context, self.device.clone())?);
        sets.live.push(streams.clone());
        Ok(streams)
    }

    /// The named calls of each set that this rank is in.
    pub fn named_queues(&self) -> Result<Vec<Arc<Named>>> {
        self.job.check_process()?;
        Ok(self.sets.lock().live.iter().map(|streams| streams.named.clone()).collect())
    }

    pub fn remove(&self, streams: &Arc<Streams>) {
        if self.job.session.is_inherited() {
            return;
        }
        streams.begin_closing(&removed());
        let finished = streams.settle();
        streams.close();
        let mut sets = self.sets.lock();
        sets.live.retain(|live| !Arc::ptr_eq(live, streams));
        sets.removed.extend(finished);
        let excess = sets.removed.len().saturating_sub(REMOVED_CHANNELS_KEPT);
        sets.removed.drain(..excess);
    }

    /// The other ranks hear why before they see a link close.
    pub fn shut_down(&self) {
        if self.job.session.is_inherited() {
            return;
        }
        // A rank that made no call after the failure has not heard of it yet.
        if let Some(failure) = self.job.session.news().failure {
            self.job.diagnostics.write_postmortem(&failure);
        }
        let mut sets = self.sets.lock();
        sets.is_closing = true;
        let (live, mut finished) = (sets.live.clone(), Vec::from(sets.removed.clone()));
        drop(sets);

        live.iter().for_each(|streams| streams.begin_closing(&shut_down()));
        finished.extend(live.iter().flat_map(|streams| streams.settle()));
        if let Err(error) = self.job.diagnostics.stop_timeline() {
            Log(self.job.settings.log).warn(error);
        }
        self.job.session.leave(finished);
        live.iter().for_each(|streams| streams.close());
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.shut_down();
        if self.job.session.is_inherited() {
            // Dropping these would wait for threads and locks that only the parent has.
            std::mem::forget((
                self.job.clone(),
                self.device.take(),
                std::mem::take(self.sets.get_mut()),
            ));
        }
    }
}

fn shut_down() -> Error {
    Error::new(ErrorKind::ShutDown, "this rank's world was shut down; call init for a new one")
}

pub fn removed() -> Error {
    Error::new(ErrorKind::ShutDown, "this process set was removed")
}
