//! `halay run` with horovodrun's flags.

use std::fs;

use crate::harness::{finish, halay};

fn variables(flags: &str) -> String {
    let mut command = halay(&format!("run -np 1 --untagged {flags} sh -c"));
    let lines = finish(command.arg("env | grep -E '^(HOROVOD|NCCL|HALAY_IFACE)' | LC_ALL=C sort"))
        .succeeded();
    lines.join(" ").replace("HOROVOD_", "")
}

#[test]
fn flags_become_variables() {
    assert_eq!(
        variables(
            "--gloo --disable-cache --fusion-threshold-mb 32 --no-stall-check --log-level debug --log-with-timestamp"
        ),
        "FUSION_THRESHOLD=33554432 LOG_HIDE_TIME=0 LOG_LEVEL=DEBUG STALL_CHECK_DISABLE=1"
    );
    assert_eq!(
        variables("--network-interface eth1 --network-interfaces ib0,ib1 --tcp"),
        "HALAY_IFACE=eth1,ib0,ib1 NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME==eth1,ib0,ib1"
    );
}

#[test]
fn a_flag_beats_the_file_wherever_it_stands() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}params:\r\n  cycle_time_ms: 5\r\n  cache_capacity: 8\r\n").unwrap();
    let flags = format!("--cycle-time-ms 2.5 --config-file {}", file.path().display());
    assert_eq!(variables(&flags), "CACHE_CAPACITY=8 CYCLE_TIME=2.5");
}

#[test]
fn mpirun_flags_that_set_variables_still_do() {
    let mut command = halay("run -np 1");
    command.args(["--mpi-args", "-x A=1 -bind-to none -mca btl_tcp_if_include eno1"]);
    let done = finish(command.args(["sh", "-c", "echo $A $OMPI_MCA_btl_tcp_if_include"]));
    assert_eq!(done.failed(0, "\"-bind-to none\" has no effect").stdout, ["[0] 1 eno1"]);
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    for (flags, text) in [
        ("--min-np 2", "--min-np 2 is more than -np 1"),
        ("--blacklist-cooldown-range 10 100", "--min-np"),
        ("--min-num-proc 1 --blacklist-cooldown-range 100 10", "the shorter time first"),
        ("--max-num-proc 2 --elastic-timeout soon", "expected seconds"),
        ("--host-discovery-script true -H a", "not both"),
        ("--cache-capacity -1", "not negative"),
        ("--autotune --no-autotune", "cannot be used with"),
        ("--config-file /dev/zero", "over the limit of 64 KiB"),
        ("-hostfile /no/such", "--hostfile /no/such: No such file"),
        ("-H a -hostfile b", "cannot be used with"),
    ] {
        finish(&mut halay(&format!("run -np 1 {flags} true"))).failed(2, text);
    }
}

#[test]
fn the_version_needs_no_command() {
    for flag in ["-v", "-cb"] {
        let lines = finish(&mut halay(&format!("run {flag}"))).succeeded();
        assert_eq!(lines, [concat!("halay ", env!("CARGO_PKG_VERSION"))]);
    }
}
