/* What goes wrong between two ranks comes back as a code, a text and the rank to blame. */
#include <math.h>

#include "check.h"

static float data[6];

static void moved_types_must_agree(void) {
    halay_pending pending;
    halay_type type = rank ? HALAY_I32 : HALAY_F32;
    OK(halay_submit_broadcast(world, "seed", data, 1, type, 0, NULL, &pending));
    FAILS(halay_wait(pending, NULL, 0), HALAY_ERROR_MISMATCH, "i32");
    SPENT(halay_wait(pending, NULL, 0));
}

static halay_status named_sum(const halay_options *options) {
    halay_pending pending;
    OK(halay_submit_allreduce(world, "fc1", data, data, 6, HALAY_F32, HALAY_SUM, options, &pending));
    return halay_wait(pending, NULL, 0);
}

static void shapes_must_agree(void) {
    halay_options options = HALAY_OPTIONS_INIT;
    options.shapes = &(halay_shape){(uint64_t[]){2 + rank, 3 - rank}, 2};
    FAILS(named_sum(&options), HALAY_ERROR_MISMATCH, "[3, 2]");
}

static void a_setting_from_code_finds_a_nan(void) {
    data[4] = rank ? NAN : 0;
    FAILS(named_sum(NULL), HALAY_ERROR_NOT_FINITE, "fc1");
    CHECK(halay_error_rank() == 1);
}

static void the_call_after_a_refused_one_is_not_taken_for_it(void) {
    if (rank == 1)
        FAILS(halay_allreduce(world, NULL, NULL, 1, HALAY_F32, HALAY_SUM, NULL),
              HALAY_ERROR_INVALID_CALL, "null");
    FAILS(halay_allreduce(world, data, data, 1, HALAY_F32, HALAY_SUM, NULL), HALAY_ERROR_MISMATCH,
          "rank 1 went on after");
    OK(halay_shutdown(world));
    start(2, NULL, 0);
}

/* Rank 1 exits with no shutdown. Rank 0 would be ended by SIGPIPE, if Halay raised it. */
static void a_lost_rank_is_named(void) {
    OK(halay_barrier(world));
    if (rank == 1) _Exit(0);
    FAILS(halay_barrier(world), HALAY_ERROR_PEER_LOST, "rank 1");
    CHECK(halay_error_rank() == 1);
    OK(halay_shutdown(world));
}

int main(void) {
    start(2, &(halay_setting){"HALAY_CHECK_FINITE", "1"}, 1);
    RUN(moved_types_must_agree);
    RUN(shapes_must_agree);
    RUN(a_setting_from_code_finds_a_nan);
    RUN(the_call_after_a_refused_one_is_not_taken_for_it);
    RUN(a_lost_rank_is_named);
}
