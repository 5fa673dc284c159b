//! Nothing hangs, and each failure is named.

use crate::job::Job;

#[test]
fn a_dead_rank_is_named_and_the_others_kernels_are_aborted() {
    let outcome = Job::of(3).set("DOUBLE_TRACE", 1).run("death");
    outcome.failed(0..2, &["PeerLost", "rank 2"]).said(2, "trace: abort").said(2, "are undefined");
}

#[test]
fn a_dead_rank_is_noticed_while_the_driver_answers_nobody() {
    Job::of(2).set_on(0, "DOUBLE_FAULT", "wedge").run("death").failed([0], &["PeerLost", "rank 1"]);
}

#[test]
fn an_abort_that_overruns_ends_the_process() {
    let job = Job::of(2).set_on(0, "DOUBLE_FAULT", "abort").set("HALAY_PEER_TIMEOUT", 3);
    job.run("death").failed([0], &["rank 0", "ends its process", "HALAY_PEER_TIMEOUT", "rank 1"]);
}

#[test]
fn an_error_on_the_network_ends_the_job_on_every_rank() {
    let outcome = Job::of(2).set_on(1, "DOUBLE_FAULT", "network").run("sums");
    outcome.failed(0..2, &["Device", "rank 1", "a remote error", "NCCL_DEBUG"]);
}

#[test]
fn a_communicator_must_start_and_prove_itself() {
    for (fault, cause) in [("start", "a system error"), ("sum", "gave a wrong sum")] {
        let outcome = Job::of(2).set_on(1, "DOUBLE_FAULT", fault).run("sums");
        outcome.failed(0..2, &["Device", "rank 1", cause, "HALAY_GPU=host"]);
    }
    let job = Job::of(1).set("HALAY_GPU", "nccl").set("DOUBLE_FAULT", "silence");
    let outcome = job.set("HALAY_START_TIMEOUT", 1).run("sums");
    outcome.failed([0], &["NCCL among rank 0 did not", "in 1 s (HALAY_START_TIMEOUT)"]);
}

#[test]
fn a_kernel_that_never_ends_is_a_stall() {
    let job = Job::of(1).set("HALAY_GPU", "nccl").set("DOUBLE_FAULT", "silence");
    job.set("HALAY_STALL_TIMEOUT", 1).run("sums").failed([0], &["Timeout", "rank 0"]);
}

#[test]
fn an_ordered_call_on_the_cpu_against_one_on_a_gpu_names_both() {
    Job::of(2).run("mixed").failed(0..2, &["Mismatch", "memory: CPU on rank 0; GPU on rank 1"]);
}

#[test]
fn short_memory_shrinks_the_fusion_buffer_and_then_fails_with_the_figures() {
    let with_room = |bytes: usize| Job::of(2).set_on(1, "DOUBLE_MEMORY", bytes);
    with_room(6 << 20)
        .run("sums fusion")
        .passed()
        .said(1, "shrank its fusion buffer from 67108864");
    let needs = |bytes| format!("GPU 1 is out of memory: {bytes} bytes are needed, and");
    with_room(1 << 20)
        .run("sums")
        .failed(0..2, &["rank 1", &needs(1 << 20), "of 1048576 are free"]);
    with_room(10 << 20).run("hungry").failed(0..2, &["rank 1", &needs(8 << 20)]);
    with_room(5 << 20).run("greedy").failed([1], &["rank 1", &needs(2 << 20)]);
}

#[test]
fn the_double_notices_a_missing_wait() {
    Job::of(1).run("race").said(1, "violation: two streams race");
}
