//! Processes that do not belong, beyond those of `startup.rs`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::{fs, thread};

use halay::Op;

use super::report;
use crate::job::{Job, as_rank, assert_says};
use crate::startup::{connect_once_listening, free_address};

/// How a rank of protocol version 999 opens a connection.
fn future_greeting() -> Vec<u8> {
    [&b"HALAY\0"[..], &999u16.to_le_bytes(), &[0; 16]].concat()
}

fn count_ranks() {
    let counted = halay::init().and_then(|world| {
        let mut ranks = 1u8;
        world.allreduce(&mut ranks, Op::Sum).map(|()| ranks)
    });
    let status = fs::read_to_string("/proc/self/status").unwrap();
    eprintln!("{}", status.lines().find(|line| line.starts_with("VmHWM")).unwrap());
    counted.map_or_else(report, |ranks| eprintln!("counted {ranks}"));
}

#[test]
fn a_rank_with_no_secret_or_a_wrong_one_is_told_and_no_secret_is_logged() {
    as_rank(count_ranks);
    let job = Job::new(2).set("HALAY_SECRET", "sesame").set("HALAY_LOG", "info");
    let coordinator = job.start_rank(0);
    let intruder = |secret| job.clone().set("HALAY_SECRET", secret).start_rank(1).succeed();
    let outputs =
        [intruder(""), intruder("barley"), job.start_rank(1).succeed(), coordinator.succeed()];
    assert_says(&outputs[0], "HALAY_SECRET");
    assert_says(&outputs[1], "the secrets differ");
    outputs[2..].iter().for_each(|output| assert_says(output, "counted 2"));
    assert!(!outputs.concat().contains("sesame") && !outputs.concat().contains("barley"));
}

#[test]
fn connections_that_close_or_claim_a_huge_length_take_no_memory() {
    as_rank(count_ranks);
    let address = free_address();
    let job = Job::new(2).set("HALAY_COORDINATOR", address);
    let coordinator = job.start_rank(0);
    let flood = vec![0xff; 1 << 20];
    for _ in 0..200 {
        drop(connect_once_listening(address));
        // Echoing its greeting gets past the check of the version.
        let (mut stranger, mut greeting) = (connect_once_listening(address), [0; 8]);
        stranger.read_exact(&mut greeting).unwrap();
        let _ = stranger.write_all(&greeting).and_then(|()| stranger.write_all(&flood));
    }
    assert_says(job.start_rank(1).succeed(), "counted 2");
    let output = coordinator.succeed();
    let peak_kib = output.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak_kib.parse::<usize>().unwrap() < 64 << 10, "{output}");
    assert_eq!(output.matches("warning").count(), 1, "{output}");
}

#[test]
fn two_protocol_versions_are_both_given_at_either_end() {
    as_rank(count_ranks);
    let both = |output: String| {
        assert_says(&output, "this rank speaks protocol version");
        assert_says(&output, "the other end version 999");
    };
    let listener = TcpListener::bind(free_address()).unwrap();
    let job = Job::new(2).set("HALAY_COORDINATOR", listener.local_addr().unwrap());
    let future_coordinator = thread::spawn(move || {
        let mut guest = listener.accept().unwrap().0;
        guest.write_all(&future_greeting()).unwrap();
        guest
    });
    both(job.set("HALAY_START_TIMEOUT", 0).start_rank(1).succeed());
    future_coordinator.join().unwrap();

    let address = free_address();
    let mut coordinator = Job::new(2).set("HALAY_COORDINATOR", address).start_rank(0);
    let mut future_guest = connect_once_listening(address);
    future_guest.write_all(&future_greeting()).unwrap();
    both(coordinator.await_line("refused a connection"));
}
