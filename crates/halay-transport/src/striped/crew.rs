//! The threads that serve several lanes at once, since one core cannot fill a fast network card.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// The kernel copies this much in about the time that it takes to wake a thread.
pub const WORTH_A_THREAD_BYTES: usize = 64 << 10;

/// A rank's spare cores, for all its striped links. Its threads start on first need.
#[derive(Debug)]
pub struct Crew {
    helpers: usize,
    /// Holds `None` if the system refused the threads.
    pool: OnceLock<Option<ThreadPool>>,
}

impl Crew {
    /// The crew of a rank with this many `cores`, one of which is the caller's.
    pub fn new(cores: usize) -> Self {
        Crew { helpers: cores.clamp(1, super::MAX_LANES) - 1, pool: OnceLock::new() }
    }

    /// The caller's core, and one for each thread.
    pub fn cores(&self) -> usize {
        self.helpers + 1
    }

    pub(super) fn has_help(&self) -> bool {
        self.helpers > 0
    }

    /// Does `work` on every job. If they are `large`, the caller does only its share of them.
    pub(super) fn each<T: Send>(&self, jobs: &mut [T], large: bool, work: impl Fn(&mut T) + Sync) {
        let pool = (large && jobs.len() > 1 && self.has_help()).then(|| self.pool()).flatten();
        let Some(pool) = pool else { return jobs.iter_mut().for_each(work) };
        let (own, others) = jobs.split_at_mut(jobs.len().div_ceil(self.cores()));
        pool.in_place_scope(|scope| {
            others.iter_mut().for_each(|job| scope.spawn(|_| work(job)));
            own.iter_mut().for_each(&work);
        });
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let build = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.helpers);
            builder.thread_name(|index| format!("halay-lane-{index}")).build().ok()
        };
        self.pool.get_or_init(build).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn only_large_jobs_go_to_spare_cores() {
        let caller = thread::current().id();
        let helped = |cores, large| {
            let mut jobs = [None; 4];
            Crew::new(cores).each(&mut jobs, large, |job| *job = Some(thread::current().id()));
            jobs.iter().filter(|job| job.unwrap() != caller).count()
        };
        assert_eq!(
            [helped(1, true), helped(4, false), helped(2, true), helped(8, true)],
            [0, 0, 2, 3]
        );
    }
}
