//! Runs the README's program as real processes.

use std::process::{Command, Stdio};

/// It has 26 batches of 10 examples, and the last has only one.
#[test]
fn any_number_of_ranks_finds_the_line() {
    for size in [1, 3, 4] {
        let job = format!("readme-test-{:x}", fastrand::u128(..));
        let start = |rank: usize| {
            Command::new(env!("CARGO_BIN_EXE_readme"))
                .env_clear()
                .envs([("HALAY_RANK", rank.to_string()), ("HALAY_SIZE", size.to_string())])
                .envs([("HALAY_COORDINATOR", &format!("@{job}")), ("HALAY_SECRET", &job)])
                .envs([("HALAY_START_TIMEOUT", "60"), ("HALAY_STALL_TIMEOUT", "60")])
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let ranks = Vec::from_iter((0..size).map(start));
        for (rank, process) in ranks.into_iter().enumerate() {
            let end = process.wait_with_output().unwrap();
            assert!(end.status.success(), "{end:?}");
            assert_eq!(String::from_utf8(end.stdout), Ok(format!("rank {rank}: y = 3.000x\n")));
        }
    }
}
