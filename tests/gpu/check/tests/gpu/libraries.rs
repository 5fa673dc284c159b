//! What is missing is named, with where it was looked for.

use std::fs;

use cuda_double::{hide, install};

use crate::job::Job;

fn without_nccl(ranks: usize) -> Job {
    Job::with(ranks, |directory| install(directory, false))
}

#[test]
fn a_cpu_job_loads_neither_library() {
    Job::of(2).run("cpu").passed();
}

#[test]
fn a_missing_or_old_driver_is_named() {
    let job = Job::with(1, |directory| hide(directory, "libcuda.so.1"));
    let place = format!("LD_LIBRARY_PATH={}", job.directory().display());
    job.run("open").failed([0], &["Device", "rank 0", "libcuda.so.1 did not load", &place]);
    let outcome = Job::of(1).set("DOUBLE_DRIVER", 11_020).run("open");
    outcome.failed([0], &["runs CUDA 11.2, and Halay needs 11.7"]);
}

#[test]
fn the_toolkits_stub_is_not_taken_for_the_driver() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let other = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let job = Job::with(1, |directory| {
        install(directory, true);
        fs::remove_file(directory.join("libcuda.so")).unwrap();
        std::os::unix::fs::symlink(other, directory.join("libcuda.so")).unwrap();
    });
    job.set("DOUBLE_GPUS", 8).run("open").passed();
}

#[test]
fn a_gpu_out_of_range_is_named() {
    let outcome = Job::of(1).set("CUDA_VISIBLE_DEVICES", "4,5").set("DOUBLE_GPUS", 2).run("open");
    outcome.failed([0], &["there is no GPU 7: the driver shows 2", "CUDA_VISIBLE_DEVICES=4,5"]);
    Job::of(1).set("DOUBLE_GPUS", 0).run("open").failed([0], &["the driver shows 0"]);
}

#[test]
fn without_nccl_buffers_go_through_host_memory_unless_it_is_demanded() {
    without_nccl(2)
        .run("sums")
        .passed()
        .said(1, "go through host memory")
        .said(1, "no usable NCCL");
    let job = without_nccl(2).set("HALAY_GPU", "nccl");
    let wheels = job.directory().join("lib/python3.12/site-packages");
    fs::create_dir_all(&wheels).unwrap();
    let prefix = job.directory().display().to_string();
    let places =
        [&wheels.display().to_string(), "LD_LIBRARY_PATH=", "pip install nvidia-nccl-cu12"];
    job.set("VIRTUAL_ENV", prefix).run("sums").failed(0..2, &places);
}

#[test]
fn an_old_nccl_or_two_releases_are_named() {
    let old = Job::of(2).set_on(1, "DOUBLE_NCCL", 2708).run("sums").passed();
    old.said(1, "is NCCL 2.7.8, and Halay needs 2.26.2 or later");
    let unlike = Job::of(2).set_on(1, "DOUBLE_NCCL", 22_809).run("sums").passed();
    unlike.said(1, "has NCCL 2.27.3, and rank 1");
}

#[test]
fn nccl_is_found_in_either_wheel_or_where_the_user_says() {
    for (wheel, variable, value) in [
        ("nvidia/nccl/lib", "VIRTUAL_ENV", ""),
        ("torch/lib", "PYTHONPATH", "lib/python3.12/site-packages"),
        ("other", "HALAY_NCCL_LIB", "lib/python3.12/site-packages/other"),
    ] {
        let job = without_nccl(1);
        let folder = job.directory().join("lib/python3.12/site-packages").join(wheel);
        fs::create_dir_all(&folder).unwrap();
        install(&folder, true);
        let value = job.directory().join(value).display().to_string();
        let found = format!("NCCL 2.27.3 from {}/libnccl.so.2", folder.display());
        job.set(variable, value).run("nccl").passed().said(1, &found);
    }
    let outcome = Job::of(1).set("HALAY_NCCL_LIB", "/nowhere/libnccl.so").run("nccl");
    outcome.failed([0], &["HALAY_NCCL_LIB=/nowhere/libnccl.so", "No such file"]);
}
