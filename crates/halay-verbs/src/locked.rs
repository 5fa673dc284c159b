//! Sharing out the memory that a process may lock, which containers and schedulers often keep low.
//!
//! Each queue pair has two rings of up to 1 MiB. They take at most half of the limit, and at most
//! 512 MiB in all, so they shrink as far as 16 KiB. The program's buffers may take the rest.
//!
//! A link with one queue pair gets rings of up to 4 MiB if each rank has spare cores. A rank that
//! falls 1 MiB behind then reduces that backlog on all its cores. The gain has not been measured.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub const LEAST_RING_BYTES: usize = 16 << 10;
/// With less, messages are too short to send a program's buffers at the speed of the link.
pub const FAIR_RING_BYTES: usize = 128 << 10;
/// Four times what 400 Gbit/s carries in a round trip of 5 µs.
const MOST_RING_BYTES: usize = 1 << 20;
/// A quarter of this is enough work to share among cores.
const SHARED_RING_BYTES: usize = 4 << 20;
/// About what a device locks for the queues of one rail.
const QUEUE_BYTES: usize = 64 << 10;
/// What the rings of a rank may take where there is no limit.
const ROOMY_BYTES: usize = 512 << 20;
/// Ordered calls, named ones, and their negotiation.
const LINKS_TO_A_PEER: usize = 3;

pub struct Budget {
    limit: Option<usize>,
    /// How many links an allreduce of this job opens.
    links: usize,
    has_spare_cores: bool,
    ring_bytes: Arc<AtomicUsize>,
    buffer_bytes: Arc<AtomicUsize>,
}

/// Bytes that count as locked until this is dropped.
pub struct Lease(Arc<AtomicUsize>, usize);

impl Budget {
    /// For one of `ranks`. It raises the soft limit to the hard one.
    pub fn of_this_process(ranks: usize, has_spare_cores: bool) -> Self {
        let Rlimit { maximum, .. } = getrlimit(Resource::Memlock);
        let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt());
        let limit = limit.map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
        Budget { has_spare_cores, ..Budget::new(limit, ranks) }
    }

    fn new(limit: Option<usize>, ranks: usize) -> Self {
        let ranks = ranks.max(2);
        let peers = (ranks - 1).min(2 * ranks.next_power_of_two().ilog2() as usize);
        Budget {
            limit,
            links: LINKS_TO_A_PEER * peers,
            has_spare_cores: false,
            ring_bytes: Arc::default(),
            buffer_bytes: Arc::default(),
        }
    }

    /// Whether even the smallest rings would not fit.
    pub fn is_too_small(&self) -> bool {
        self.limit.is_some_and(|limit| limit < self.least_bytes())
    }

    pub fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    /// The limit under which an allreduce's links would have fair rings.
    pub fn fair_bytes(&self) -> usize {
        2 * self.links.max(4) * rail_bytes(FAIR_RING_BYTES)
    }

    /// The size of each ring of a new link. Later links get smaller ones, as the budget runs out.
    pub fn ring_bytes(&self, rails: usize) -> usize {
        let left = self.for_rings().saturating_sub(self.ring_bytes.load(Ordering::Relaxed));
        let share = (self.for_rings() / self.links).min(left / 4) / rails.max(1);
        let is_shared = self.has_spare_cores && rails == 1;
        let most = if is_shared { SHARED_RING_BYTES } else { MOST_RING_BYTES };
        1 << (share.saturating_sub(QUEUE_BYTES) / 2).clamp(LEAST_RING_BYTES, most).ilog2()
    }

    pub fn lease_rail(&self, ring_bytes: usize) -> Lease {
        Lease::of(&self.ring_bytes, rail_bytes(ring_bytes))
    }

    /// `None` if a program's buffer of `bytes` would leave too little for the links.
    pub fn lease_buffer(&self, bytes: usize) -> Option<Lease> {
        let lease = Lease::of(&self.buffer_bytes, bytes);
        let fits = |limit| self.buffer_bytes.load(Ordering::Relaxed) <= limit - self.for_rings();
        self.limit.is_none_or(fits).then_some(lease)
    }

    /// The limit, the need and the fixes, for when the kernel would not lock `more` bytes.
    pub fn shortage(&self, more: usize) -> String {
        let used =
            self.ring_bytes.load(Ordering::Relaxed) + self.buffer_bytes.load(Ordering::Relaxed);
        let need = (used.saturating_add(more)).max(self.least_bytes()).div_ceil(1024);
        let Some(limit) = self.limit else {
            return format!("the kernel would not lock {need} KiB in all; check free memory");
        };
        format!(
            "locked memory is limited to {} KiB (`ulimit -l`), and RDMA needs at least {need} KiB; lift the limit: \
             docker's --ulimit memlock=-1 or --cap-add=IPC_LOCK, LimitMEMLOCK=infinity in the systemd unit, \
             and under Slurm that for slurmd with PropagateResourceLimitsExcept=MEMLOCK",
            limit / 1024
        )
    }

    /// NCCL, MPI and the program's buffers lock memory too, so rings take no more than half.
    fn for_rings(&self) -> usize {
        self.limit.map_or(ROOMY_BYTES, |limit| (limit / 2).min(ROOMY_BYTES))
    }

    fn least_bytes(&self) -> usize {
        2 * self.links * rail_bytes(LEAST_RING_BYTES)
    }
}

pub fn rail_bytes(ring_bytes: usize) -> usize {
    2 * ring_bytes + QUEUE_BYTES
}

impl Lease {
    fn of(total: &Arc<AtomicUsize>, bytes: usize) -> Self {
        total.fetch_add(bytes, Ordering::Relaxed);
        Lease(total.clone(), bytes)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the first user namespace, which maps every user.
fn is_exempt() -> bool {
    let maps_all =
        fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
    maps_all && capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_shrink_to_fit_the_limit_and_the_job() {
        assert_eq!(Budget::new(None, 2).ring_bytes(4), MOST_RING_BYTES);
        let with_cores = Budget { has_spare_cores: true, ..Budget::new(None, 2) };
        assert_eq!(with_cores.ring_bytes(1), SHARED_RING_BYTES);
        for (limit, ranks) in [(8 << 20, 2), (8 << 20, 64), (64 << 20, 4096), (1 << 20, 2)] {
            let budget = Budget::new(Some(limit), ranks);
            let leases: Vec<_> =
                (0..budget.links).map(|_| budget.lease_rail(budget.ring_bytes(1))).collect();
            let locked: usize = leases.iter().map(|lease| lease.1).sum();
            assert!(!budget.is_too_small() && locked <= limit / 2, "{limit} {ranks}: {locked}");
            drop(leases);
            assert_eq!(budget.ring_bytes.load(Ordering::Relaxed), 0);
        }
    }

    #[test]
    fn a_programs_buffers_leave_room_for_the_links() {
        let budget = Budget::new(Some(8 << 20), 2);
        let first = budget.lease_buffer(3 << 20).unwrap();
        assert!(budget.lease_buffer(2 << 20).is_none());
        drop(first);
        assert!(budget.lease_buffer(4 << 20).is_some());
    }
}
