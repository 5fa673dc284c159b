//! The exported suite, on processes, and the harness that runs ranks as threads.

use std::io;
use std::panic::catch_unwind;

use halay::transport::{Link, Setup, Transport};
use halay::{Builder, ErrorKind, testing};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says};

#[test]
fn every_collective_conforms_on_the_world_and_on_overlapping_sets() {
    as_rank(|| testing::check_collectives(&halay::init().unwrap()));
    // From 9 ranks the tree has two levels, and a reduce-scatter takes another algorithm.
    for (size, transport) in
        [1, 2, 3, 5, 11].into_iter().flat_map(|size| TRANSPORTS.map(|name| (size, name)))
    {
        Job::new(size).set("HALAY_TRANSPORT", transport).succeed();
    }
    Job::new(3).set("HALAY_TRANSPORT", "tcp").set("HALAY_TCP_STREAMS", 3).succeed();
    Job::new(4).set("HALAY_ALGO", "tree").set("HALAY_CACHE_ENTRIES", 2).succeed();
}

#[test]
fn the_harness_passes_on_the_first_panic_and_does_not_hang() {
    let run = || {
        testing::run(4, |world| {
            assert!(world.rank() != 2, "the cause");
            world.barrier().unwrap();
        })
    };
    assert_eq!(catch_unwind(run).unwrap_err().downcast_ref(), Some(&"the cause"));
}

struct Unplugged;

impl Transport for Unplugged {
    fn name(&self) -> &str {
        "unplugged"
    }

    fn connect(&self, _: usize, _: usize, _: &mut dyn Setup) -> io::Result<Box<dyn Link>> {
        Err(io::Error::other("no cable"))
    }
}

#[test]
fn a_transport_that_cannot_connect_is_named_and_never_replaced() {
    for error in testing::run_with(&Builder::new().transport(Unplugged), 2, |world| {
        world.barrier().unwrap_err()
    }) {
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert_says(error, "by unplugged: no cable");
    }
    assert!(catch_unwind(|| testing::check_transport(Unplugged)).is_err());
}

#[test]
fn all_ranks_must_give_the_same_transport() {
    as_rank(|| {
        let plugs_in = std::env::var("HALAY_RANK").unwrap() == "1";
        let builder = if plugs_in { Builder::new().transport(Unplugged) } else { Builder::new() };
        assert_says(builder.init().unwrap_err(), "none on rank 0; unplugged on rank 1");
    });
    Job::new(2).succeed();
}
