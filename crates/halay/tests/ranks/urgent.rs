//! A small named call overtakes a large one that is under way.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use halay::transport::{Interest, Link, Setup, Transport};
use halay::{Builder, Op, testing};

use self::unix::Unix;

#[allow(clippy::duplicate_mod)]
#[path = "../../examples/unix_transport/unix.rs"]
mod unix;

const FREE_BYTES: usize = 100_000;

/// A link that has sent [`FREE_BYTES`] takes no more until this is opened.
#[derive(Clone, Default)]
struct Gate {
    is_open: Arc<AtomicBool>,
    refusals: Arc<AtomicUsize>,
}

struct GatedLink(Box<dyn Link>, Gate, usize);

impl Transport for Gate {
    fn name(&self) -> &str {
        "gated"
    }

    fn connect(
        &self,
        rank: usize,
        peer: usize,
        setup: &mut dyn Setup,
    ) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(GatedLink(Unix.connect(rank, peer, setup)?, self.clone(), 0)))
    }
}

impl Link for GatedLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.2 > FREE_BYTES && !self.1.is_open.load(SeqCst) {
            self.1.refusals.fetch_add(1, SeqCst);
            return Ok(0);
        }
        self.0.send(parts).inspect(|bytes| self.2 += bytes)
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        self.0.lend(wanted)
    }

    fn release(&mut self, bytes: usize) {
        self.0.release(bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)> {
        self.0.arm(interest)
    }
}

#[test]
fn only_a_higher_priority_overtakes() {
    let gate = Gate::default();
    testing::run_with(&Builder::new().transport(gate.clone()), 3, |world| {
        let large =
            world.submit("large").priority(1).allreduce(vec![1u32; 1 << 20], Op::Sum).unwrap();
        while gate.refusals.load(SeqCst) == 0 {
            assert!(!large.is_done());
            thread::yield_now();
        }
        let level = world.submit("level").priority(1).allreduce(1u8, Op::Sum).unwrap();
        // From the second on, they are in the cache.
        for step in 0..20u32 {
            let urgent = world.submit("urgent").priority(2).allreduce(step, Op::Sum).unwrap();
            assert!(urgent.wait_timeout(Duration::from_secs(20)));
            assert_eq!(urgent.wait().unwrap(), 3 * step);
        }
        assert!(!large.is_done() && !level.is_done());
        world.barrier().unwrap();
        gate.is_open.store(true, SeqCst);
        assert!(large.wait().unwrap().iter().all(|&sum| sum == 3));
        assert_eq!(level.wait().unwrap(), 3);
        let again = world.submit("urgent").allreduce(1u32, Op::Sum).unwrap();
        assert_eq!(again.wait().unwrap(), 3);
    });
}
