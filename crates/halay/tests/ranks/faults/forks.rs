//! A rank that forks, as data loaders do.
#![allow(unsafe_code)]

use halay::{ErrorKind, Op, World};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::{count, on_all_jobs, report};
use crate::job::{as_rank, assert_says, await_release};

/// In the parent, returns the child.
fn fork() -> Option<Pid> {
    // SAFETY: glibc keeps its allocator usable in a child, and the rest is what is being tested.
    Pid::from_raw(unsafe { libc::fork() })
}

fn end_child(passed: bool) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(i32::from(!passed)) }
}

fn refuses_every_call(world: &World) -> bool {
    let outcomes = [
        world.barrier(),
        world.send(&1u8, 1),
        world.join().map(drop),
        world.process_set([0]).map(drop),
        world.stop_timeline(),
        world.submit("other").allreduce(1u8, Op::Sum).map(drop).map_err(Into::into),
    ];
    world.shutdown();
    outcomes.into_iter().all(|outcome| {
        outcome.is_err_and(|error| {
            error.kind() == ErrorKind::InvalidCall && error.to_string().contains("a fork of rank 0")
        })
    })
}

#[test]
fn eight_children_neither_harm_their_parent_nor_hide_its_death() {
    as_rank(|| {
        let world = halay::init().unwrap();
        count(&world, 1 << 20).unwrap();
        if world.rank() == 1 {
            world.barrier().unwrap();
        }
        // On rank 0, it is pending at every fork.
        let pending = world.submit("across").allreduce(1u8, Op::Sum).unwrap();
        if world.rank() == 0 {
            for number in 0..8 {
                let Some(child) = fork() else {
                    if number == 0 {
                        end_child(refuses_every_call(&world) && pending.wait().is_err());
                    }
                    if number == 7 {
                        // It outlives its parent, until the test lets go of the rank's input.
                        await_release();
                    }
                    drop((pending, world));
                    end_child(true);
                };
                if number < 7 {
                    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
                    assert_eq!(status.exit_status(), Some(0), "child {number}");
                }
            }
            world.barrier().unwrap();
        }
        assert_eq!(pending.wait().unwrap(), 2);
        count(&world, 1 << 20).unwrap();
        eprintln!("unharmed");
        match world.rank() {
            0 => loop {
                std::thread::park();
            },
            _ => report(count(&world, 1 << 20).unwrap_err()),
        }
    });
    // With no heartbeats to miss, only the closing of its sockets can show the death.
    on_all_jobs(2, |_, job| {
        let mut ranks = job.set("HALAY_PEER_TIMEOUT", 0).start();
        ranks.iter_mut().for_each(|rank| _ = rank.await_line("unharmed"));
        ranks[0].signal(rustix::process::Signal::KILL);
        assert_says(ranks.remove(1).succeed(), "PeerLost Some(Died) Some(0)");
    });
}
