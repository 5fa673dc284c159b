//! A link that swallows its bytes, between ranks whose heartbeats go on.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use halay::transport::{Interest, Link, Setup, Transport};
use halay::{Builder, World};

use self::unix::Unix;
use super::{count, report};
use crate::job::{Job, as_rank, assert_says, await_release, given};

#[allow(clippy::duplicate_mod)]
#[path = "../../../examples/unix_transport/unix.rs"]
mod unix;

static IS_BROKEN: AtomicBool = AtomicBool::new(false);

/// Once broken, what rank 2 sends to rank 1 is lost. The two are not neighbours in any tree.
struct Faulty;

struct Hole(Box<dyn Link>);

impl Transport for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn connect(
        &self,
        rank: usize,
        peer: usize,
        setup: &mut dyn Setup,
    ) -> io::Result<Box<dyn Link>> {
        let link = Unix.connect(rank, peer, setup)?;
        Ok(if (rank, peer) == (2, 1) { Box::new(Hole(link)) } else { link })
    }
}

impl Link for Hole {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match IS_BROKEN.load(Ordering::Relaxed) {
            true => Ok(parts.iter().map(|part| part.len()).sum()),
            false => self.0.send(parts),
        }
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

fn break_after(warm_up: impl FnOnce(&World)) -> World {
    let world = Builder::new().transport(Faulty).init().unwrap();
    warm_up(&world);
    IS_BROKEN.store(true, Ordering::Relaxed);
    world
}

const VERDICT: &str = "failed PeerLost Some(NoProgress) None Some([2, 1])";

#[test]
fn a_transfer_that_moves_no_byte_fails_naming_both_ends() {
    as_rank(|| {
        let world = break_after(|world| count(world, 1 << 20).unwrap());
        report(std::iter::repeat_with(|| count(&world, 1 << 20)).find_map(Result::err).unwrap());
    });
    for style in ["ordered", "named"] {
        let job = Job::new(4).set("HALAY_PEER_TIMEOUT", 2).set("HALAY_ALGO", "circulant");
        let outputs = job.set("STYLE", style).succeed();
        outputs.iter().for_each(|output| assert_says(output, VERDICT));
        assert_says(&outputs[1], "the transfer from rank 2 (");
        assert_says(&outputs[1], "this call's buffer is now undefined");
    }
}

#[test]
fn so_does_a_message_whose_sender_has_gone_on_to_other_work() {
    as_rank(|| {
        let world = break_after(|_| ());
        match given("HALAY_RANK").as_str() {
            "1" => return report(world.receive(&mut 0u8, 2).unwrap_err()),
            "2" => world.send(&1u8, 1).unwrap(),
            _ => {}
        }
        await_release();
    });
    let mut ranks = Job::new(3).set("HALAY_PEER_TIMEOUT", 2).start();
    assert_says(ranks.remove(1).succeed(), VERDICT);
}
