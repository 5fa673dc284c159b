//! The sweeps of `halay bench` other than allreduce's.

use std::fs;

use halay::{DType, Op};
use serde_json::{Value, json};

use crate::harness::{bench_rows, finish, halay};

const PIECEWISE: [&str; 5] = ["allgather", "alltoall", "reduce-scatter", "gather", "scatter"];
const WHOLE: [&str; 3] = ["broadcast", "reduce", "sendrecv"];

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn sizes_and_bus_factors_are_those_of_nccl_tests() {
    let piecewise = (&PIECEWISE[..], json!([12, 1020, 300_000]), json!([1, 85, 25_000]), 2.0 / 3.0);
    let whole = (&WHOLE[..], json!([8, 1024, 300_000]), json!([2, 256, 75_000]), 1.0);
    for (names, bytes, counts, factor) in [piecewise, whole] {
        for name in names {
            let rows = bench_rows(&format!("bench {name} -np 3 --sizes 8,1K,300000 -r 2 -n 3"));
            assert_eq!((&column(&rows, "bytes"), &column(&rows, "count")), (&bytes, &counts));
            for row in rows {
                let number = |key: &str| row[key].as_f64().expect(key);
                let algbw = number("algbw_gbytes_s");
                assert_eq!((&row["collective"], &row["wrong"]), (&json!(name), &json!(0)));
                assert!((algbw * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-4);
                assert!((number("busbw_gbytes_s") / algbw - factor).abs() < 1e-4, "{row}");
            }
        }
    }
}

#[test]
fn the_placement_shown_is_that_of_the_call_timed() {
    for name in PIECEWISE.iter().chain(&WHOLE) {
        let is_in_place = ["allgather", "broadcast", "reduce"].contains(name);
        let placement = if is_in_place { "in-place" } else { "out-of-place" };
        let row = &bench_rows(&format!("bench {name} -np 2 --sizes 8 -n 1"))[0];
        assert_eq!(row["placement"], placement, "{name}");
    }
    let table = finish(&mut halay("bench allgather --sizes 8 -n 1")).succeeded().join("\n");
    assert!(table.contains("in-place") && !table.contains("out"), "{table}");
}

#[test]
fn every_type_operation_and_root_passes_its_check() {
    let ops = Op::ELEMENTWISE.len();
    for (name, forms) in [
        ("broadcast", 3),
        ("all_gather", 1),
        ("alltoall", 1),
        ("reduce_scatter", ops),
        ("reduce", 3 * ops),
        ("gather", 3),
        ("scatter", 3),
        ("sendrecv", 1),
    ] {
        let rows = bench_rows(&format!("bench {name} -np 3 -d all -o all -r all --sizes 999 -n 2"));
        assert_eq!(rows.len(), DType::ALL.len() * forms, "{name}");
    }
}

#[test]
fn a_lone_rank_runs_all_but_the_ring() {
    for name in PIECEWISE.iter().chain(&WHOLE[..2]) {
        assert_eq!(bench_rows(&format!("bench {name} --sizes 1K"))[0]["busbw_gbytes_s"], 0.0);
    }
    finish(&mut halay("bench sendrecv")).failed(2, "at least 2 ranks");
}

#[test]
fn a_barrier_has_one_row_and_no_bandwidth() {
    let rows = bench_rows("bench barrier -np 3 --transport tcp");
    assert_eq!([column(&rows, "bytes"), column(&rows, "type")], [json!([0]), json!(["none"])]);
    assert!(rows[0]["time_us"].as_f64().unwrap() > 0.0);
    finish(&mut halay("bench barrier -np 2 --min-busbw 1")).failed(2, "moves no data");
}

#[test]
fn roots_show_in_the_table_and_the_plot() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sweep.svg");
    let lines = finish(halay("bench scatter -np 2 -r ALL -e 8 -n 2 --plot").arg(&path)).succeeded();
    let table = lines.iter().filter(|line| !line.starts_with('#') || line.contains("redop"));
    let roots: Vec<_> = table.map(|line| line[1..].split_whitespace().nth(4).unwrap()).collect();
    assert_eq!(roots, ["root", "0", "1"]);
    assert!(fs::read_to_string(path).unwrap().contains("f32, root 1, out of place"));
}

#[test]
fn bad_requests_and_low_bandwidth_fail() {
    for (flags, status, message) in [
        ("gather -r 2", 2, "--root 2: the last rank is 1"),
        ("reduce -r first", 2, "a rank, or all"),
        ("broadcast --sizes 2", 2, "holds no f32"),
        ("alltoall --sizes 18446744073709551615", 2, "is available"),
        ("allgather -e 8 -n 2 --min-busbw 1000", 1, "below --min-busbw"),
    ] {
        finish(&mut halay(&format!("bench {flags} -np 2"))).failed(status, message);
    }
}
