//! Splits large work over the cores that a rank has to spare.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::float_mode;

/// The least output that is split over threads. Waking them takes tens of microseconds, about as
/// long as one core takes over this much.
pub const PARALLEL_FROM_BYTES: usize = 1 << 20;

/// A multiple of every element's size, and large enough to be worth a thread's while.
const PART_BYTES: usize = PARALLEL_FROM_BYTES / 4;

/// A private thread pool that starts on first need. The global one belongs to the user's program.
///
/// A rank's kernels and striped links share it, through clones. That cannot deadlock, because no
/// job blocks or starts another.
#[derive(Clone, Debug)]
pub struct Workers {
    threads: usize,
    /// Holds `None` if the system refused the threads.
    pool: Arc<OnceLock<Option<ThreadPool>>>,
}

impl Workers {
    /// For a rank that may use this many cores.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), pool: Arc::default() }
    }

    /// How many threads may work at once.
    pub fn cores(&self) -> usize {
        self.threads
    }

    /// Does `work` on every job. If they are `large`, the caller does only its share of them.
    pub fn each<T: Send>(&self, jobs: &mut [T], large: bool, work: impl Fn(&mut T) + Sync) {
        let pool = (large && jobs.len() > 1 && self.threads > 1).then(|| self.pool()).flatten();
        let Some(pool) = pool else { return jobs.iter_mut().for_each(work) };
        let mut shares = jobs.chunks_mut(jobs.len().div_ceil(self.threads));
        let own = shares.next();
        pool.in_place_scope(|scope| {
            shares.for_each(|share| scope.spawn(|_| share.iter_mut().for_each(&work)));
            own.into_iter().flatten().for_each(&work);
        });
    }

    /// Like [`split`](Self::split), with each part in the default floating-point mode.
    #[inline(always)]
    pub(crate) fn run(&self, out: &mut [u8], work: impl Fn(&mut [u8], usize) + Copy + Sync) {
        self.split(out, move |part, offset| float_mode::in_default(move || work(part, offset)));
    }

    /// Calls `work` with each part of `out` and that part's offset in bytes.
    #[inline(always)]
    pub(crate) fn split(&self, out: &mut [u8], work: impl Fn(&mut [u8], usize) + Sync) {
        if out.len() >= PARALLEL_FROM_BYTES && self.threads > 1 {
            self.split_over_pool(out, work);
        } else {
            work(out, 0);
        }
    }

    #[cold]
    #[inline(never)]
    fn split_over_pool(&self, out: &mut [u8], work: impl Fn(&mut [u8], usize) + Sync) {
        let Some(pool) = self.pool() else { return work(out, 0) };
        let parts = out.par_chunks_mut(PART_BYTES).enumerate();
        pool.install(|| parts.for_each(|(index, part)| work(part, index * PART_BYTES)));
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let build = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.threads);
            builder.thread_name(|index| format!("halay-kernel-{index}")).build().ok()
        };
        self.pool.get_or_init(build).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each part of `bytes` bytes ran on one of our own threads.
    fn parts_on_pool(workers: &Workers, bytes: usize) -> Vec<bool> {
        let parts = std::sync::Mutex::new(Vec::new());
        workers.split(&mut vec![0; bytes], |_, _| {
            let thread = std::thread::current();
            let ours = thread.name().is_some_and(|name| name.starts_with("halay-kernel-"));
            parts.lock().unwrap().push(ours);
        });
        parts.into_inner().unwrap()
    }

    #[test]
    fn threads_start_only_for_large_work() {
        let workers = Workers::new(2);
        assert_eq!(parts_on_pool(&workers, PARALLEL_FROM_BYTES - 1), [false]);
        assert!(workers.pool.get().is_none());
        assert_eq!(parts_on_pool(&workers, PARALLEL_FROM_BYTES), [true; 4]);
    }

    #[test]
    fn only_large_jobs_go_to_spare_cores() {
        let caller = std::thread::current().id();
        let helped = |cores, large| {
            let mut jobs = [None; 4];
            Workers::new(cores)
                .each(&mut jobs, large, |job| *job = Some(std::thread::current().id()));
            jobs.iter().filter(|job| job.unwrap() != caller).count()
        };
        assert_eq!(
            [helped(1, true), helped(4, false), helped(2, true), helped(8, true)],
            [0, 0, 2, 3]
        );
    }

    #[test]
    fn a_rank_without_spare_cores_starts_no_threads() {
        for workers in [Workers::new(0), Workers::new(1)] {
            assert_eq!(parts_on_pool(&workers, PARALLEL_FROM_BYTES), [false]);
            assert!(workers.pool.get().is_none());
        }
    }

    #[test]
    fn the_caller_does_the_work_when_threads_are_refused() {
        let workers = Workers { threads: 2, pool: Arc::new(OnceLock::from(None)) };
        assert_eq!(parts_on_pool(&workers, PARALLEL_FROM_BYTES), [false]);
    }
}
