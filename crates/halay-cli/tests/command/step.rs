//! `halay bench step`.

use std::fs;
use std::io::{self, Write};

use crate::harness::{bench_rows, finish, halay};

#[test]
fn resnet50_is_summed_in_fewer_batches_than_tensors() {
    let rows = bench_rows("bench step -np 2 --model resnet50 -n 1 -w 0");
    let [row] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!(row["case"], "resnet50");
    let counts = ["ranks", "tensors", "bytes", "wrong"].map(|key| &row[key]);
    assert_eq!(counts, [2, 161, 4 * 25_557_032, 0]);
    assert!((1.0..161.0).contains(&row["batches"].as_f64().unwrap()), "{row}");
}

#[test]
fn a_list_may_come_down_a_pipe_that_only_rank_0_reads() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"# name, count\r\nweight, 1000\r\nempty, 0\r\nbias, 1\r\n").unwrap();
    drop(writer);
    let mut command = halay("bench step -np 3 --tensors /dev/stdin -n 5");
    let lines = finish(command.env("HALAY_FUSION_BYTES", "0").stdin(reader)).succeeded();
    let row = lines.iter().find(|line| !line.starts_with('#')).unwrap();
    let columns: Vec<_> = row.split_whitespace().collect();
    assert_eq!([columns[0], columns[11], columns[12]], ["4004", "3", "3.0"], "{lines:#?}");
}

#[test]
fn a_bad_list_is_refused_once() {
    let directory = tempfile::tempdir().unwrap();
    let refused = |file: &str, message: &str| {
        let mut command = halay(&format!("bench step -np 3 --tensors {file}"));
        let done = finish(command.current_dir(&directory)).failed(2, message);
        assert_eq!((done.stdout.len(), done.stderr.len()), (0, 1));
    };
    fs::write(directory.path().join("twice.txt"), "a 1\nb 2\na 3\n").unwrap();
    fs::write(directory.path().join("huge.txt"), "a 1099511627776\n").unwrap();
    refused("twice.txt", "twice.txt: line 3");
    refused("huge.txt", "is available");
    refused("absent.txt", "absent.txt: No such file");
    refused("/dev/zero", "over the limit of 16384 KiB");
    finish(&mut halay("bench step -np 2")).failed(2, "--model");
}

#[test]
fn equal_tensors_need_no_file() {
    let rows = bench_rows("bench step -np 2 --count 300 --size 1k -n 2");
    assert_eq!([&rows[0]["tensors"], &rows[0]["bytes"], &rows[0]["wrong"]], [300, 300 << 10, 0]);
    assert_eq!(rows[0]["case"], "300 x 1 KiB");
    for (flags, message) in [
        ("--count 3", "--size"),
        ("--size 8", "--count"),
        ("--size 8 --model resnet50", "cannot be used with"),
        ("--count 100001 --size 8", "100000"),
        ("--count 1 --size 3", "at least 4 bytes"),
        ("--count 100000 --size 18446744073709551615", "is available"),
        ("--model resnet50 --compress f8", "bf16"),
    ] {
        finish(&mut halay(&format!("bench step -np 2 {flags}"))).failed(2, message);
    }
}

#[test]
fn sweeps_and_simulations_take_compression() {
    for wire in ["f16", "bf16", "int8"] {
        let rows = bench_rows(&format!("bench allreduce -np 3 --sizes 64K -n 3 --compress {wire}"));
        assert_eq!(rows[0]["compression"], wire);
    }
    finish(&mut halay("bench broadcast -np 2 --compress int8")).failed(2, "--compress needs");
    let step = finish(&mut halay(
        "simulate step --model resnet50 --compute-ms 0 --hosts 4 --compress int8",
    ));
    assert!(step.stdout.concat().contains("quantised"), "{:?}", step.stdout);
}

#[test]
fn compressed_steps_pass_their_check() {
    for (ranks, wire) in [(1, "f16"), (2, "f16"), (2, "bf16"), (3, "f16"), (5, "bf16"), (2, "int4")]
    {
        let flags = format!("-np {ranks} --count 5 --size 1K -n 30 --compress {wire}");
        assert_eq!(bench_rows(&format!("bench step {flags}"))[0]["wire_type"], wire);
    }
}

#[test]
fn every_kind_of_parameter_server_passes_its_check() {
    for (flags, workers, servers, mode) in [
        ("-np 1", 1, 1, "synchronous"),
        ("-np 3", 3, 3, "synchronous"),
        ("-np 3 --servers 1 --mode asynchronous", 2, 1, "asynchronous"),
        ("-np 5 --servers 2 --staleness 1 --transport tcp", 3, 2, "asynchronous"),
    ] {
        let step = "bench step --update parameter-server --count 3 --size 100K -n 4";
        let row = &bench_rows(&format!("{step} {flags}"))[0];
        assert_eq!([&row["workers"], &row["servers"], &row["wrong"]], [workers, servers, 0]);
        assert_eq!([&row["update"], &row["mode"]], ["parameter-server", mode]);
    }
}

#[test]
fn a_step_lasts_at_least_as_long_as_its_compute() {
    for update in ["allreduce", "parameter-server"] {
        let flags = format!("-np 2 --count 4 --size 1K -n 1 --compute-ms 20.5 --update {update}");
        let row = &bench_rows(&format!("bench step {flags}"))[0];
        let [step, compute, alone, hidden, efficiency] =
            ["time_us", "compute_us", "communication_us", "hidden", "scaling_efficiency"]
                .map(|key| row[key].as_f64().unwrap());
        assert!(compute == 20_500.0 && step >= compute && alone > 0.0, "{row}");
        assert!((efficiency - compute / step).abs() < 1e-4, "{row}");
        assert!((0.0..=1.0).contains(&hidden), "{row}");
    }
}

#[test]
fn flags_that_cannot_apply_are_refused_once() {
    for (flags, message) in [
        ("--servers 1", "need --update parameter-server"),
        ("--update ps --compress f16", "need --update allreduce"),
        ("--update ps --mode sync --staleness 1", "never stale"),
        ("--update ps --servers 2", "leave no worker in a world of 2"),
    ] {
        let mut command = halay(&format!("bench step -np 2 --count 1 --size 4 {flags}"));
        assert_eq!(finish(&mut command).failed(2, message).stderr.len(), 1);
    }
    for compute in ["nan", "1e9", "fast"] {
        let flags = format!("--model bert-base --compute-ms {compute}");
        finish(&mut halay(&format!("bench step {flags}"))).failed(2, "expected milliseconds");
    }
}
