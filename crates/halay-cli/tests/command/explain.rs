//! `halay explain`, on the records of jobs that have really failed.

use std::time::Duration;
use std::{env, fs, process, thread};

use halay::Op;
use serde_json::{Value, json};

use crate::elastic::Site;
use crate::elastic::trainee::as_rank;
use crate::harness::{finish, halay};

const RELEASED_RECORD: &str = include_str!("../../../halay-runtime/tests/fixtures/record-1.json");

#[test]
fn it_names_the_rank_at_fault_and_who_was_in_which_call() {
    as_rank(|| {
        let world = halay::init()?;
        world.barrier()?;
        match (&env::var("FAULT")?[..], world.rank()) {
            ("hangs", 2) => thread::sleep(Duration::from_secs(600)),
            ("dies", 2) => process::exit(3),
            ("misspelt", rank) => {
                world.submit(format!("w{}", rank / 2)).allreduce(1u32, Op::Sum)?.wait()?;
            }
            _ => world.allreduce(&mut [0u8; 5], Op::Max)?,
        }
        Ok(())
    });
    let cases = [
        ("hangs", json!([2]), "), in its own code while the others waited"),
        ("dies", json!([2]), "at fault: rank 2, which left no record"),
        ("misspelt", json!([]), "at fault: the program, whose ranks waited in different calls"),
    ];
    let site = Site::offering("");
    let jobs = cases.each_ref().map(|(fault, ..)| {
        site.start(&format!(
            "-np 4 -x FAULT={fault} -x HALAY_FAILURE_DIR={fault} -x HALAY_STALL_TIMEOUT=3"
        ))
    });
    for (job, (fault, at_fault, verdict)) in jobs.into_iter().zip(cases) {
        assert_ne!(job.finish().code, Some(0));
        let text = finish(halay("explain").arg(site.path(fault))).succeeded().join("\n");
        assert!(text.contains(verdict) && text.contains("4 ranks) failed at 2"), "{text}");
        let json = halay("explain --json").arg(site.path(fault)).output().unwrap().stdout;
        let account: Value = serde_json::from_slice(&json).unwrap();
        assert_eq!(account["at_fault"], at_fault, "{text}");
        if fault == "hangs" {
            assert_eq!(account["pending"][0]["ranks"], json!([0, 1, 3]));
            assert!(text.contains("in its own code, after barrier (call 1)"), "{text}");
            assert!(text.contains("in allreduce (call 2, max of 5 u8)"), "{text}");
        }
    }
}

#[test]
fn the_records_of_a_release_are_read_and_bad_files_hide_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let explain = || finish(halay("explain").arg(folder.path()));
    explain().failed(1, "holds no record");
    let hostile = RELEASED_RECORD.replace("fc1", "\\u001b[2J");
    let later = RELEASED_RECORD.replace("\"version\": 1", "\"version\": 2");
    for (rank, text) in [(0, &hostile[..]), (1, &RELEASED_RECORD[..99]), (3, &later), (1 << 20, "")]
    {
        fs::write(folder.path().join(format!("halay-0000002a-rank-{rank}.json")), text).unwrap();
    }
    let done = explain().failed(0, "its version is 2").failed(0, "EOF while parsing");
    let text = done.failed(0, "from a rank below 65536").stdout.join("\n");
    for phrase in ["job 0000002a (?, 4 ranks)", "rank 2 (vm) ended without", "in barrier (call 3)"]
    {
        assert!(text.contains(phrase), "{text}");
    }
    assert!(!text.contains("\\x1b"), "{text}");
    finish(halay("explain").arg(folder.path().join("none"))).failed(1, "cannot read");
}
