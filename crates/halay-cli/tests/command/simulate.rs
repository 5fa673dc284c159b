//! `halay simulate`.

use std::fs;

use serde_json::Value;

use crate::harness::{bench_rows, finish, halay};

fn rows(arguments: &str) -> Vec<Value> {
    let lines = finish(&mut halay(&format!("simulate {arguments} --json"))).succeeded();
    lines.iter().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn a_sweep_has_a_row_for_each_cluster_and_size() {
    let rows = rows("allreduce --hosts 2,4 --ranks-per-host 2 --bandwidth-gbits 1 --sizes 8,64M");
    let seen = |row: &Value| format!("{} {} {}", row["ranks"], row["algo"], row["simulated"]);
    let expected = ["4 \"exchange\"", "4 \"two-level\"", "8 \"exchange\"", "8 \"two-level\""];
    assert_eq!(Vec::from_iter(rows.iter().map(seen)), expected.map(|row| format!("{row} true")));
    // Each of two hosts sends the buffer once, at 0.125 GB/s.
    assert!((0.12..0.125).contains(&rows[1]["algbw_gbytes_s"].as_f64().unwrap()), "{}", rows[1]);
}

#[test]
fn it_takes_the_algorithm_that_a_real_job_does() {
    let simulated = rows("allreduce --hosts 1 --ranks-per-host 2 --sizes 8,4M");
    let real = bench_rows("bench allreduce -np 2 --sizes 8,4M -n 1");
    let route = |row: &Value| (row["algo"].clone(), row["transport"].clone());
    assert!(simulated.iter().map(route).eq(real.iter().map(route)), "{simulated:?} {real:?}");
}

#[test]
fn a_step_scales_worse_on_a_slower_network_and_heeds_the_settings() {
    let step = "step --model resnet50 --compute-ms 100 --hosts 1,4";
    let efficiencies = |flags: &str| {
        let rows = rows(&format!("{step} {flags}"));
        assert!(rows.iter().all(|row| row["simulated"] == true && row["bytes"] == 102_228_128));
        [0, 1].map(|row| rows[row]["efficiency"].as_f64().unwrap())
    };
    let [[alone, fast], [_, slow], [_, narrow]] =
        ["--rdma", "", "--hosts-per-rack 2 --oversubscription 8:1"].map(efficiencies);
    assert!(alone == 1.0 && alone > fast && fast > slow && slow > narrow, "{fast} {slow} {narrow}");

    let mut unfused = halay(&format!("simulate {step} --json --algo tree"));
    let lines = finish(unfused.env("HALAY_FUSION_BYTES", "0")).succeeded();
    assert!(lines[1].contains(r#""batches":161"#) && lines[1].contains("tree"), "{lines:?}");
}

#[test]
fn tables_and_plots_say_that_they_are_simulated() {
    let directory = tempfile::tempdir().unwrap();
    let (plot, list) = (directory.path().join("plot.svg"), directory.path().join("tensors"));
    fs::write(&list, "a 1000\r\nb 0\r\n").unwrap();
    for (arguments, text) in [
        ("allreduce -e 1K --hosts 2,3", "3 ranks"),
        ("step --tensors tensors --compute-ms 1 --hosts 1,2", "scaling efficiency"),
        ("step --tensors tensors --compute-ms 0 --hosts 1", "scaling efficiency"),
    ] {
        let mut command = halay(&format!("simulate {arguments} --plot plot.svg"));
        let lines = finish(command.current_dir(&directory)).succeeded();
        let svg = fs::read_to_string(&plot).unwrap();
        assert!(lines[0].contains("SIMULATED") && svg.contains("SIMULATED"), "{lines:?}");
        assert!(svg.contains(text) && !svg.contains("NaN"), "{svg}");
    }
}

#[test]
fn bad_requests_are_refused_before_any_output() {
    for (arguments, expected) in [
        ("allreduce", "--hosts"),
        ("allreduce --hosts 0", "--hosts"),
        ("allreduce --hosts 2,1", "one rank sends nothing"),
        ("allreduce --hosts 2,65536 --ranks-per-host 2", "131072 ranks are over"),
        ("allreduce --hosts 2 --bandwidth-gbits 10G", "with no unit"),
        ("allreduce --hosts 2 --latency-us nan", "from 0 to"),
        ("allreduce --hosts 2 --oversubscription 0.5", "from 1 to"),
        ("allreduce --hosts 2 --algo fast", "expected auto"),
        ("allreduce --hosts 2 --plot plot.png", ".svg"),
        ("allreduce --hosts 2,3,4,5,6,7,8,9 --plot /dev/null", "8 curves"),
        ("step --hosts 2 --model resnet50", "--compute-ms"),
        ("step --hosts 2 --tensors /dev/null --compute-ms 1", "no tensors"),
    ] {
        let done = finish(&mut halay(&format!("simulate {arguments}"))).failed(2, expected);
        assert!(done.stdout.is_empty(), "{done:?}");
    }
}
