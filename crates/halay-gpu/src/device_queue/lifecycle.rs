//! A rank's device queue from its first GPU buffer to its end. A rank that has none loads nothing.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Result};
use halay_cuda::Device;
use parking_lot::Mutex;

use super::{Connected, DeviceQueue, State};
use halay_runtime::context::Job;

/// How long the end of a set waits for NCCL, or for work that has been aborted.
const PATIENCE: Duration = Duration::from_secs(2);

/// A rank's GPU, which is that of its first buffer.
#[derive(Default)]
pub struct Gpu(Mutex<Option<QueueThreads>>);

struct QueueThreads {
    device_queue: Arc<DeviceQueue>,
    threads: Vec<JoinHandle<()>>,
}

impl Gpu {
    pub(crate) fn device_queue(&self) -> Option<Arc<DeviceQueue>> {
        self.0.lock().as_ref().map(|queue_threads| queue_threads.device_queue.clone())
    }

    /// The device queue, which is made on GPU `number` if there is none.
    pub(crate) fn open(&self, number: usize) -> Result<Arc<DeviceQueue>> {
        let mut queue_threads = self.0.lock();
        if let Some(queue_threads) = &*queue_threads {
            return Ok(queue_threads.device_queue.clone());
        }
        Ok(queue_threads.insert(QueueThreads::start(number)?).device_queue.clone())
    }

    /// Waits for the work that `sets` now have on the GPU, unless that fails.
    pub(crate) fn synchronize(&self, sets: &[u64]) -> Result<()> {
        let Some(device_queue) = self.device_queue() else { return Ok(()) };
        let mut state = device_queue.state.lock();
        let theirs = state.enqueued.iter().filter(|work| sets.contains(&work.origin.set));
        let awaited: Vec<_> = theirs.map(|work| work.done.clone()).collect();
        state.synchronizing += 1;
        device_queue.to_poller.notify_one();
        for done in awaited.iter().rev() {
            device_queue.changed.wait_while(&mut state, |state| {
                state.failure.is_none()
                    && state.enqueued.iter().any(|work| Arc::ptr_eq(&work.done, done))
            });
        }
        state.synchronizing -= 1;
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Other ranks count on the calls that this one has enqueued, so it may not leave before them.
    pub(crate) fn drain(&self, sets: &[u64]) {
        if let Some(device_queue) = self.device_queue().filter(|_| self.synchronize(sets).is_err())
        {
            let is_busy = |state: &mut State| !state.enqueued.is_empty() || state.is_aborting();
            device_queue.changed.wait_while_for(&mut device_queue.state.lock(), is_busy, PATIENCE);
        }
    }

    /// Ends the communicators of `sets`, which are drained. NCCL may wait for ranks that stay on,
    /// so that happens on threads that can be left to it.
    pub(crate) fn close(&self, job: &Job, sets: &[u64]) {
        let Some(device_queue) = self.device_queue() else { return };
        device_queue.ids.lock().retain(|set, _| !sets.contains(set));
        let take = |set| device_queue.state.lock().communicators.remove(set);
        let (has_failed, start) = (job.session.news().failure.is_some(), Instant::now());
        let (sender, closed) = mpsc::channel::<()>();
        for Connected { communicator, .. } in sets.iter().filter_map(take) {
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

impl QueueThreads {
    fn start(number: usize) -> Result<QueueThreads> {
        let device_queue = Arc::new(DeviceQueue::new(Device::open(number)?)?);
        let mut queue_threads = QueueThreads { device_queue, threads: Vec::new() };
        let jobs: [(_, fn(&DeviceQueue)); 3] = [
            ("halay-gpu", DeviceQueue::run_issuer),
            ("halay-gpu-poll", DeviceQueue::run_poller),
            ("halay-gpu-watch", DeviceQueue::run_watch),
        ];
        for (name, run) in jobs {
            let device_queue = queue_threads.device_queue.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || run(&device_queue));
            let refused =
                |error| Error::new(ErrorKind::System, format!("cannot start a thread: {error}"));
            queue_threads.threads.push(thread.map_err(refused)?);
        }
        Ok(queue_threads)
    }
}

impl Drop for QueueThreads {
    fn drop(&mut self) {
        let device_queue = &self.device_queue;
        device_queue.state.lock().is_stopping = true;
        device_queue.to_issuer.notify_one();
        device_queue.to_poller.notify_one();
        device_queue.to_watch.notify_one();
        // One of them may have dropped the last handle to the job.
        let own = thread::current().id();
        for thread in self.threads.drain(..).filter(|thread| thread.thread().id() != own) {
            let _ = thread.join();
        }
        // The GPU is stuck with work that it may yet do, so what that uses cannot be freed.
        if !device_queue.state.lock().enqueued.is_empty() {
            std::mem::forget(device_queue.clone());
        }
    }
}
