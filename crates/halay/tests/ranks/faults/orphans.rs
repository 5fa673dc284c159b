//! Ranks whose parents in the control tree have shut down, while their own process set goes on.

use rustix::process::Signal;

use super::{count, report};
use crate::job::{Job, Rank, as_rank, assert_says, await_release};

/// The root and the one inner node leave. The rest are then three pieces, unless they mend.
const STAYING: [usize; 3] = [3, 5, 9];

fn outlive_the_others() {
    let world = halay::init().unwrap();
    let set = world.process_set(STAYING).unwrap();
    world.barrier().unwrap();
    let Some(set) = set else { return };
    await_release();
    count(&set, 1).unwrap();
    eprintln!("running");
    if world.rank() == 9 {
        await_release();
        return;
    }
    report(count(&set, 1).unwrap_err());
}

/// The staying ranks, once the others have ended. Rank 9 is kept out of a call.
fn orphans(job: Job) -> Vec<Rank> {
    let ranks = job.set("STYLE", "named").start().into_iter().enumerate();
    let (staying, leaving): (Vec<_>, Vec<_>) = ranks.partition(|(rank, _)| STAYING.contains(rank));
    leaving.into_iter().for_each(|(_, rank)| _ = rank.succeed());
    let mut staying = Vec::from_iter(staying.into_iter().map(|(_, rank)| rank));
    staying.iter_mut().for_each(Rank::release);
    staying.iter_mut().for_each(|rank| _ = rank.await_line("running"));
    staying
}

#[test]
fn a_frozen_orphan_is_named() {
    as_rank(outlive_the_others);
    let mut ranks = orphans(Job::new(10).set("HALAY_PEER_TIMEOUT", 3));
    let victim = ranks.pop().unwrap();
    victim.signal(Signal::STOP);
    ranks.into_iter().for_each(|rank| assert_says(rank.succeed(), "PeerLost Some(Frozen) Some(9)"));
}

#[test]
fn orphans_take_a_census_and_hear_of_a_shutdown() {
    as_rank(outlive_the_others);
    let mut ranks = orphans(Job::new(10).set("HALAY_STALL_WARN", 0.1));
    ranks[0].await_line("for rank 9 to make the call \"w\"; no other named call is pending there");
    ranks[2].release();
    ranks.pop().unwrap().succeed();
    ranks.into_iter().for_each(|rank| assert_says(rank.succeed(), "PeerLeft None Some(9)"));
}

#[test]
fn a_rank_that_is_frozen_when_its_parent_leaves_is_still_named() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let set = world.process_set([1, 2]).unwrap();
        eprintln!("running");
        await_release();
        set.inspect(|set| report(count(set, 1).unwrap_err()));
    });
    let mut ranks = Job::new(3).set("STYLE", "ordered").set("HALAY_PEER_TIMEOUT", 2).start();
    ranks.iter_mut().for_each(|rank| _ = rank.await_line("running"));
    ranks[2].signal(Signal::STOP);
    ranks[..2].iter_mut().for_each(Rank::release);
    assert_says(ranks.remove(1).succeed(), "PeerLost Some(Frozen) Some(2)");
}
