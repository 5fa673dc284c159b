//! `halay bench allreduce`.

use std::fs::{self, File};
use std::io;

use halay::{DType, Op};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};

use crate::harness::{HALAY, Lines, bench_rows, finish, halay, isolated};

const BRIEF: &str = "bench allreduce -np 2 -e 64 -n 2 --repeats 1";

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn json_rows_are_complete_and_consistent() {
    let rows = bench_rows("bench allreduce -np 3 --sizes 8,1K,1026 --algo ring --transport tcp");
    assert_eq!(column(&rows, "bytes"), json!([8, 1024, 1024]));
    for row in rows {
        assert_eq!([&row["ranks"], &row["wrong"]], [3, 0]);
        let names = ["type", "redop", "algo", "transport"].map(|key| &row[key]);
        assert_eq!(names, ["f32", "sum", "ring", "tcp"]);
        for pass in [&row, &row["out_of_place"]] {
            let [time, worst, algbw, busbw] =
                ["time_us", "worst_us", "algbw_gbytes_s", "busbw_gbytes_s"]
                    .map(|key| pass[key].as_f64().expect(key));
            assert!(0.0 < time && time <= worst, "{row}");
            assert!((algbw * time * 1e3 / row["bytes"].as_f64().unwrap() - 1.0).abs() < 1e-4);
            assert!((busbw / algbw - 4.0 / 3.0).abs() < 1e-4);
        }
    }
}

#[test]
fn every_type_and_operation_passes_its_check() {
    for ranks in [1, 2, 3, 5] {
        let arguments = format!("bench allreduce -np {ranks} -d all -o all --sizes 1000 -n 30");
        let rows = bench_rows(&arguments);
        assert_eq!(rows.len(), DType::ALL.len() * Op::ELEMENTWISE.len());
    }
}

#[test]
fn sweeps_follow_the_flags_of_nccl_tests() {
    for (flags, sizes) in [
        ("-b 8 -e 1k -f 4", json!([8, 32, 128, 512])),
        ("--minbytes 1K --maxbytes 3K --stepbytes 1K --warmup_iters 0", json!([1024, 2048, 3072])),
        ("-e 4 --fresh", json!([4])),
        ("-e 1M -f 18446744073709551615", json!([8])),
    ] {
        let rows = bench_rows(&format!("bench allreduce -np 2 --in-place-only {flags}"));
        assert_eq!(column(&rows, "bytes"), sizes);
        assert!(rows.iter().all(|row| row.get("out_of_place").is_none()));
    }
}

#[test]
fn whole_command_lines_of_nccl_tests_run() {
    for (flags, rows) in [
        ("-g 1 -t 1 -c 0 -z 0 -m 1 -a 1 -G 0 -N 1 -T 600 -p 0 -R 0", 2),
        ("-g1 -c 1 -z 1 -a 0 --run_cycles 3 --agg_iters=1 --parallel_init 1", 6),
        ("--ngpus 1 --blocking 2 --average 2", 2),
        ("-z 3 -a 3 -C 0 -S 0 -M 0 -u 0 -I 0 -K 2 -D 0 -V 16 -y 1", 2),
    ] {
        let line = format!("bench all_reduce -np 2 -b 8 -e 16 -f 2 -n 2 -w 1 {flags}");
        assert_eq!(column(&bench_rows(&line), "wrong"), json!(vec![0; rows]), "{flags}");
    }
}

#[test]
fn the_table_has_a_row_for_each_size_and_comments_elsewhere() {
    for (flag, columns) in [("", 15), ("--in-place-only", 11)] {
        let lines = finish(&mut halay(&format!("{BRIEF} {flag}"))).succeeded();
        let (comments, rows): (Vec<_>, Vec<_>) = lines.iter().partition(|l| l.starts_with('#'));
        let names = comments.iter().find(|line| line.contains("redop")).unwrap();
        assert_eq!(names[1..].split_whitespace().count(), columns);
        assert_eq!(rows.len(), 4);
        assert!(rows.iter().all(|row| row.split_whitespace().count() == columns), "{rows:#?}");
        assert!(comments.iter().any(|line| line.ends_with(": 0 OK")));
        // Even a few bytes in a millisecond show as more than nothing.
        assert!(rows.iter().all(|row| row.split_whitespace().nth(7) != Some("0.00")), "{rows:#?}");
    }
}

#[test]
fn without_np_it_is_one_rank_of_whatever_started_it() {
    assert_eq!(bench_rows("bench allreduce --sizes 16M")[0]["ranks"], 1);
    let mut command = halay("run -np 3 --untagged");
    let script = "[ $HALAY_RANK = 0 ] && set -- --json; exec \"$0\" bench allreduce -e 8 -n 1 $1";
    command.args(["sh", "-c", script, HALAY]);
    let lines = finish(&mut command).succeeded();
    assert!(lines.len() == 1 && lines[0].contains("\"ranks\":3"), "{lines:?}");
}

#[test]
fn the_floor_decides_the_exit_status() {
    finish(&mut halay(&format!("{BRIEF} --min-busbw 0.000000001"))).succeeded();
    let done = finish(&mut halay(&format!("{BRIEF} --min-busbw 1000"))).failed(1, "below");
    assert_eq!(done.stderr.len(), 1);
}

#[test]
fn senseless_requests_are_refused_once_and_before_any_output() {
    for (flags, message) in [
        ("-b 0", "at least 1 byte"),
        ("-i 0", "at least 1 byte"),
        ("-f 1", "--stepfactor"),
        ("-b 2M -e 1M", "larger than -e"),
        ("-b 4 -d double", "holds no f64"),
        ("-i 4", "more than 10000 sizes"),
        ("-e 1000000G", "is available"),
        ("--sizes 18446744073709551615", "is available"),
        ("--sizes 8,,16", "whole number of bytes"),
        ("--sizes 8 -e 16", "cannot be used with"),
        ("-n 0", "--iters"),
        ("-g 8", "start more with -np"),
        ("-t 2", "start more with -np"),
        ("-m 4", "does not group calls"),
        ("-G 10", "CUDA graphs"),
        ("-J out.json", "--json"),
        ("-c yes", "whole number"),
        ("-a 4", "possible values"),
        ("-T soon", "seconds"),
        ("-z 2 --device cuda", "use -z 3"),
        ("--repeats 0", "--repeats"),
        ("-d quad", "bf16"),
        ("-o xor", "product"),
        ("--algo rign", "circulant"),
        ("--transport udp", "shm"),
        ("--min-busbw NaN", "gigabytes"),
        ("--plot /dev/null/plot.svg", "cannot write"),
        ("--plot plot.png", ".svg"),
        ("--plot plot.svg -d all", "12 curves"),
    ] {
        let done = finish(&mut halay(&format!("bench allreduce -np 2 {flags}"))).failed(2, message);
        assert!(done.stdout.is_empty());
        assert_eq!(done.stderr.iter().filter(|line| line.contains(message)).count(), 1, "{flags}");
    }
}

#[test]
fn a_refused_allocation_is_an_error() {
    let script = "ulimit -v 400000 && exec \"$0\" bench allreduce --in-place-only --sizes 400M";
    finish(isolated("sh").args(["-c", script, HALAY])).failed(2, "cannot allocate 400 MiB");
}

#[test]
fn a_closed_stdout_ends_all_ranks_quietly() {
    let (_, writer) = io::pipe().unwrap();
    let done = finish(halay(BRIEF).stdout(writer));
    assert_eq!((done.code, done.stderr), (Some(141), vec![]));
}

#[test]
fn the_plot_has_both_panels() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sweep.svg");
    for (flags, texts) in [
        ("-np 2 -e 1K", ["bus bandwidth", "time (µs)", "f32 sum, out of place"]),
        ("-e 8 -o min,max", ["algorithm bandwidth", "8 B", "f32 max, in place"]),
    ] {
        finish(halay(&format!("bench allreduce {flags} -n 2 --plot")).arg(&path)).succeeded();
        let svg = fs::read_to_string(&path).unwrap();
        assert!(texts.iter().all(|text| svg.contains(text)), "{svg}");
    }
}

/// Every other test finds stderr empty.
#[test]
fn a_terminal_gets_a_progress_bar() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let shown = Lines::of(Some(File::from(screen)));
    let mut command = halay(BRIEF);
    command.env("TERM", "xterm").stderr(terminal.try_clone().unwrap());
    finish(&mut command).succeeded();
    rustix::io::write(&terminal, b"\n").unwrap();
    assert!(shown.next().unwrap().contains("% 8 B f32 sum"));
}

#[test]
fn a_row_says_whether_its_buffers_were_reduced_where_they_lie() {
    let shared = |how: &str| bench_rows(&format!("bench {how} -np 3 --shared-buffer -n 2"));
    let rows = shared("allreduce --sizes 8,1M -d half -o avg");
    assert_eq!((&rows[0]["algo"] == "shared", &rows[1]["algo"]), (false, &json!("shared")));
    assert_eq!(column(&rows, "wrong"), json!([0, 0]));
    assert_ne!(shared("allreduce --sizes 1M --transport tcp")[0]["algo"], "shared");
    assert_eq!(shared("step --count 9 --size 100K")[0]["algo"], "shared");
    finish(&mut halay("bench broadcast -np 2 --shared-buffer")).failed(2, "only an allreduce");
}
