//! What ranks write when their job fails.

use std::{fs, process};

use halay::Op;
use halay_runtime::status::Record;

use crate::job::{Job, as_rank, assert_says};

fn lose_rank_1_after_a_few_calls() {
    let world = halay::init().unwrap();
    world.submit("fc1.weight").allreduce(1f32, Op::Sum).unwrap().wait().unwrap();
    (0..40).for_each(|_| world.allreduce(&mut [0u16; 3], Op::Max).unwrap());
    if world.rank() == 1 {
        // The others begin their barriers before they send.
        (0..world.size()).step_by(2).for_each(|from| world.receive(&mut 0u8, from).unwrap());
        process::exit(0);
    }
    let barrier = world.start().barrier().unwrap();
    let _ = world.send(&0u8, 1);
    barrier.wait().unwrap_err();
}

#[test]
fn each_survivor_leaves_its_last_calls_in_the_failure_directory() {
    as_rank(lose_rank_1_after_a_few_calls);
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("not/yet");
    assert_eq!(Job::new(3).set("HALAY_FAILURE_DIR", folder.display()).succeed().concat(), "");
    let mut files = Vec::from_iter(fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
    files.sort();
    assert_eq!(files.len(), 2);
    for (file, rank) in files.iter().zip([0, 2]) {
        assert_says(file.display(), &format!("-rank-{rank}.json"));
        let record: Record = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        assert_says(record.failure.unwrap(), "rank 1 (");
        assert!(record.pending.iter().any(|call| call.call == "barrier (call 41)"));
        assert!(record.recent.iter().any(|last| last.call == "allreduce (call 40, max of 3 u16)"));
    }
}

#[test]
fn without_a_usable_directory_they_go_to_the_log() {
    as_rank(lose_rank_1_after_a_few_calls);
    let outputs = Job::new(2).set("HALAY_LOG", "info").succeed();
    assert_says(&outputs[0], "rank 0 had last finished ");
    assert_says(&outputs[0], "allreduce");
    let outputs = Job::new(2).set("HALAY_FAILURE_DIR", "/dev/null/x").succeed();
    assert_says(&outputs[0], "cannot write to HALAY_FAILURE_DIR");
    assert_says(&outputs[0], "it had last finished ");
}

#[test]
fn a_job_that_succeeds_writes_nothing() {
    as_rank(|| halay::init().unwrap().barrier().unwrap());
    let folder = tempfile::tempdir().unwrap();
    Job::new(2).set("HALAY_FAILURE_DIR", folder.path().display()).succeed();
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}
