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
    Job::of(3).set("DOUBLE_FAULT", "slow").set("HALAY_GPU", "nccl").run("order").passed();
    let outcome = Job::of(3).set("DOUBLE_TRACE", 1).run("order").passed();
    outcome.said(9, "trace: communicator").said(9, "trace: destroy").said(0, "trace: abort");
}

#[test]
fn one_kernel_packs_a_batch_and_one_unpacks_it_on_the_tensors_own_gpu() {
    let outcome = Job::of(2).set("DOUBLE_TRACE", 1).run("fusion").passed();
    let outcome =
        outcome.said(4, "pack").said(2, ": pack 161 segments").said(2, "unpack 161 segments");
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
fn partitions_of_one_card_count_as_one_gpu() {
    Job::of(2).set("DOUBLE_PARTITIONS", 2).run("sums").passed().said(1, "share a GPU");
}

#[test]
fn ranks_share_a_gpu_where_nccl_is_told_to_let_them() {
    let job = || Job::of(2).set("DOUBLE_GPUS", 1).set("HALAY_GPU", "nccl");
    job().set_on(0, "NCCL_HOSTID", "a").set_on(1, "NCCL_HOSTID", "b").run("sums").passed();
    job().set("NCCL_HOSTID", "a").run("sums").failed(0..2, &["share a GPU"]);
    job().set("NCCL_MULTI_RANK_GPU_ENABLE", 1).set("DOUBLE_NCCL", 23_007).run("sums").passed();
}

#[test]
fn averages_and_extremes_go_by_nccl_and_are_exact() {
    Job::of(3).set("HALAY_GPU", "nccl").run("edges").passed();
}

#[test]
fn every_release_works_with_several_communicators_and_any_thread() {
    for (release, fallbacks) in [(22_501, 1), (22_602, 0), (22_703, 0)] {
        let job = Job::of(2).set("DOUBLE_NCCL", release).set("DOUBLE_FAULT", "slow");
        job.run("threads order").passed().said(fallbacks, SLOWER);
    }
}

#[test]
fn sets_overlap_where_nccl_orders_its_launches() {
    let job = || Job::of(3).set("NCCL_LAUNCH_ORDER_IMPLICIT", 1).set("HALAY_GPU", "nccl");
    job().run("overlap order edges").passed();
    Job::of(3).set("NCCL_LAUNCH_ORDER_IMPLICIT", 1).run("conformance").passed();
}

#[test]
fn calls_on_one_communicator_take_no_further_round() {
    for style in ["ordered", "named"] {
        let job = || Job::of(2).set("HALAY_TRANSPORT", "tcp").set("STYLE", style);
        job().run("rounds").passed().said(2, "0 further rounds");
        job().run("crossed rounds").passed().said(2, "1 further rounds");
    }
}

#[test]
fn a_call_does_not_wait_for_a_pending_one_of_another_style() {
    let job = || Job::of(3).set("HALAY_LOG", "info");
    job().run("crossed").passed().said(1, "still pending");
    job().set("HALAY_GPU", "nccl").run("crossed").passed().said(0, "host memory");
}

#[test]
fn a_steady_step_allocates_nothing_and_never_waits_for_the_gpu() {
    Job::of(2).run("steady").passed();
}

#[test]
fn what_nccl_lacks_is_announced_once_or_refused() {
    Job::of(2).run("types").passed().said(1, "NCCL lacks an average of i8");
    Job::of(2).set("HALAY_GPU", "nccl").run("types").failed(0..2, &["InvalidCall", "NCCL lacks"]);
}
