//! Every collective, on each path.

use crate::job::Job;

const SLOWER: &str = "GPU buffers go through host memory";

#[test]
fn nccl_passes_the_suite() {
    for ranks in [2, 3] {
        let outcome = Job::of(ranks).run("conformance types refusals training").passed();
        outcome.said(0, SLOWER).said(1, "within");
    }
}

#[test]
fn host_memory_passes_the_suite() {
    let job = Job::of(3).set("HALAY_GPU", "host").set("DOUBLE_TRACE", 1);
    job.run("conformance types streams training")
        .passed()
        .said(0, "communicator")
        .said(0, "warning");
}

#[test]
fn a_lone_rank_needs_no_nccl() {
    let job = Job::with(1, |directory| cuda_double::install(directory, false));
    job.run("conformance types streams refusals").passed().said(0, "warning");
}

#[test]
fn large_tensors_go_a_window_or_a_fusion_buffer_at_a_time() {
    Job::of(2).set("HALAY_FUSION_BYTES", "2M").run("large").passed();
    Job::of(3).set("HALAY_GPU", "host").set("HALAY_TRANSPORT", "tcp").run("large").passed();
}

#[test]
fn streams_wait_for_each_other_and_the_host_for_none() {
    Job::of(2).set("HALAY_GPU", "nccl").run("streams").passed();
}

#[test]
fn overlapping_sets_and_both_styles_of_call_share_one_order() {
    let outcome = Job::of(3).set("DOUBLE_TRACE", 1).run("order").passed();
    outcome.said(9, "trace: communicator").said(9, "trace: destroy").said(0, "trace: abort");
}

#[test]
fn one_kernel_packs_a_batch_and_one_unpacks_it_on_the_tensors_own_gpu() {
    let outcome = Job::of(2).set("DOUBLE_TRACE", 1).run("fusion").passed();
    let outcome =
        outcome.said(4, "pack").said(2, ": pack 200 segments").said(2, "unpack 200 segments");
    // Each rank proves its communicator first.
    outcome.said(4, "Allreduce").said(0, "GPU 2").said(0, "GPU 3").said(2, "[None, None, None]");
}

#[test]
fn ranks_that_share_a_gpu_go_through_host_memory_and_say_so_once() {
    let job = || Job::of(2).set("DOUBLE_GPUS", 1);
    job().run("sums training refusals").passed().said(1, SLOWER).said(1, "share a GPU");
    job().set("HALAY_GPU", "nccl").run("sums").failed(0..2, &["HALAY_GPU=nccl", "share a GPU"]);
}

#[test]
fn what_nccl_lacks_is_announced_once_or_refused() {
    Job::of(2).run("types").passed().said(1, "NCCL lacks a min of f16 that keeps NaN");
    Job::of(2).set("HALAY_GPU", "nccl").run("types").failed(0..2, &["InvalidCall", "NCCL lacks"]);
}
