//! `halay doctor` on this host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::{HALAY, finish, halay, isolated};

/// The exit status, and the lines that are about `check`.
fn findings(command: &mut Command, check: &str) -> (Option<i32>, String) {
    let mut done = finish(command);
    done.stdout.retain(|line| line.contains(&format!(": {check}: ")));
    (done.code, done.stdout.join("\n"))
}

#[test]
fn a_sound_host_passes() {
    let (code, found) = findings(&mut halay("doctor -np 3 sh"), "allreduce");
    assert_eq!(
        (code, &*found),
        (Some(0), "ok       the job: allreduce: 3 ranks met, and summed 4 MiB correctly")
    );
    for doctor in ["doctor", "doctor -np 2"] {
        let lines = finish(&mut halay(doctor)).succeeded();
        let verdict = lines.iter().position(|line| line == "No problem was found.");
        assert_eq!(verdict, Some(lines.len() - 1), "{lines:?}");
    }
}

#[test]
fn a_program_that_would_not_start() {
    let directory = tempfile::tempdir().unwrap();
    let script = directory.path().join("train");
    let problem = |expected: &str| {
        let (code, found) = findings(halay("doctor -np 2").arg(&script), "program");
        assert!(code == Some(1) && found.matches(expected).count() == 1, "{code:?} {found}");
    };
    problem("was not found");
    fs::write(&script, "#!/usr/bin/env sh\r\n").unwrap();
    problem("cannot be executed");
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    problem("needs the interpreter");
}

#[test]
fn every_bad_setting_is_named() {
    let mut command = halay("doctor -np 2 -x HALAY_ALGO=rign -x HALAY_PORTS=0 -x HALAY_IFCE=lo");
    let (code, found) = findings(&mut command, "settings");
    assert_eq!((code, found.lines().count()), (Some(1), 3), "{found}");
}

#[test]
fn incomplete_settings_are_a_problem() {
    let (code, found) = findings(halay("doctor").env("WORLD_SIZE", "4"), "allreduce");
    assert!(code == Some(1) && found.contains("no RANK"), "{found}");
}

#[test]
fn memory_that_cannot_be_shared_is_a_warning() {
    let script = "trap '' XFSZ; ulimit -f 1; exec \"$0\" doctor -np 2";
    let (code, found) = findings(isolated("sh").args(["-c", script, HALAY]), "shared memory");
    assert!(code == Some(0) && found.starts_with("warning") && found.contains("TCP"), "{found}");
}
