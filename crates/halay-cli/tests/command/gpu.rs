//! `bench`, `info` and `doctor` with the test double of the CUDA driver and NCCL.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{finish, halay};

struct Host(TempDir);

impl Host {
    fn with_gpus(has_nccl: bool) -> Host {
        let directory = tempfile::tempdir().unwrap();
        cuda_double::install(directory.path(), has_nccl);
        Host(directory)
    }

    fn bare() -> Host {
        let directory = tempfile::tempdir().unwrap();
        for name in ["libcuda.so.1", "libnccl.so.2"] {
            cuda_double::hide(directory.path(), name);
        }
        Host(directory)
    }

    /// With no `PATH`, no Python's wheels are searched.
    fn halay(&self, arguments: &str) -> Command {
        let mut command = halay(arguments);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("DOUBLE_GPUS", "2").env("PATH", "");
        command
    }
}

#[test]
fn every_sweep_is_right_on_both_paths() {
    let host = Host::with_gpus(true);
    let names =
        "allreduce broadcast allgather alltoall reduce-scatter reduce gather scatter sendrecv";
    for (name, path) in names.split(' ').flat_map(|name| [(name, "auto"), (name, "host")]) {
        let sweep = format!(
            "bench {name} -np 2 --device cuda --sizes 8,70000 -r 1 -n 2 --repeats 1 --json"
        );
        let lines = finish(host.halay(&sweep).env("HALAY_GPU", path)).succeeded();
        assert_eq!(lines.len(), 2);
        for row in lines.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let transport = if path == "auto" { "nccl" } else { "shm" };
            assert!(
                row["wrong"] == 0 && row["device"] == "cuda" && row["transport"] == transport,
                "{row}"
            );
        }
    }
}

#[test]
fn a_sweep_says_what_the_gpu_lacks() {
    let sweep = "bench allreduce -np 2 --device cuda --sizes 2M";
    finish(&mut Host::bare().halay(sweep)).failed(1, "libcuda.so.1 did not load");
    let host = Host::with_gpus(true);
    finish(host.halay(sweep).env("DOUBLE_MEMORY", "2000000")).failed(1, "2097152 bytes are needed");
}

#[test]
fn info_lists_what_is_found_and_what_is_missing() {
    let text = |host: Host| finish(&mut host.halay("info")).succeeded().join("\n");
    let found = text(Host::with_gpus(true));
    for words in ["CUDA 12.4", "2 GPUs visible", "GPU 1", "1.0 of 1.0 GiB free", "2.27.3", "/lib"] {
        assert!(found.contains(words), "{words}: {found}");
    }
    let missing = text(Host::bare());
    assert!(missing.contains("libcuda.so.1 did not load") && missing.contains("no usable NCCL"));
}

#[test]
fn doctor_minds_a_missing_nccl_only_beside_a_gpu_or_on_demand() {
    let verdict = |host: &Host, ranks: usize, path: &str| {
        let done = finish(host.halay(&format!("doctor -np {ranks}")).env("HALAY_GPU", path));
        let lines =
            done.stdout.iter().filter(|line| line.contains(": gpu: ") || line.contains(": nccl: "));
        (done.code.unwrap(), lines.map(|line| &line[..1]).collect::<String>())
    };
    let (sound, lacking, bare) = (Host::with_gpus(true), Host::with_gpus(false), Host::bare());
    assert_eq!(verdict(&sound, 2, "auto"), (0, "oooo".into()));
    assert_eq!(verdict(&sound, 3, "auto"), (0, "oooow".into()));
    assert_eq!(verdict(&lacking, 2, "auto"), (0, "ooow".into()));
    assert_eq!(verdict(&lacking, 2, "nccl"), (1, "oooP".into()));
    assert_eq!(verdict(&bare, 2, "auto"), (0, "o".into()));
}
